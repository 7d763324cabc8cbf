"""A checkpoint's weights as a Hugging Face folder or a PEFT adapter, written a slice at a time."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.store import Checkpoint
from packtrain_models.config import ModelConfig
from packtrain_models.families import read_config
from packtrain_models.files.hf_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    safetensors_header,
    write_weights,
)
from packtrain_models.files.peft_folder import describe_adapter
from packtrain_models.parameters import is_adapter, lora_names, new_rows_name
from packtrain_models.sharding import Box

DTYPES = {"fp32": ("F32", "float32"), "bf16": ("BF16", "bfloat16"), "fp16": ("F16", "float16")}
SHARD_BYTES = 5_000_000_000
_SLICE = 1 << 24
_NOTABLE_LOSS = 0.05  # of an update
Frozen = Callable[[str, Box], np.ndarray]  # reads a tensor that no checkpoint holds from the run's initial weights


def config_of(checkpoint: Checkpoint) -> ModelConfig:
    """The model as it was trained."""
    changes = checkpoint.about.get("changes", {})
    config = replace(read_config(checkpoint.about["config"]), **changes)
    return replace(config, new_tokens=tuple(config.new_tokens), parameter_changes=tuple(checkpoint.parameters.items()))


class _Weights:
    def __init__(self, checkpoint: Checkpoint, frozen: Frozen | None) -> None:
        self.config = config_of(checkpoint)
        self._reader = StateReader(checkpoint.state)
        self._frozen = frozen
        self._reader.hold_files()
        self.update = self.kept = 0.0  # LoRA's update times itself, and times what rounding leaves of it

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        spec = self.config.parameters[name]
        read = self._frozen if self._frozen and not spec.trains else self._reader.read
        return read(name, box or Box.whole(spec.shape))

    def merged(self, name: str, precision: str) -> Iterator[np.ndarray]:
        """Whole rows at a time, with any LoRA and any new tokens' rows merged in."""
        table = self.config.parameters
        whole = Box.whole(self.config.parameters[name].shape)
        pair = [self.read(each) for each in lora_names(name.removesuffix(".weight")) if each in table]
        new_rows = self.read(new_rows_name(name)) if new_rows_name(name) in table else ()
        for box in whole.run(0, whole.size, _SLICE):
            values = self.read(name, box)
            if pair:
                update = self.config.lora_scale * pair[1][box.top : box.bottom] @ pair[0]
                if precision != "fp32":
                    left = _rounded(values + update, precision) - _rounded(values, precision)
                    self.update += float(np.vdot(update, update))
                    self.kept += float(np.vdot(left, update))
                values += update
            for token, row in zip(self.config.new_tokens, new_rows, strict=False):
                if box.top <= token < box.bottom:
                    values[token - box.top] = row
            yield values


def export_weights(
    checkpoint: Checkpoint, folder: Path, precision: str, shard_bytes: int = SHARD_BYTES, frozen: Frozen | None = None
) -> None:
    weights = _Weights(checkpoint, frozen)

    def chunks(name: str) -> Iterator[memoryview]:
        return (_narrowed(values, precision).data for values in weights.merged(name, precision))

    table = {name: spec for name, spec in checkpoint.parameters.items() if not is_adapter(name)}
    write_weights(table, folder, DTYPES[precision][0], chunks, shard_bytes)
    export_config(checkpoint, folder, precision)
    if weights.kept < (1 - _NOTABLE_LOSS) * weights.update:
        warnings.warn(
            f"rounding the merged weights to {precision} loses {1 - weights.kept / weights.update:.0%} of what LoRA "
            "has learnt; export with --adapter, or with --precision fp32 and serve it in fp16 or fp32",
            stacklevel=1,
        )


def export_adapter(checkpoint: Checkpoint, folder: Path, precision: str, frozen: Frozen | None) -> None:
    weights = _Weights(checkpoint, frozen)
    model = checkpoint.about["history"]["recipe"]["model"]
    names = [name for name in checkpoint.parameters if is_adapter(name)]
    with open(folder / ADAPTER_WEIGHTS, "wb") as file:
        shapes = {PEFT_PREFIX + name: checkpoint.parameters[name].shape for name in names}
        file.write(safetensors_header(shapes, DTYPES[precision][0]))
        file.writelines(_narrowed(weights.read(name), precision).data for name in names)
    described = describe_adapter(weights.config, model.get("source"), model.get("revision"))
    (folder / ADAPTER_CONFIG).write_text(json.dumps(described, indent=2))


def export_config(checkpoint: Checkpoint, folder: Path, precision: str) -> None:
    config = read_config(checkpoint.about["config"])
    name = DTYPES[precision][1]
    described = config.to_hf() | checkpoint.about["token_ids"] | {"dtype": name, "torch_dtype": name}
    trained_length = checkpoint.about.get("identity", {}).get("data.seq_len", 0)
    described["max_position_embeddings"] = max(config.max_position_embeddings, trained_length)
    (folder / "config.json").write_text(json.dumps(described, indent=2))


def _rounded(values: np.ndarray, precision: str) -> np.ndarray:
    narrow = _narrowed(values, precision)
    return (narrow.astype(np.int32) << 16).view(np.float32) if precision == "bf16" else narrow.astype(np.float32)


def _narrowed(values: np.ndarray, precision: str) -> np.ndarray:
    if precision != "bf16":
        return values.astype(DTYPES[precision][1], copy=False)
    import torch  # NumPy has no bfloat16

    return torch.from_numpy(values).bfloat16().view(torch.int16).numpy()
