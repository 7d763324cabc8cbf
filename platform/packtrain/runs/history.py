"""metrics.jsonl as columns, which stays quick at millions of iterations."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.json

from packtrain.metrics.records import PHASES
from packtrain.storage import Location

_BLOCK = 1 << 25
_WHOLE = (
    "iteration", "consumed_samples", "global_batch_size", "micro_batch_size", "tokens", "trained_tokens",
    "skipped_iterations", "nan_iterations", "peak_memory_bytes", "world_size", "tp", "pp", "dp", "validation_tokens",
)  # fmt: skip
_REAL = (
    "time", "loss", "grad_norm", "lr", "loss_scale", "iteration_ms", *(f"{phase}_ms" for phase in PHASES),
    "tokens_per_s", "tokens_per_s_per_device", "tflops_per_device", "mfu", "validation_loss", "validation_perplexity",
)  # fmt: skip
SCHEMA = pa.schema(
    [*((name, pa.int64()) for name in _WHOLE), *((name, pa.float64()) for name in _REAL), ("skipped", pa.bool_())]
)
_OPTIONS = pyarrow.json.ParseOptions(explicit_schema=SCHEMA, unexpected_field_behavior="ignore")


def read_columns(metrics: Location) -> pa.Table:
    """Every field but `ranks`. As for all readers of a journal, a broken or unfinished line is passed over."""
    return pa.concat_tables([SCHEMA.empty_table(), *(table for block in _blocks(metrics) for table in _parse(block))])


def _blocks(location: Location) -> Iterator[bytes]:
    offset, size = 0, _BLOCK
    with contextlib.suppress(FileNotFoundError):
        while block := location.read(offset, size):
            if end := block.rfind(b"\n") + 1:
                offset += end
                yield block[:end]
            elif len(block) < size:
                return
            else:
                size *= 2


def _parse(block: bytes) -> Iterator[pa.Table]:
    try:
        yield pyarrow.json.read_json(io.BytesIO(block), pyarrow.json.ReadOptions(block_size=1 << 23), _OPTIONS)
    except pa.ArrowInvalid:
        rows = []
        for line in block.splitlines():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        yield pa.Table.from_pylist([row for row in rows if isinstance(row, dict)], SCHEMA)
