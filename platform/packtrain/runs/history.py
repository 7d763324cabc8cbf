"""metrics.jsonl as columns, which stays quick at millions of iterations."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.json

from packtrain.metrics.fields import REAL, WHOLE, objective_metrics
from packtrain.runs.journal import last_line
from packtrain.storage import Location

_BLOCK = 1 << 25
SCHEMA = pa.schema(
    [*((name, pa.int64()) for name in WHOLE), *((name, pa.float64()) for name in REAL), ("skipped", pa.bool_())]
)
_OF_A_SOURCE = ("loss", "validation_loss", "tokens")


def read_columns(metrics: Location, schema: pa.Schema | None = None) -> pa.Table:
    """Every field but `ranks` and `sources`. As in any journal, a broken or unfinished line is passed over."""
    if schema is None:
        last = last_line(metrics) or {}
        own = [*objective_metrics(last), *(["pairs"] if "pairs" in last else [])]
        schema = pa.schema([*SCHEMA, *((each + name, pa.float64()) for name in own for each in ("", "validation_"))])
    return pa.concat_tables([schema.empty_table(), *(_parse(block, schema) for block in _blocks(metrics))])


def read_source_columns(metrics: Location, names: Sequence[str]) -> dict[str, dict[str, np.ndarray]]:
    """By source and field, with NaN where a record has none."""
    fields = pa.struct([(key, pa.float64()) for key in _OF_A_SOURCE])
    sources = read_columns(metrics, pa.schema([("sources", pa.struct([(name, fields) for name in names]))]))["sources"]
    return {
        name: {
            key: pyarrow.compute.struct_field(sources, [number, at]).to_numpy() for at, key in enumerate(_OF_A_SOURCE)
        }
        for number, name in enumerate(names)
    }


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


def _parse(block: bytes, schema: pa.Schema) -> pa.Table:
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        return pyarrow.json.read_json(io.BytesIO(block), pyarrow.json.ReadOptions(block_size=1 << 23), options)
    except pa.ArrowInvalid:
        rows = []
        for line in block.splitlines():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        return pa.Table.from_pylist([row for row in rows if isinstance(row, dict)], schema)
