"""The one writer of Hugging Face model folders: exports, averages, cached checkpoints and an adapter's base."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packtrain.checkpoint.export import DTYPES, MergedWeights, ReadBox, described_config, export_unties_embeddings
from packtrain.checkpoint.rounding import NOTABLE_ERROR, WeightUpdate
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.errors import InputError
from packtrain.text.progress import Task
from packtrain_models.balancing import unexportable_biases
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import ORIGIN, write_weights
from packtrain_models.stored.tensors import ExportedTensor, ReadRows

SHARD_BYTES = 5_000_000_000
ORIGIN_VERSION = 1
# What packtrain.json tells a run that starts from the folder.
MERGED_INTO_QUANTIZED = "merged_into_four_bits"  # the stored key is the same for every quantisation
KEPT_IN_BF16 = "share_of_the_merge_kept_in_bf16"


@dataclass(frozen=True)
class ModelFolderContents:
    """All that goes into a model's folder."""

    config: ModelConfig
    read: ReadRows  # any tensor of the config's table, and the output layer even if that is tied
    described: dict[str, Any]  # config.json
    precision: str  # that it was trained or stored in
    is_untied: bool = False  # the output layer differs from the embeddings, though `config` ties them
    changes: Sequence[WeightUpdate] = ()  # that rounding must not take away
    untrained: Mapping[str, ExportedTensor] = field(default_factory=dict)  # further tensors, such as a vision tower
    names: Mapping[str, str] | None = None  # by the text model's name for each tensor, its name in the files
    files: Mapping[str, bytes] = field(default_factory=dict)  # of the tokenizer and the processor
    origin: Mapping[str, Any] = field(default_factory=dict)  # packtrain.json
    left_out: Collection[str] = ()  # the names of tensors that the folder is not to have

    @classmethod
    def of(
        cls, checkpoint: StoredCheckpoint, frozen: ReadBox | None = None, is_multimodal: bool = False
    ) -> ModelFolderContents:
        """Take the text model from a checkpoint. `frozen` reads the tensors that the checkpoint does not hold."""
        weights = MergedWeights.of(checkpoint, frozen)
        config = weights.config
        merge = [WeightUpdate(config, weights.adapted, weights.unmerged, weights.merged)] if weights.adapted else []
        described = described_config(checkpoint, is_multimodal)
        return cls(
            config, weights.merged, described, checkpoint.about["precision"], export_unties_embeddings(config), merge
        )


def write_model(
    contents: ModelFolderContents, folder: Path, precision: str | None = None, shard_bytes: int = SHARD_BYTES
) -> str:
    """Fill an empty folder, and return its precision.

    Without `precision` that is the model's own, or fp32 where the model's own would spoil one of its changes.
    """
    config = contents.config
    rounded = {
        each: [change.rounded_to(each) for change in contents.changes]
        for each in {"bf16", precision or contents.precision}
    }
    error = max((each.error for each in rounded[precision or contents.precision]), default=0.0)
    if precision and error > NOTABLE_ERROR:
        warnings.warn(
            f"rounding to {precision} changes the merged update by {error:.0%} of its size; without --precision the "
            "model is written in fp32, which keeps it",
            stacklevel=1,
        )
    precision = precision or ("fp32" if error > NOTABLE_ERROR else contents.precision)
    tensors = tensors_on_disk(config, contents.read, contents.is_untied, contents.names)
    tensors = {name: each for name, each in tensors.items() if name not in contents.left_out}
    write_weights_with_progress(tensors | dict(contents.untrained), folder, DTYPES[precision][0], shard_bytes)
    write_description(contents.described, contents.is_untied, contents.files, folder, precision)
    origin = dict(contents.origin)
    if contents.changes:
        origin[KEPT_IN_BF16] = round(min(each.kept for each in rounded["bf16"]), 3)
    if origin:
        write_origin(origin | {"precision": precision}, folder)
    warn_of_a_lost_bias(config)
    return precision


def write_weights_with_progress(
    tensors: Mapping[str, ExportedTensor], folder: Path, dtype: str, shard_bytes: int = SHARD_BYTES
) -> None:
    with Task("writing the weights", sum(math.prod(tensor.shape) for tensor in tensors.values())) as task:
        write_weights(tensors, folder, dtype, shard_bytes, task.advance)


def write_description(
    described: Mapping[str, Any], is_untied: bool, files: Mapping[str, bytes], folder: Path, precision: str
) -> None:
    """Write config.json and the small files beside it."""
    changes: dict[str, Any] = dict.fromkeys(("dtype", "torch_dtype"), DTYPES[precision][1])
    changes |= {"tie_word_embeddings": False} if is_untied else {}
    inner = {"text_config": described["text_config"] | changes} if described.get("text_config") else {}
    (folder / "config.json").write_text(json.dumps({**described, **changes, **inner}, indent=2))
    write_files(files, folder)


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def write_origin(origin: Mapping[str, Any], folder: Path) -> None:
    (folder / ORIGIN).write_text(json.dumps({"version": ORIGIN_VERSION, **origin}, indent=2))


def tensors_on_disk(
    config: ModelConfig, read: ReadRows, is_untied: bool, names: Mapping[str, str] | None
) -> dict[str, ExportedTensor]:
    """Return the model's own tensors as Transformers saves them, or under `names` if those are given."""
    of_the_tower = config.vision.table if config.vision else {}
    of_the_text_model = {name: spec for name, spec in config.base_parameters.items() if name not in of_the_tower}
    try:
        tensors = dict(config.architecture.on_disk(of_the_text_model, read, names))
    except ModelError as error:
        raise InputError(f"this model cannot be exported: {error}") from None
    tensors |= {
        name: ExportedTensor.from_table(name, config.parameters[name], read)
        for name in (*of_the_tower, *config.added_parameters)
    }
    if is_untied:
        output = config.architecture.output
        tensors[output] = ExportedTensor.from_table(output, config.parameters[config.embedding], read)
    return {(names or {}).get(name, name): each for name, each in tensors.items()}


def warn_of_a_lost_bias(config: ModelConfig) -> None:
    """Warn if the export has no place for the routers' balancing bias.

    A run has such a bias only if its recipe accepted this.
    """
    if unexportable_biases(config):
        warnings.warn(
            f"model_type {config.model_type} has no place for the bias of moe.balance=bias, so the export chooses its "
            "experts without it; `packtrain eval` on the export and on the run shows what that costs",
            stacklevel=1,
        )
