"""A checkpoint's weights as a Hugging Face folder, written a slice at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.store import Checkpoint
from packtrain_models.config import ModelConfig
from packtrain_models.hf_folder import write_weights
from packtrain_models.sharding import Box

DTYPES = {"fp32": ("F32", "float32"), "bf16": ("BF16", "bfloat16"), "fp16": ("F16", "float16")}
SHARD_BYTES = 5_000_000_000
_SLICE = 1 << 24


def export_weights(checkpoint: Checkpoint, folder: Path, precision: str, shard_bytes: int = SHARD_BYTES) -> None:
    reader = StateReader(checkpoint.state)

    def chunks(name: str) -> Iterator[memoryview]:
        whole = Box.whole(checkpoint.parameters[name].shape)
        for box in whole.run(0, whole.size, _SLICE):
            yield _narrowed(reader.read(name, box), precision).data

    write_weights(checkpoint.parameters, folder, DTYPES[precision][0], chunks, shard_bytes)
    export_config(checkpoint, folder, precision)


def export_config(checkpoint: Checkpoint, folder: Path, precision: str) -> None:
    config, name = ModelConfig.from_hf(checkpoint.about["config"]), DTYPES[precision][1]
    described = config.to_hf() | checkpoint.about["token_ids"] | {"dtype": name, "torch_dtype": name}
    trained_length = checkpoint.about.get("identity", {}).get("data.seq_len", 0)
    described["max_position_embeddings"] = max(config.max_position_embeddings, trained_length)
    (folder / "config.json").write_text(json.dumps(described, indent=2))


def _narrowed(values: np.ndarray, precision: str) -> np.ndarray:
    if precision != "bf16":
        return values.astype(DTYPES[precision][1], copy=False)
    import torch  # NumPy has no bfloat16

    return torch.from_numpy(values).bfloat16().view(torch.int16).numpy()
