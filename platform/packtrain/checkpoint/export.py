"""A checkpoint's weights as a Hugging Face folder or a PEFT adapter, written a slice at a time."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.store import Checkpoint
from packtrain.errors import InputError
from packtrain_models.adapters import adapted_projections, is_transposed, pair_names, vocabulary_modules
from packtrain_models.balancing import biases_without_a_place
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.families import read_config
from packtrain_models.files.hf_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    safetensors_header,
    stored_tensors,
    write_weights,
)
from packtrain_models.files.peft_folder import (
    adapter_contents,
    as_peft_has_it,
    describe_adapter,
    wrapped,
)
from packtrain_models.files.stored import ReadRows, Written
from packtrain_models.files.stored_weights import unused_tensors
from packtrain_models.parameters import new_rows_name
from packtrain_models.published import around_text_config
from packtrain_models.sharding import Box

if TYPE_CHECKING:
    from torch import Tensor

DTYPES = {"fp32": ("F32", "float32"), "bf16": ("BF16", "bfloat16"), "fp16": ("F16", "float16")}
SHARD_BYTES = 5_000_000_000
_NOTABLE_LOSS = 0.05  # of an update
Read = Callable[[str, Box], np.ndarray]  # into a new array, in fp32
Frozen = Read  # reads a tensor that no checkpoint holds from the run's initial weights


def _base_config(checkpoint: Checkpoint) -> ModelConfig:
    return read_config(checkpoint.about["config"], checkpoint.about.get("implementation", "native"))


def config_of(checkpoint: Checkpoint) -> ModelConfig:
    """The model as it was trained."""
    changes = checkpoint.about.get("changes", {})
    config = replace(_base_config(checkpoint), **changes)
    return replace(config, new_tokens=tuple(config.new_tokens), parameter_changes=tuple(checkpoint.parameters.items()))


class MergedWeights:
    def __init__(self, config: ModelConfig, trained: Read, frozen: Read | None) -> None:
        self.config = config
        self._trained = trained
        self._frozen = frozen
        self._pair_of = functools.lru_cache(maxsize=1)(self._read_pair)
        self.update = self.kept = 0.0  # LoRA's update times itself, and times what rounding leaves of it

    @classmethod
    def of(cls, checkpoint: Checkpoint, frozen: Read | None) -> MergedWeights:
        reader = StateReader(checkpoint.state)
        reader.hold_files()
        return cls(config_of(checkpoint), reader.read, frozen)

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        spec = self.config.parameters[name]
        read = self._frozen if self._frozen and spec.is_frozen else self._trained
        return read(name, box or Box.whole(spec.shape))

    def merged(self, precision: str, name: str, box: Box) -> Tensor:
        """Some whole rows, with any LoRA and any new tokens' rows merged in."""
        import torch

        module = name.removesuffix(".weight")
        name = self.config.output if name == self.config.architecture.output else name
        values = self.read(name, box)
        self._put_new_rows(name, box, values)
        if pair := self._pair_of(module):
            left, right = pair
            rows = left.shape[1]
            experts = range(box.top // rows, -(-box.bottom // rows))  # a linear layer counts as one
            update = np.concatenate(
                [
                    self.config.lora_scale * left[n, max(box.top - n * rows, 0) : box.bottom - n * rows] @ right[n]
                    for n in experts
                ]
            )
            if precision != "fp32":
                rounded = _rounded(values + update, precision) - _rounded(values, precision)
                self.update += float(np.vdot(update, update))
                self.kept += float(np.vdot(rounded, update))
            values += update
        return torch.from_numpy(values)

    def on_disk(self, precision: str, like: Path | None) -> dict[str, Written]:
        config = self.config
        return tensors_on_disk(config, functools.partial(self.merged, precision), _unties_the_table(config), like)

    def adapter(self, is_multimodal: bool) -> dict[str, Written]:
        """Under PEFT's names."""
        import torch

        def written(name: str) -> Written:
            shape = self.config.parameters[name].shape

            def values() -> list[Tensor]:
                return [as_peft_has_it(name, torch.from_numpy(self.read(name)).view(shape))]

            return Written(tuple(as_peft_has_it(name, torch.empty(shape, device="meta")).shape), values)

        contents = adapter_contents(self.config).items()
        return {PEFT_PREFIX + (wrapped(key) if is_multimodal else key): written(name) for key, name in contents}

    def _put_new_rows(self, name: str, box: Box, values: np.ndarray) -> None:
        if new_rows_name(name) in self.config.parameters:
            for token, row in zip(self.config.new_tokens, self.read(new_rows_name(name)), strict=True):
                if box.top <= token < box.bottom:
                    values[token - box.top] = row

    def _read_pair(self, module: str) -> tuple[np.ndarray, np.ndarray] | None:
        """The factors of LoRA's update, for each expert, in the weight's own orientation."""
        names = pair_names(self.config, module)
        if names[0] not in self.config.parameters:
            return None
        table = self.config.parameters
        down, up = (self.read(name).reshape(-1, *table[name].shape[-2:]) for name in names)
        return (down.swapaxes(1, 2), up.swapaxes(1, 2)) if is_transposed(self.config, module) else (up, down)


def export_weights(
    checkpoint: Checkpoint,
    folder: Path,
    precision: str,
    shard_bytes: int = SHARD_BYTES,
    frozen: Frozen | None = None,
    multimodal: Path | None = None,
) -> None:
    """`multimodal` is the folder that the text model came from. The export gets its names and its other tensors."""
    weights = MergedWeights.of(checkpoint, frozen)
    config = weights.config
    tensors = weights.on_disk(precision, multimodal)
    if multimodal:
        tensors |= {name: Written.copy_of(each) for name, each in unused_tensors(config, multimodal).items()}
    write_weights(tensors, folder, DTYPES[precision][0], shard_bytes)
    export_config(checkpoint, folder, precision, is_multimodal=multimodal is not None)
    if biases_without_a_place(config):
        _warn_of_the_lost_bias(f"model_type {config.model_type}")
    if weights.kept < (1 - _NOTABLE_LOSS) * weights.update:
        warnings.warn(
            f"rounding the merged weights to {precision} loses {1 - weights.kept / weights.update:.0%} of what LoRA "
            "has learnt; export with --adapter, or with --precision fp32 and serve it in fp16 or fp32",
            stacklevel=1,
        )


def tensors_on_disk(config: ModelConfig, read: ReadRows, unties: bool, like: Path | None) -> dict[str, Written]:
    """Under the names that the folder `like` has for them, if there is one."""
    source = stored_tensors(like) if like else None
    try:
        tensors = dict(config.architecture.on_disk(config, read, source))
    except ModelError as error:
        raise InputError(f"this model cannot be exported: {error}") from None
    tensors |= {name: Written.as_it_is(name, config.parameters[name], read) for name in config.added_parameters}
    if unties:
        output = config.architecture.output
        tensors[output] = Written.as_it_is(output, config.parameters[config.embedding], read)
    return {source[name].name if source and name in source else name: each for name, each in tensors.items()}


def export_adapter(checkpoint: Checkpoint, folder: Path, precision: str, frozen: Frozen | None) -> None:
    from packtrain_models.files.widening import as_bytes

    weights = MergedWeights.of(checkpoint, frozen)
    model = checkpoint.about["history"]["recipe"]["model"]
    is_multimodal = "multimodal" in checkpoint.about
    dtype = DTYPES[precision][0]
    tensors = weights.adapter(is_multimodal)
    with open(folder / ADAPTER_WEIGHTS, "wb") as file:
        file.write(safetensors_header({name: each.shape for name, each in tensors.items()}, dtype))
        for each in tensors.values():
            file.writelines(as_bytes(values, dtype) for values in each.values())
    if _was_balanced_by_a_bias(checkpoint):
        _warn_of_the_lost_bias("an adapter")
    described = describe_adapter(weights.config, model.get("source"), model.get("revision"), is_multimodal)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(described, indent=2))


def _unties_the_table(config: ModelConfig) -> bool:
    """LoRA on the embeddings or on the output layer changes only that one."""
    return config.tie_word_embeddings and bool({*vocabulary_modules(config)} & {*adapted_projections(config)})


def _was_balanced_by_a_bias(checkpoint: Checkpoint) -> bool:
    return checkpoint.about.get("identity", {}).get("moe.balance") == "bias"


def _warn_of_the_lost_bias(holder: str) -> None:
    warnings.warn(
        f"{holder} has no place for the bias of moe.balance=bias, so the export chooses its experts without it; "
        "`packtrain eval` on the export and on the run shows what that costs",
        stacklevel=1,
    )


def export_config(checkpoint: Checkpoint, folder: Path, precision: str, is_multimodal: bool = False) -> None:
    config = _base_config(checkpoint)
    name = DTYPES[precision][1]
    described = config.to_hf() | checkpoint.about["token_ids"] | {"dtype": name, "torch_dtype": name}
    described |= {"tie_word_embeddings": False} if _unties_the_table(config_of(checkpoint)) else {}
    trained_length = checkpoint.about.get("identity", {}).get("data.seq_len", 0)
    # In long RoPE, and in any model of Transformers', other values may be worked out from this one.
    if config.implementation == "native" and not config.architecture.short_length:
        described["max_position_embeddings"] = max(config.max_position_embeddings, trained_length)
    if is_multimodal:
        described = around_text_config(checkpoint.about["multimodal"], described)
    (folder / "config.json").write_text(json.dumps(described, indent=2))


def _rounded(values: np.ndarray, precision: str) -> np.ndarray:
    import torch  # NumPy has no bfloat16

    return torch.from_numpy(values).to(getattr(torch, DTYPES[precision][1])).float().numpy()
