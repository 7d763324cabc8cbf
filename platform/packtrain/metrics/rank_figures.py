"""Each rank's own figures in an iteration's record: as plain JSON for a few ranks, and packed for many."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Record = dict[str, Any]
PACKED = "packed_ranks"
MOST_PLAIN = 16
_VERSION = 1
# Whole numbers, of which the times are in microseconds. `tokens` is the replica's, and `node` counts among the names.
COLUMNS = ("iteration", "compute", "matmul", "matmul_flops", "tokens", "peak_memory", "node")


def rank_fields(columns: np.ndarray, nodes: Sequence[str], ranks_a_replica: int) -> Record:
    """Return the field of a record that holds each rank's figures. `columns` is [COLUMNS, ranks], in int64."""
    if columns.shape[1] <= MOST_PLAIN:
        return {"ranks": _spelt_out(columns, nodes, ranks_a_replica)}
    # Each column's bytes are grouped by their place value, which puts those that hardly vary side by side.
    planes = columns.astype("<i8").view(np.uint8).reshape(len(COLUMNS), -1, 8).transpose(0, 2, 1)
    content = json.dumps([_VERSION, list(nodes)], separators=(",", ":")).encode() + b"\n" + planes.tobytes()
    return {PACKED: base64.b64encode(zlib.compress(content, 6)).decode()}


def ranks_of(record: Record) -> list[Record]:
    if PACKED not in record:
        return record.get("ranks", [])
    header, _, data = zlib.decompress(base64.b64decode(record[PACKED])).partition(b"\n")
    planes = np.frombuffer(data, np.uint8).reshape(len(COLUMNS), 8, -1)
    columns = np.ascontiguousarray(planes.transpose(0, 2, 1)).view("<i8")[..., 0]
    return _spelt_out(columns, json.loads(header)[1], record["tp"] * record.get("cp", 1) * record["pp"])


def _spelt_out(columns: np.ndarray, nodes: Sequence[str], ranks_a_replica: int) -> list[Record]:
    return [
        {
            "rank": rank,
            "node": nodes[node],
            "iteration_ms": iteration / 1000,
            "compute_ms": compute / 1000,
            "tokens_per_s": round(tokens / ranks_a_replica / max(iteration, 1) * 1e6, 3),
            "matmul_ms": matmul / 1000,
            "matmul_tflops": round(flops / matmul / 1e6, 6) if matmul else None,
            "peak_memory_bytes": memory,
        }
        for rank, (iteration, compute, matmul, flops, tokens, memory, node) in enumerate(columns.T.tolist())
    ]


def with_ranks(record: Record) -> Record:
    """Return the record as users get it: with `ranks`, however that is stored."""
    return _UnpackedOnDemand(record) if PACKED in record else record


class _UnpackedOnDemand(dict[str, Any]):
    """A dict whose `ranks` is spelt out when something first reads it. At 512 ranks that takes 30 times the memory."""

    def __init__(self, record: Record) -> None:
        super().__init__({key: value for key, value in record.items() if key != PACKED}, ranks=_PENDING)
        self._packed = {key: record[key] for key in (PACKED, "tp", "cp", "pp") if key in record}

    def _unpacked(self) -> Any:
        if super().get("ranks") is _PENDING:
            self["ranks"] = ranks_of(self._packed)
        return super()

    def __getitem__(self, key: str) -> Any:
        if key == "ranks":
            self._unpacked()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        """Iterate as a dict does. Defining this method makes dict(record) and ** go through `__getitem__`."""
        return super().__iter__()

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def __eq__(self, other: object) -> bool:
        return dict(self) == (dict(other) if isinstance(other, dict) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _unpacking_first(name: str) -> Any:
    return lambda self, *arguments: getattr(self._unpacked(), name)(*arguments)


_PENDING = object()
for _name in ("items", "values", "pop", "popitem", "setdefault", "copy", "__repr__", "__or__", "__ror__"):
    setattr(_UnpackedOnDemand, _name, _unpacking_first(_name))
