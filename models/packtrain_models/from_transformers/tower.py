"""Transformers' vision tower and projector on one rank, around Packtrain's parameters."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packtrain_models.batch import BatchImages
from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import to_device
from packtrain_models.errors import ModelError
from packtrain_models.from_transformers import passes
from packtrain_models.from_transformers.initial import initialised_in_full
from packtrain_models.from_transformers.modules import Linear, ParameterHolder, set_plain_attribute
from packtrain_models.from_transformers.vision import TransformersVision
from packtrain_models.from_transformers.whole_model import TowerSkeleton
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.model import ModelShard
from packtrain_models.parameters import TensorSpec
from packtrain_models.stored.tensors import TYPES, torch_type


def read_vision(raw: Mapping[str, Any], trains: str) -> TransformersVision:
    """Describe the tower of the image-text model whose config.json is `raw`."""
    return _read(json.dumps(raw), trains)


@functools.lru_cache(maxsize=16)
def _read(written: str, trains: str) -> TransformersVision:
    skeleton = TowerSkeleton(json.loads(written))
    types = {torch_type(name): name for name in TYPES}
    table = {name: TensorSpec(tuple(each.shape), layer="input") for name, each in skeleton.parameters.items()}
    for name in skeleton.stored_buffers:
        buffer = skeleton.buffers[name]
        table[name] = TensorSpec(tuple(buffer.shape), layer="input", initial="zeros").as_a_buffer(types[buffer.dtype])
    has_grid = hasattr(skeleton.model.model, "get_rope_index")
    return TransformersVision(written, trains, table, tuple(skeleton.linear_layers), skeleton.text_model, has_grid)


def tower_builder(config: ModelConfig) -> Callable[[ModelShard], Tower]:
    """Return the function that makes the tower of a rank's shard. It can be called once."""
    assert config.vision is not None
    skeleton = TowerSkeleton(json.loads(config.vision.written))
    derived = skeleton.derived_buffers
    skeleton.buffers |= initialised_in_full(skeleton, derived, seed=0) if derived else {}
    return functools.partial(Tower, skeleton)


class Tower(nn.Module):
    """Computes the features of a micro-batch's images, each by itself, so that none depends on the others.

    It is called once for every micro-batch, with or without images, and ZeRO-3 gathers it whole. So all replicas make
    the same collectives, and none needs a dummy image. Every rank of a tensor-parallel group computes all of it.
    """

    def __init__(self, skeleton: TowerSkeleton, shard: ModelShard) -> None:
        super().__init__()
        config = shard.config
        assert config.vision is not None
        self._hidden_size = config.hidden_size
        self._trains = any(spec.trains and config.vision.owns(name) for name, spec in config.parameters.items())
        self._execution = execution = Execution(
            dtype=shard.execution.dtype,
            recompute=shard.execution.recompute,
            report_progress=shard.execution.report_progress,
        )
        whole = skeleton.model.eval()  # so that it has no dropout, and no statistics that depend on the batch
        for name in skeleton.linear_layers:
            whole.set_submodule(name, Linear(config, execution, name, skeleton.modules[name]))
        for name in skeleton.parameters:
            owner, _, attribute = name.rpartition(".")
            if owner not in skeleton.linear_layers:
                holder = ParameterHolder(functools.partial(execution.parameter, config, name))
                skeleton.modules[owner]._parameters[attribute] = holder.parameter
        for name, buffer in skeleton.buffers.items():
            derived = torch.empty(buffer.shape, dtype=buffer.dtype).copy_(buffer) if not buffer.is_meta else None
            set_plain_attribute(whole, name, shard.stored_buffers.get(name, derived))
        self.model = whole.model
        self._arguments = inspect.signature(self.model.get_image_features).parameters.keys()

    def forward(self, images: BatchImages) -> Tensor:
        """Return [1 + deep, the images' tokens, hidden]: the embeddings, and what Qwen3-VL adds to its first layers."""
        device = images.rows.device
        if not images.counts:
            nothing = torch.zeros(1, 0, self._hidden_size, dtype=self._execution.dtype, device=device)
            return F.pad(nothing.requires_grad_(self._trains), (0, 0, 0, 1))
        compute: Callable[..., Tensor] = self._features
        if self._trains and self._execution.recompute == "full":
            compute = functools.partial(passes.recomputed, compute)
        features = [compute(pixels=pixels, device=device) for pixels in images.pixels]
        if (found := tuple(each.shape[1] for each in features)) != images.counts:
            raise ModelError(
                f"the tower gives {found} rows for images to which the processor gave {images.counts} tokens; make "
                "model.processor agree with the model's config"
            )
        return torch.cat(features, 1)

    def _features(self, pixels: Mapping[str, Tensor], device: torch.device) -> Tensor:
        dtype = self._execution.dtype
        given = {name: to_device(values, device) for name, values in pixels.items() if name in self._arguments}
        given = {name: values.to(dtype) if values.is_floating_point() else values for name, values in given.items()}
        found = self.model.get_image_features(**given, return_dict=True)
        self._execution.report_progress()
        levels = found.pooler_output, *(getattr(found, "deepstack_features", None) or ())
        return torch.stack([torch.cat([*level]).reshape(-1, self._hidden_size) for level in levels]).to(dtype)
