"""`average`: a weighted mean of models of one shape, written a slice at a time."""

from __future__ import annotations

import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain.checkpoint.model_folder import MERGED_INTO_QUANTIZED, ModelFolderContents, write_files, write_model
from packtrain.checkpoint.references import Reference, is_run
from packtrain.checkpoint.rounding import WeightUpdate
from packtrain.checkpoint.state import DamagedState
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.tokenizer import Codec, load_codec, tokenizer_difference
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.errors import InputError, RunError
from packtrain.model.exported import contents_of
from packtrain.model.files import (
    VOCABULARIES,
    local_folder,
    model_config,
    origin_of,
    published_config,
    stored_precision,
    weights_folder,
)
from packtrain.model.untrained import Untrained
from packtrain.recipe.model import Model
from packtrain.runs.exporting import atomic_output_folder, refuse_a_bad_target
from packtrain_models.boxes import Box
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import ADAPTER_CONFIG
from packtrain_models.files.stored_weights import refuse_a_wrong_tie
from packtrain_models.files.weights import SLICE_LIMIT, FolderWeights
from packtrain_models.published import text_config
from packtrain_models.stored.quantization_config import without_quantization
from packtrain_models.stored.tensors import FLOAT_TYPES, ExportedTensor, ReadRows

_NOT_THE_MODELS = ("dtype", "torch_dtype", "transformers_version", "tie_word_embeddings", "_name_or_path", "use_cache")
_SET_BY_AN_EXPORT = ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings")


class _Input(NamedTuple):
    name: str
    contents: ModelFolderContents
    codec: Codec | None  # None if it has no tokenizer

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.contents.config
        shapes = {name: config.parameters[name].shape for name in (*config.base_parameters, *config.added_parameters)}
        shapes[config.architecture.output] = shapes[config.output]
        return shapes | {name: each.shape for name, each in self.contents.untrained.items()}


def _run_input(name: str) -> _Input:
    reference = Reference.of(name)
    checkpoint = reference.open()
    contents = contents_of(checkpoint, reference.run)
    if "multimodal" in checkpoint.about and contents.names is None:
        raise InputError("it is a part of a multimodal model that is gone; export it, and average the export")
    with tempfile.TemporaryDirectory() as scratch:
        write_files(contents.files, Path(scratch))
        codec = load_codec(Path(scratch), None, cache_root())
    return _Input(str(Reference(reference.run, checkpoint.iteration)), contents, codec)


def _folder_input(name: str) -> _Input:
    model = Model(source=name)
    config = model_config(model)
    folder = weights_folder(model, config)
    assert folder is not None
    if (folder / ADAPTER_CONFIG).exists():
        raise InputError("it also holds an adapter, which Transformers would apply; merge that, or move it out")
    refuse_a_wrong_tie(config, folder)
    weights = FolderWeights(config, folder, seed=0)

    def read(tensor: str, box: Box) -> Tensor:
        values = torch.empty(box.shape)
        weights.read(config.output if tensor == config.architecture.output else tensor, box, values)
        return values

    small = local_folder("MODEL", name, None, "files")
    codec = load_codec(small, None, cache_root()) if any((small / each).exists() for each in VOCABULARIES) else None
    untrained = Untrained.in_model(config, folder)
    files = (
        tokenizer_files(codec, small)
        if codec
        else {each.name: each.read_bytes() for each in small.glob("generation_config.json")}
    )
    contents = ModelFolderContents(
        config,
        read,
        without_quantization(published_config(model)),
        stored_precision(config, folder),
        untrained={key: ExportedTensor.copy_of(each) for key, each in untrained.tensors.items()},
        names=untrained.names,
        files=untrained.files | files,
        origin=origin_of(folder),
    )
    return _Input(name, contents, codec)


def average(
    models: Sequence[str], out: Path, weights: Sequence[float] = (), precision: str | None = None
) -> dict[str, Any]:
    """Write the weighted mean of the models to `out`, which is filled whole or left as it was.

    The weights are divided by their sum.
    """
    shares = _shares(models, weights)
    refuse_a_bad_target(out, precision)
    inputs = list(map(_open, models))
    for other in inputs[1:]:
        _compare(inputs[0], other)
    origin = {"average_of": [each.name for each in inputs], "weights": shares}
    try:
        with atomic_output_folder(out) as draft:
            precision = write_model(_mean_model([each.contents for each in inputs], shares, origin), draft, precision)
    except DamagedState as error:
        raise InputError(f"one of the checkpoints is damaged or was removed ({error}); name another") from None
    except OSError as error:
        raise RunError(f"{out} could not be written: {error.strerror or error}") from error
    return origin | {"out": str(out), "precision": precision}


def _shares(models: Sequence[str], weights: Sequence[float]) -> list[float]:
    if len(models) < 2:
        raise InputError("an average needs two or more models; name a run's checkpoints as RUN@N")
    weights = weights or [1.0] * len(models)
    if len(weights) != len(models):
        raise InputError(f"there are {len(models)} models and {len(weights)} weights; give one for each")
    if not all(0 <= each < math.inf for each in weights) or not 0 < sum(weights) < math.inf:
        raise InputError("the weights must be finite, none of them negative, and not all 0")
    return [each / sum(weights) for each in weights]


def _open(name: str) -> _Input:
    try:
        return _run_input(name) if is_run(name) else _folder_input(name)
    except (InputError, ModelError) as error:
        raise InputError(f"{name} cannot be averaged: {str(error).removeprefix('model.source: ')}") from None


def _compare(first: _Input, other: _Input) -> None:
    both = f"{first.name} and {other.name}"
    configs = first.contents.config, other.contents.config
    if configs[0].model_type != configs[1].model_type:
        raise InputError(f"{both} are a {configs[0].model_type} and a {configs[1].model_type}; average one family")
    ours, theirs = first.shapes, other.shapes
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            found = " and ".join(str(each.get(name, "missing")) for each in (ours, theirs))
            raise InputError(f"{both} differ in shape, since {name} is {found}; average models of one shape")
    if first.codec and other.codec:
        if difference := tokenizer_difference(first.codec.definition, other.codec.definition):
            raise InputError(f"{other.name} has another tokenizer than {first.name} ({difference}); leave it out")
        if first.codec.template != other.codec.template:
            warnings.warn(f"{both} have different chat templates; the average has the first's", stacklevel=1)
    settings = _settings(first.contents), _settings(other.contents)
    if keys := [key for key in settings[0] if key not in _NOT_THE_MODELS and settings[0][key] != settings[1].get(key)]:
        warnings.warn(f"{both} differ in {', '.join(keys)}; the average has the first's", stacklevel=1)


def _settings(contents: ModelFolderContents) -> dict[str, Any]:
    """Return the config's settings as an export states them, with its tokenizer's ids and its trained length."""
    stated = text_config(contents.described)
    return {
        key: stated.get(key, value) if key in _SET_BY_AN_EXPORT else value
        for key, value in contents.config.to_hf().items()
    }


def _mean_model(
    models: Sequence[ModelFolderContents], shares: Sequence[float], origin: dict[str, Any]
) -> ModelFolderContents:
    """Return the first model with the mean's tensors.

    The precision must keep each merged LoRA, and the mean's distance from the model that weighs most.
    """
    first = models[0]
    config = first.config

    def mean_of(readers: Sequence[ReadRows]) -> ReadRows:
        def read(name: str, box: Box) -> Tensor:
            spec = config.parameters.get(name)
            if spec and spec.buffer and spec.buffer not in FLOAT_TYPES:
                return first.read(name, box)
            mean = torch.empty(box.shape)
            for part in box.run(0, box.size, SLICE_LIMIT // 4):
                mean[part.within(box)] = _mean((each(name, part) for each in readers), shares)
            return mean

        return read

    read = mean_of([each.read for each in models])
    matrices = [name for name, spec in config.base_parameters.items() if len(spec.shape) > 1]
    changes = [WeightUpdate(config, matrices, models[shares.index(max(shares))].read, read)]
    if adapted := [name for each in models for change in each.changes for name in change.names]:
        unmerged = mean_of([each.changes[0].before if each.changes else each.read for each in models])
        changes.append(WeightUpdate(config, list(dict.fromkeys(adapted)), unmerged, read))
    are_tied = all(each.config.tie_word_embeddings and not each.is_untied for each in models)
    was_quantized = any(each.origin.get(MERGED_INTO_QUANTIZED) for each in models)
    return replace(
        first,
        read=read,
        is_untied=config.tie_word_embeddings and not are_tied,
        changes=changes,
        untrained={
            name: _mean_of_copies([each.untrained[name] for each in models], shares) for name in first.untrained
        },
        files=next((each.files for each in models if each.files.keys() & {*VOCABULARIES}), first.files),
        origin=origin | ({MERGED_INTO_QUANTIZED: True} if was_quantized else {}),
    )


def _mean(tensors: Iterator[Tensor], shares: Sequence[float]) -> Tensor:
    """Return the weighted sum of the tensors in fp64, so that equal values stay as they are."""
    total = next(tensors).to(torch.float64, copy=True).mul_(shares[0])
    for values, share in zip(tensors, shares[1:], strict=True):
        total.add_(values, alpha=share)
    return total


def _mean_of_copies(copies: Sequence[ExportedTensor], shares: Sequence[float]) -> ExportedTensor:
    if copies[0].dtype not in (None, *FLOAT_TYPES):
        return copies[0]

    def values() -> Iterator[Tensor]:
        slices = [iter(each.values()) for each in copies]
        for first in slices[0]:
            yield _mean(iter([first, *map(next, slices[1:])]), shares)

    return ExportedTensor(copies[0].shape, values)
