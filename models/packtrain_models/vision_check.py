"""Checking that an image-text model trains here as it does in Transformers, or finding the reason why it does not.

A shrunk copy runs in Transformers on the output of the model's own processor, one record at a time. The same records
then run packed, through Packtrain's text model and tower. Their losses and gradients must agree.
"""

from __future__ import annotations

import functools
import json
import math
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from packtrain_models.batch_builder import build_batch
from packtrain_models.batch_images import with_images
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.sources import HeldWeights
from packtrain_models.files.weights import load_weights
from packtrain_models.from_transformers.architecture import TransformersModel
from packtrain_models.from_transformers.examination import (
    GRADIENT_TOLERANCE,
    are_close,
    examined,
    perturb,
    running_a_shrunk_copy,
)
from packtrain_models.from_transformers.processor import Processor
from packtrain_models.from_transformers.skeleton import in_one_line
from packtrain_models.from_transformers.tower import read_vision
from packtrain_models.from_transformers.vision_shrinking import shrunk_whole_config
from packtrain_models.from_transformers.whole_model import GridPositions, make_whole_model
from packtrain_models.image_marks import marked_ids
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.registry import build_model, read_config
from packtrain_models.stored.tensors import text_name
from packtrain_models.vision import Vision

_RECORDS: tuple[list[tuple[int, int]], ...] = ([(90, 60)], [], [(60, 120), (70, 70)])  # the sizes of each one's images
_WORDS = " one two three"
_ORDINARY_IDS = range(3, 200)
_LAYER = re.compile(r"(?<=layers\.)\d+|(?<=blocks\.)\d+")


class _Reference(NamedTuple):
    """What Transformers computes for the shrunk model. The tensors have their names in the parameter table."""

    documents: list[Tensor]  # with marked ids for the images, whose keys are their numbers
    images: list[Image.Image]
    labels: Tensor
    losses: Tensor
    weights: Mapping[str, Tensor]
    gradients: Mapping[str, Tensor | None]
    patches: Sequence[torch.Size]  # the shapes that the tower's first layer was given for the first record
    tokens_of_the_first_image: int


def checked_vision(config: ModelConfig, whole: Mapping[str, Any], trains: str, processor: Processor) -> Vision:
    """Describe the tower that `whole` puts before this text model. Raises `ModelError` if the two cannot train."""
    text = config.architecture
    if isinstance(text, TransformersModel) and not text.strategy.is_packed:
        raise ModelError("its text model runs one document at a time, for which images are not implemented")
    vision = _checked(config.written, config.implementation, json.dumps(whole), processor)
    return replace(vision, trains=trains)


@functools.lru_cache(maxsize=16)
def _checked(text: str, implementation: str, whole: str, processor: Processor) -> Vision:
    vision = replace(read_vision(json.loads(whole), "all"), pixels=processor.pixel_maker())
    with running_a_shrunk_copy(), torch.enable_grad():
        try:
            settings, ids = shrunk_whole_config(json.loads(whole), json.loads(text))
            small_vision = replace(read_vision(settings, "all"), pixels=vision.pixels)
            expected = _run_in_transformers(make_whole_model(settings, "cpu"), small_vision, processor, ids)
        except Exception as error:
            problem = error if isinstance(error, ModelError) else in_one_line(error)
            raise ModelError(
                f"no shrunk copy of it runs on images in Transformers ({problem}), so it cannot be checked; correct "
                "any model.processor, or use another model"
            ) from None
        small = read_config(settings["text_config"], implementation)
        small = small if implementation == "native" else examined(small)
        candidates = (replace(small_vision, two_way_layers=layers) for layers in ("none", "all", "sliding"))
        try:
            found = next((each for each in candidates if _agrees(replace(small, vision=each), expected)), None)
        except Exception as error:
            raise ModelError(f"a shrunk copy of it fails on images here ({in_one_line(error)}); use another") from None
    if found is None:
        raise ModelError("a shrunk copy of it does not train on images here as in Transformers; use another model")
    patches = sum(math.prod(shape[:-1]) for shape in expected.patches)
    return replace(
        vision,
        table=_with_idle_tensors_frozen(vision, found, expected),
        two_way_layers=found.two_way_layers,
        patches_per_token=patches / expected.tokens_of_the_first_image or 1.0,
        patches_in_view=max((shape[-2] for shape in expected.patches), default=0),
    )


def _run_in_transformers(model: Any, vision: Vision, processor: Processor, ids: Mapping[int, int]) -> _Reference:
    perturb(model.eval())
    lists = [each for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and vision.owns(name)]
    patches: list[torch.Size] = []
    hooks = [each[0].register_forward_pre_hook(lambda _, x: patches.append(x[0].shape)) for each in lists[:1]]
    random = np.random.default_rng(0)
    documents, logits, counts = [], [], list[int]()
    images = list[Image.Image]()
    for sizes in _RECORDS:
        own = [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]
        inputs = processor.inputs(processor.written_marker.join([_WORDS] * (len(own) + 1)), own, return_tensors="pt")
        real = inputs["input_ids"][0]
        tokens = torch.tensor([ids.get(each, _ORDINARY_IDS[each % len(_ORDINARY_IDS)]) for each in real.tolist()])
        logits.append(model(**{**inputs, "input_ids": tokens[None]}, use_cache=False).logits[0].float())
        counts += (processor.expansion(image)[1] for image in own)
        marks = [marked_ids(f"{number:x}", counts[number]) for number in range(len(images), len(counts))]
        marked = torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *marks]))
        documents.append(tokens.masked_scatter(real == processor.placeholder, marked))
        images += own
        while hooks:
            hooks.pop().remove()
    labels = torch.randint(_ORDINARY_IDS.stop, (sum(map(len, documents)),))
    losses = F.cross_entropy(torch.cat(logits), labels, reduction="none")
    losses.sum().backward()
    weights = {text_name(name): tensor for name, tensor in model.state_dict().items()}
    gradients = {text_name(name): tensor.grad for name, tensor in model.named_parameters(remove_duplicate=False)}
    return _Reference(documents, images, labels, losses.detach(), weights, gradients, patches, counts[0])


def _agrees(config: ModelConfig, expected: _Reference) -> bool:
    """Whether the packed records have the reference's losses, and its gradients in the tower and the embeddings."""
    vision = config.vision
    assert vision is not None
    shard = build_model(config, Execution())
    load_weights(shard, HeldWeights(expected.weights))
    positions = torch.cat([torch.arange(len(document)) for document in expected.documents])
    make_pixels = pickle.loads(vision.pixels)
    batch = with_images(
        build_batch(torch.cat(expected.documents)[None], expected.labels[None], positions[None]),
        config,
        lambda keys: [make_pixels(expected.images[int(key, 16)]) for key in keys],
        GridPositions(vision.written) if vision.has_grid_positions else None,
    )
    losses = shard(batch, score=lambda outputs: outputs.token_losses())
    if not are_close(losses, expected.losses):
        return False
    losses.sum().backward()
    squared_error = squared_norm = 0.0
    for parameter in shard.parameters():
        if vision.owns(name := sharding_of(parameter).slices[0].name) or name == config.embedding:
            pair = parameter.grad, expected.gradients[name]
            ours, theirs = (torch.zeros_like(parameter) if grad is None else grad for grad in pair)
            squared_error += float((ours - theirs).square().sum())
            squared_norm += float(theirs.square().sum())
    return math.sqrt(squared_error) <= GRADIENT_TOLERANCE * math.sqrt(squared_norm)


def _with_idle_tensors_frozen(vision: Vision, small: Vision, expected: _Reference) -> dict[str, Any]:
    """Freeze the tensors that take no gradient, such as the last layer of LLaVA's tower, so that none decays."""
    last, last_of_the_copy = (
        str(max((int(number) for name in each.table for number in _LAYER.findall(name)), default=0))
        for each in (vision, small)
    )

    def is_idle(name: str) -> bool:
        in_the_copy = _LAYER.sub(lambda found: last_of_the_copy if found[0] == last else "0", name, 1)
        return expected.gradients.get(in_the_copy, True) is None

    return {name: spec.frozen() if is_idle(name) else spec for name, spec in vision.table.items()}
