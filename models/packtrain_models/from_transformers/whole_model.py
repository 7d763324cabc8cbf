"""Transformers' whole image-text model without any values, and where its text model and its tower are."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.conversion import group_by_rule
from packtrain_models.from_transformers.skeleton import Skeleton, in_one_line, quietly, transformers_config

_TEXT_MODELS = ("model.language_model", "model.text_model")


def make_whole_model(raw: Mapping[str, Any], device: str) -> Any:
    """Build Transformers' image-text model of this config in fp32, without loading any weights."""
    config = transformers_config(raw)
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise ModelError(f"model_type {config.model_type!r} is no image-text model in Transformers; use one")
    try:
        with quietly(), _disable_current_modes(), torch.device(device):
            return AutoModelForImageTextToText.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"Transformers cannot build its tower ({in_one_line(error)}); correct its config") from None


class TowerSkeleton(Skeleton):
    """The skeleton of what an image-text model has beside its text model, its output layer and any audio tower."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.model = model = make_whole_model(raw, "meta")
        children = {f"model.{name}" for name, _ in getattr(model, "model", nn.Module()).named_children()}
        if not (found := children & {*_TEXT_MODELS}) or not hasattr(model.model, "get_image_features"):
            raise ModelError(
                f"{type(model).__name__} does not give a text model the features of images in the place of tokens, "
                "which is the one way that is implemented; use another model"
            )
        self.text_model = found.pop()
        for name in children:
            if name == self.text_model or "audio" in name:
                setattr(model.model, name.removeprefix("model."), None)
        model._modules.update(dict.fromkeys(model._modules.keys() - {"model"}))
        self.modules = dict(model.named_modules())
        self.parameters = dict(model.model.named_parameters("model", remove_duplicate=False))
        if len({*self.parameters.values()}) < len(self.parameters):
            raise ModelError("its tower uses a tensor under two names, which is not implemented; use another model")
        self.aliases = {}
        self.buffers = dict(model.model.named_buffers("model", remove_duplicate=False))
        stored = model.state_dict().keys()
        self.stored_buffers = [name for name in self.buffers if name in stored]
        self.derived_buffers = [name for name in self.buffers if name not in stored]

    @functools.cached_property
    def linear_layers(self) -> dict[str, bool]:
        return {name: False for name, module in self.modules.items() if type(module) is nn.Linear}


@functools.lru_cache(maxsize=4)
def _whole_model_to_read(written: str) -> Any:
    return make_whole_model(json.loads(written), "meta")


def renamed_in_memory(written: str, stored: Sequence[str]) -> dict[str, str]:
    """Return the names that Transformers gives these stored tensors, for those that it does not also reshape."""
    return group_by_rule(_whole_model_to_read(written), stored)[0]


class GridPositions:
    """Asks the model for the positions in time, height and width of one document's tokens."""

    def __init__(self, written: str) -> None:
        self._model = _whole_model_to_read(written).model

    def __call__(self, is_image: Tensor, images: Sequence[Mapping[str, Tensor]]) -> Tensor:
        kinds = is_image.long()[None]
        grids = torch.cat([each["image_grid_thw"] for each in images])
        ids = kinds * self._model.config.image_token_id
        return self._model.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=grids)[0][:, 0].T
