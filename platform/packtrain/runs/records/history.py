"""metrics.jsonl as columns, which stays quick at millions of iterations."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.json

from packtrain.data.order.shuffling import scramble
from packtrain.metrics.fields import REAL, WHOLE, expert_metrics, objective_metrics
from packtrain.runs.records.growing_file import StoredBytes
from packtrain.runs.records.journal import last_line
from packtrain.storage.location import Location

_BLOCK = 1 << 25
SCHEMA = pa.schema(
    [*((name, pa.int64()) for name in WHOLE), *((name, pa.float64()) for name in REAL), ("skipped", pa.bool_())]
)
_MOST_SAMPLED = 100_000
OF_A_PART = {"sources": ("loss", "validation_loss", "tokens"), "tasks": ("accuracy", "answer_loss")}


def read_columns(metrics: Location) -> pa.Table:
    """Read the metrics records as a table, with every field but `ranks` and `sources`.

    As in any journal, a broken or unfinished line is passed over.
    """
    schema = _schema(metrics)
    return pa.concat_tables([schema.empty_table(), *(_parse(block, schema) for block in _blocks(metrics))])


def column_blocks(
    metrics: Location, sources: Sequence[str] = (), tasks: Sequence[str] = (), step_metrics: Sequence[str] = ()
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the metrics records as columns, a few megabytes at a time, with NaN where a record has no value.

    The fields of these named sources and tasks come too, each under `part_column`. So do these metrics of
    `Trainer.step`, each as `metrics/NAME`.
    """
    schema = with_parts = _schema(metrics)
    parts = {"sources": sources, "tasks": tasks}
    for kind in (kind for kind, names in parts.items() if names):
        of_each = pa.struct([(key, pa.float64()) for key in OF_A_PART[kind]])
        with_parts = with_parts.append(pa.field(kind, pa.struct([(name, of_each) for name in parts[kind]])))
    if step_metrics:
        with_parts = with_parts.append(pa.field("metrics", pa.struct([(name, pa.float64()) for name in step_metrics])))
    for table in (_parse(block, with_parts) for block in _blocks(metrics)):
        columns = {key: table[key].to_numpy().astype(float) for key in schema.names if key != "skipped"}
        for number, name in enumerate(step_metrics):
            columns[f"metrics/{name}"] = pyarrow.compute.struct_field(table["metrics"], [number]).to_numpy()
        for kind, names in parts.items():
            for (number, name), (at, key) in itertools.product(enumerate(names), enumerate(OF_A_PART[kind])):
                columns[part_column(kind, name, key)] = pyarrow.compute.struct_field(
                    table[kind], [number, at]
                ).to_numpy()
        if len(table):
            yield columns


def part_column(kind: str, name: str, key: str) -> str:
    return f"{kind}/{name}/{key}"


class Sampled:
    """Every iteration of a short run, and of a long one an even draw of 50,000 to 100,000: enough for any median."""

    def __init__(self) -> None:
        self.columns: dict[str, np.ndarray] = {}
        self.seen = 0
        self._one_in = 1

    def add(self, block: dict[str, np.ndarray]) -> None:
        self.seen += len(block["iteration"])
        self.columns = {key: np.append(self.columns.get(key, ()), values) for key, values in block.items()}
        # By a hash, so that the draw does not keep step with anything that a run does at intervals.
        draws = scramble(self.columns["iteration"].astype(np.uint64))
        while (kept := draws % np.uint64(self._one_in) == 0).sum() > _MOST_SAMPLED:
            self._one_in *= 2
        self.columns = {key: values[kept] for key, values in self.columns.items()}


def _schema(metrics: Location) -> pa.Schema:
    last = last_line(metrics) or {}
    extra_metrics = [*objective_metrics(last), *expert_metrics(last), *(["pairs"] if "pairs" in last else [])]
    return pa.schema(
        [*SCHEMA, *((each + name, pa.float64()) for name in extra_metrics for each in ("", "validation_"))]
    )


def _blocks(location: Location) -> Iterator[bytes]:
    contents = StoredBytes(location)
    offset = 0
    size = _BLOCK
    while block := contents.read(offset, size):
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
