"""A checkpoint's model: its config, and its weights with any LoRA merged in, read a slice at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain_models.adapters import adapted_projections, is_transposed, pair_names, vocabulary_modules, weight_name
from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.files.hf_folder import PEFT_PREFIX
from packtrain_models.files.peft_experts import in_peft_layout
from packtrain_models.files.peft_export import adapter_contents
from packtrain_models.files.peft_settings import multimodal_name
from packtrain_models.parameters import new_rows_name
from packtrain_models.published import around_text_config, whole_config
from packtrain_models.registry import read_config
from packtrain_models.stored.tensors import ExportedTensor

if TYPE_CHECKING:
    from torch import Tensor

DTYPES = {"fp32": ("F32", "float32"), "bf16": ("BF16", "bfloat16"), "fp16": ("F16", "float16")}
ReadBox = Callable[[str, Box], np.ndarray]  # into a new array, in fp32
Frozen = ReadBox  # reads a tensor that no checkpoint holds from the run's initial weights


def _base_config(checkpoint: StoredCheckpoint) -> ModelConfig:
    about = checkpoint.about
    config = read_config(about["config"], about.get("implementation", "native"))
    if not (trains := about.get("identity", {}).get("model.vision")):
        return config
    from packtrain_models.from_transformers.tower import read_vision

    return replace(config, vision=read_vision(whole_config(about["multimodal"]), trains))


def config_of(checkpoint: StoredCheckpoint) -> ModelConfig:
    """Return the config of the checkpoint's model as it was trained."""
    config = replace(_base_config(checkpoint), **checkpoint.about.get("changes", {}))
    return replace(
        config,
        new_tokens=tuple(config.new_tokens),
        kept_tokens=tuple(config.kept_tokens),
        other_lora_scales=tuple((module, scale) for module, scale in config.other_lora_scales),
        parameter_changes=tuple(checkpoint.parameters.items()),
        balance=checkpoint.about.get("identity", {}).get("moe.balance") or "none",
    )


def export_unties_embeddings(config: ModelConfig) -> bool:
    """Return whether an export must untie the embeddings and the output layer.

    LoRA on one of the two changes only that one.
    """
    return config.tie_word_embeddings and bool({*vocabulary_modules(config)} & {*adapted_projections(config)})


def described_config(checkpoint: StoredCheckpoint, is_multimodal: bool) -> dict[str, Any]:
    """Return the content of the export's config.json, apart from the precision."""
    config = _base_config(checkpoint)
    described = config.to_hf() | checkpoint.about["token_ids"]
    trained_length = checkpoint.about.get("identity", {}).get("data.seq_len", 0)
    # In long RoPE, and in any model of Transformers', other values may be worked out from this one.
    if config.implementation == "native" and not config.architecture.short_length:
        described["max_position_embeddings"] = max(config.max_position_embeddings, trained_length)
    return around_text_config(checkpoint.about["multimodal"], described) if is_multimodal else described


class MergedWeights:
    def __init__(self, config: ModelConfig, trained: ReadBox, frozen: ReadBox | None) -> None:
        self.config = config
        self._trained = trained
        self._frozen = frozen
        self._pair_of = functools.lru_cache(maxsize=1)(self._read_pair)

    @classmethod
    def of(cls, checkpoint: StoredCheckpoint, frozen: ReadBox | None) -> MergedWeights:
        reader = StateReader(checkpoint.state)
        reader.hold_files()
        return cls(config_of(checkpoint), reader.read, frozen)

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        spec = self.config.parameters[name]
        read = self._frozen if self._frozen and spec.is_frozen else self._trained
        return read(name, box or Box.whole(spec.shape))

    @property
    def adapted(self) -> list[str]:
        """The names of the tensors that LoRA changes."""
        output = vocabulary_modules(self.config)[1]
        modules = adapted_projections(self.config)
        return [f"{each}.weight" if each == output else weight_name(self.config, each) for each in modules]

    def unmerged(self, name: str, box: Box) -> Tensor:
        """Read some whole rows, with any new tokens' rows but without LoRA."""
        import torch

        name = self.config.output if name == self.config.architecture.output else name
        values = self.read(name, box)
        self._put_new_rows(name, box, values)
        return torch.from_numpy(values)

    def merged(self, name: str, box: Box) -> Tensor:
        """Read some whole rows, with any LoRA and any new tokens' rows merged in."""
        module = name.removesuffix(".weight")
        values = self.unmerged(name, box)
        if pair := self._pair_of(module):
            left, right = pair
            rows = left.shape[1]
            experts = range(box.top // rows, -(-box.bottom // rows))  # a linear layer counts as one
            scale = self.config.scale_of(module)
            updates = [scale * left[n, max(box.top - n * rows, 0) : box.bottom - n * rows] @ right[n] for n in experts]
            values.numpy()[:] += np.concatenate(updates)
        return values

    def adapter(self, is_multimodal: bool) -> dict[str, ExportedTensor]:
        """Return the adapter's tensors under PEFT's names."""
        import torch

        def written(name: str) -> ExportedTensor:
            spec = self.config.parameters[name]
            shape = spec.shape

            def values() -> list[Tensor]:
                return [in_peft_layout(name, torch.from_numpy(self.read(name)).view(shape))]

            return ExportedTensor(
                tuple(in_peft_layout(name, torch.empty(shape, device="meta")).shape), values, spec.buffer
            )

        contents = adapter_contents(self.config).items()
        return {
            PEFT_PREFIX + (multimodal_name(key, self.config.vision) if is_multimodal else key): written(name)
            for key, name in contents
        }

    def _put_new_rows(self, name: str, box: Box, values: np.ndarray) -> None:
        if new_rows_name(name) in self.config.parameters:
            for token, row in zip(self.config.new_tokens, self.read(new_rows_name(name)), strict=True):
                if box.top <= token < box.bottom:
                    values[token - box.top] = row

    def _read_pair(self, module: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Read the two factors of a module's LoRA update, or return None if it has none.

        There is a pair for each expert, in the weight's own orientation.
        """
        names = pair_names(self.config, module)
        if names[0] not in self.config.parameters:
            return None
        table = self.config.parameters
        down, up = (self.read(name).reshape(-1, *table[name].shape[-2:]) for name in names)
        return (down.swapaxes(1, 2), up.swapaxes(1, 2)) if is_transposed(self.config, module) else (up, down)
