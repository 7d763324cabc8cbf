"""`average`: a weighted mean of models of one shape, written a slice at a time."""

from __future__ import annotations

import json
import math
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packtrain.checkpoint.export import DTYPES, SHARD_BYTES, MergedWeights, config_of, tensors_on_disk
from packtrain.checkpoint.references import Reference, is_run
from packtrain.checkpoint.state import DamagedState
from packtrain.data.documents.tokenizer import load_codec, tokenizer_difference
from packtrain.errors import InputError, RunError
from packtrain.model.exported import export_model, initial_reader, multimodal_source
from packtrain.model.files import (
    PROCESSOR_FILES,
    SMALL_FILES,
    VOCABULARIES,
    local_folder,
    model_config,
    weights_folder,
)
from packtrain.recipe.sections import Model
from packtrain.runs.exporting import ORIGIN, filled_whole, refuse_a_bad_target
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import read_json, write_weights
from packtrain_models.files.stored import FLOAT_TYPES, ReadRows, Stored, Written
from packtrain_models.files.stored_weights import refuse_a_wrong_tie, unused_tensors
from packtrain_models.files.weights import SLICE_LIMIT, FolderWeights
from packtrain_models.published import without_quantization
from packtrain_models.sharding import Box

_NOT_THE_MODELS = ("dtype", "torch_dtype", "transformers_version", "tie_word_embeddings", "_name_or_path", "use_cache")


@dataclass(frozen=True)
class _Input:
    name: str
    config: ModelConfig
    read: ReadRows  # any tensor of its table, and the output layer even if that is tied
    files: Path  # with its config and its tokenizer
    source: Path | None  # whose tensors beside the text model's belong to it too
    precision: str

    @property
    def described(self) -> dict[str, Any]:
        return without_quantization(read_json(self.files / "config.json"))

    @property
    def is_tied(self) -> bool:
        return self.config.tie_word_embeddings and self.described.get("tie_word_embeddings") is not False

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        names = (*config.base_parameters, *config.added_parameters)
        shapes = {name: config.parameters[name].shape for name in names}
        return shapes | {config.architecture.output: shapes[config.output]}


def _of_a_run(name: str, scratch: Path) -> _Input:
    reference = Reference.of(name)
    checkpoint = reference.open()
    export_model(checkpoint, reference.run, scratch, "fp32", "files")
    has_frozen = any(spec.is_frozen for spec in checkpoint.parameters.values())
    weights = MergedWeights.of(checkpoint, initial_reader(checkpoint, reference.run) if has_frozen else None)
    source = multimodal_source(checkpoint, reference.run) if "multimodal" in checkpoint.about else None
    if "multimodal" in checkpoint.about and not source:
        raise InputError(f"{name} is a part of a multimodal model that is gone; export it, and average the export")
    return _Input(
        name=str(Reference(reference.run, checkpoint.iteration)),
        config=config_of(checkpoint),
        read=lambda tensor, box: weights.merged("fp32", tensor, box),
        files=scratch,
        source=source,
        precision=checkpoint.about["precision"],
    )


def _of_a_folder(name: str) -> _Input:
    model = Model(source=name)
    config = model_config(model)
    folder = weights_folder(model, config)
    assert folder is not None
    refuse_a_wrong_tie(config, folder)
    weights = FolderWeights(config, folder, seed=0)

    def read(tensor: str, box: Box) -> Tensor:
        values = torch.empty(box.shape)
        weights.read(config.output if tensor == config.architecture.output else tensor, box, values)
        return values

    stored_as = weights.stored[config.embedding].parts[0].dtype
    precision = next((key for key, (dtype, _) in DTYPES.items() if dtype == stored_as), "bf16")
    return _Input(name, config, read, local_folder("MODEL", name, None, "files"), folder, precision)


def average(
    models: Sequence[str], out: Path, weights: Sequence[float] = (), precision: str | None = None
) -> dict[str, Any]:
    """`out` is filled whole or left as it was. The weights are divided by their sum."""
    shares = _shares(models, weights)
    refuse_a_bad_target(out, precision)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inputs = [_open(name, Path(tempfile.mkdtemp(dir=scratch))) for name in models]
        for other in inputs[1:]:
            _compare(inputs[0], other, scratch)
        precision = precision or inputs[0].precision
        origin = {"average_of": [each.name for each in inputs], "weights": shares}
        try:
            with filled_whole(out) as draft:
                _write(inputs, shares, draft, precision)
                (draft / ORIGIN).write_text(json.dumps({"version": 1, **origin}, indent=2))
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


def _open(name: str, scratch: Path) -> _Input:
    try:
        return _of_a_run(name, scratch) if is_run(name) else _of_a_folder(name)
    except (InputError, ModelError) as error:
        raise InputError(f"{name} cannot be averaged: {str(error).removeprefix('model.source: ')}") from None


def _compare(first: _Input, other: _Input, scratch: Path) -> None:
    both = f"{first.name} and {other.name}"
    if first.config.model_type != other.config.model_type:
        raise InputError(f"{both} are a {first.config.model_type} and a {other.config.model_type}; average one family")
    ours, theirs = (each.shapes | {key: it.shape for key, it in _others(each).items()} for each in (first, other))
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            found = " and ".join(str(each.get(name, "missing")) for each in (ours, theirs))
            raise InputError(f"{both} differ in shape, since {name} is {found}; average models of one shape")
    if all(any((each.files / name).exists() for name in VOCABULARIES) for each in (first, other)):
        one, two = (load_codec(each.files, None, scratch) for each in (first, other))
        if difference := tokenizer_difference(one.definition, two.definition):
            raise InputError(f"{other.name} has another tokenizer than {first.name} ({difference}); leave it out")
        if one.template != two.template:
            warnings.warn(f"{both} have different chat templates; the average has the first's", stacklevel=1)
    settings = first.config.to_hf(), other.config.to_hf()
    if keys := [key for key in settings[0] if key not in _NOT_THE_MODELS and settings[0][key] != settings[1].get(key)]:
        warnings.warn(f"{both} differ in {', '.join(keys)}; the average has the first's", stacklevel=1)


def _others(each: _Input) -> dict[str, Stored]:
    """Such as a vision tower."""
    found = unused_tensors(each.config, each.source) if each.source else {}
    return {name: stored for name, stored in found.items() if name not in each.config.added_parameters}


def _write(inputs: Sequence[_Input], shares: Sequence[float], folder: Path, precision: str) -> None:
    first = inputs[0]

    def read(name: str, box: Box) -> Tensor:
        spec = first.config.parameters.get(name)
        if spec and spec.buffer and spec.buffer not in FLOAT_TYPES:
            return first.read(name, box)
        mean = torch.empty(box.shape)
        for part in box.run(0, box.size, SLICE_LIMIT // 4):
            mean[part.within(box)] = _mean((each.read(name, part) for each in inputs), shares)
        return mean

    is_tied = all(each.is_tied for each in inputs)
    tensors = tensors_on_disk(first.config, read, first.config.tie_word_embeddings and not is_tied, first.source)
    others = [_others(each) for each in inputs]
    tensors |= {name: _mean_of_stored([each[name] for each in others], shares) for name in others[0]}
    dtype, dtype_name = DTYPES[precision]
    write_weights(tensors, folder, dtype, SHARD_BYTES)
    for source, names in ((first.source, PROCESSOR_FILES), (first.files, SMALL_FILES)):
        for name in (name for name in names if source and (source / name).exists()):
            shutil.copyfile(Path(source or "") / name, folder / name)
    described: dict[str, Any] = first.described | {"dtype": dtype_name, "torch_dtype": dtype_name}
    if first.config.tie_word_embeddings and not is_tied:
        for each in (described, described.get("text_config", {})):
            each["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(described, indent=2))


def _mean(tensors: Iterator[Tensor], shares: Sequence[float]) -> Tensor:
    """In fp64, so that equal values stay as they are."""
    total = next(tensors).double() * shares[0]
    for values, share in zip(tensors, shares[1:], strict=True):
        total.add_(values, alpha=share)
    return total


def _mean_of_stored(stored: Sequence[Stored], shares: Sequence[float]) -> Written:
    copies = [Written.copy_of(each) for each in stored]
    if copies[0].dtype not in (None, *FLOAT_TYPES):
        return copies[0]

    def values() -> Iterator[Tensor]:
        slices = [iter(each.values()) for each in copies]
        for first in slices[0]:
            yield _mean(iter([first, *map(next, slices[1:])]), shares)

    return Written(copies[0].shape, values)
