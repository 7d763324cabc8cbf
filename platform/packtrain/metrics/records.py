"""A rank's account of an iteration, and the arithmetic that makes one record of them all."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import TIMERS
from packtrain.metrics.rank_figures import Record, rank_fields

_FIGURES = (
    "tokens",
    "trained_tokens",
    "flops",
    "iteration_ms",
    "matmul_ms",
    "matmul_flops",
    "peak_flops",
    "peak_memory",
    "all_to_all_ms",
    "shared_tokens",
)


@dataclass(frozen=True)
class RankRecord:
    rank: int
    node: str
    layout: Layout
    shared: dict[str, Any]  # the same on every rank: iteration, loss, lr, grad_norm and so on
    tokens: int  # its replica's, as are the next two
    trained_tokens: int
    flops: int
    iteration_ms: float
    timer_ms: dict[str, float]
    matmul_ms: float  # in a fixed sample of its products, which wait for no other rank
    matmul_flops: int
    peak_flops: float | None
    peak_memory: int
    all_to_all_ms: float = 0.0  # a part of the communication
    shared_tokens: int = 0  # those of its replica's tokens that lie in a prefix which another document computes


def _finite(fields: Record) -> Record:
    """Replace each number that is not finite with None, since JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields.items()
    }


class GroupRecords(NamedTuple):
    """The records of a rank group, which lies on one node, in the form that costs the aggregator least."""

    first_rank: int
    node: str
    layout: tuple[int, ...]  # the size of each of its axes
    shared: dict[str, Any]
    figures: bytes  # float64, [ranks, _FIGURES]

    @classmethod
    def of(cls, ranks: Sequence[RankRecord]) -> GroupRecords:
        """Pack the records of consecutive ranks."""
        first = ranks[0]
        rows = [
            [*(getattr(each, key) or 0 for key in _FIGURES), *(each.timer_ms[key] for key in TIMERS)] for each in ranks
        ]
        figures = np.array(rows, np.float64).tobytes()
        return cls(first.rank, first.node, tuple(first.layout.values()), first.shared, figures)

    def to_json(self) -> dict[str, Any]:
        """Return the records with each figure under its name, so that a later release can read them."""
        columns = np.frombuffer(self.figures).reshape(self.size, -1).T.tolist()
        return self._asdict() | {"figures": dict(zip((*_FIGURES, *TIMERS), columns, strict=True))}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> GroupRecords:
        figures = stored["figures"]
        columns = [figures.get(name, np.zeros_like(figures["tokens"])) for name in (*_FIGURES, *TIMERS)]
        return cls(**{**stored, "figures": np.array(columns, np.float64).T.tobytes()})

    @property
    def size(self) -> int:
        return len(self.figures) // (8 * (len(_FIGURES) + len(TIMERS)))


def merge(ranks: Sequence[RankRecord]) -> Record:
    """Merge the ranks' records into the iteration's record. `ranks` holds every rank's, in rank order."""
    return _merge([GroupRecords.of([each]) for each in ranks])


def _merge(parts: Sequence[GroupRecords]) -> Record:
    layout = Layout(*parts[0].layout)
    nodes = {node: number for number, node in enumerate(dict.fromkeys(part.node for part in parts))}
    table = np.frombuffer(b"".join(part.figures for part in parts)).reshape(layout.world_size, -1)
    column = dict(zip((*_FIGURES, *TIMERS), table.T, strict=True))
    replicas = layout.ranks_along("data", layout.rank(pipeline=layout.pipeline - 1))  # one rank of each
    slowest = float(column["iteration_ms"].max())
    tokens = int(column["tokens"][replicas].sum())
    seconds = slowest / 1000
    flops = float(column["flops"][replicas].sum()) / seconds
    record = _finite(parts[0].shared) | {
        "tokens": tokens,
        "trained_tokens": int(column["trained_tokens"][replicas].sum()),
        "computed_tokens": tokens - int(column["shared_tokens"][replicas].sum()),
        "iteration_ms": slowest,
        "tokens_per_s": tokens / seconds,
        "tokens_per_s_per_device": tokens / seconds / layout.world_size,
        "tflops_per_device": flops / layout.world_size / 1e12,
        "mfu": flops / float(column["peak_flops"].sum()) if column["peak_flops"].all() else None,
        "peak_memory_bytes": int(column["peak_memory"].max()),
        "world_size": layout.world_size,
        **layout.as_fields(),
        **{f"{timer}_ms": round(float(column[timer].mean()), 3) for timer in TIMERS},
    }
    if "idle_experts" in record:
        record["all_to_all_ms"] = round(float(column["all_to_all_ms"].mean()), 3)
    times = (1000 * column[key] for key in ("iteration_ms", "compute", "matmul_ms"))
    places = np.repeat([nodes[part.node] for part in parts], [part.size for part in parts])
    per_rank = np.stack([*times, column["matmul_flops"], column["tokens"], column["peak_memory"], places]).round()
    return record | rank_fields(per_rank.astype(np.int64), list(nodes), layout.replica_size)


def validation_fields(means: Mapping[str, float], tokens: float, cross_entropy: str | None = "loss") -> Record:
    """Return the fields that a validation adds to an iteration's record.

    `means` holds the loss and the objective's other metrics, and `cross_entropy` names the one of them that the
    perplexity is taken from.
    """
    perplexity = math.exp(means[cross_entropy]) if cross_entropy and means[cross_entropy] < 700 else None
    fields = {**means, "perplexity": perplexity, "tokens": round(tokens)}
    return _finite({f"validation_{name}": value for name, value in fields.items()})


def source_fields(losses: Mapping[str, float | None], tokens: Sequence[float]) -> Record:
    each = zip(losses.items(), tokens, strict=True)
    sources = {name: _finite({"loss": loss, "tokens": round(count)}) for (name, loss), count in each}
    return {"sources": sources} if sources else {}


def source_validation_fields(record: Record, losses: Mapping[str, float | None]) -> Record:
    sources = {name: record["sources"][name] | _finite({"validation_loss": loss}) for name, loss in losses.items()}
    return {"sources": sources} if sources else {}


class Collator:
    """Takes the parts of iterations in any order, and repeats too; gives an iteration's record once it has them all."""

    def __init__(self) -> None:
        self._open: dict[int, dict[int, GroupRecords]] = {}

    def add(self, record: GroupRecords | RankRecord) -> Record | None:
        part = record if isinstance(record, GroupRecords) else GroupRecords.of([record])
        iteration = part.shared["iteration"]
        parts = self._open.setdefault(iteration, {})
        parts[part.first_rank] = part
        if len(parts) * part.size < Layout(*part.layout).world_size:
            return None
        del self._open[iteration]
        return _merge([parts[rank] for rank in sorted(parts)])
