"""A rank's account of an iteration, and the arithmetic that makes one record of them all."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import PHASES

Record = dict[str, Any]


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
    phase_ms: dict[str, float]
    own_ms: float  # in a fixed sample of its products, which wait for no other rank
    own_flops: int
    peak_flops: float | None
    peak_memory: int


def _finite(fields: Record) -> Record:
    """JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields.items()
    }


def merge(ranks: Sequence[RankRecord]) -> Record:
    """`ranks` holds every rank's record of one iteration, in rank order."""
    layout = ranks[0].layout
    replicas = [ranks[layout.rank(replica, layout.pp - 1, 0)] for replica in range(layout.dp)]
    slowest = max(ranks, key=lambda each: each.iteration_ms)
    seconds = slowest.iteration_ms / 1000
    tokens, trained = sum(each.tokens for each in replicas), sum(each.trained_tokens for each in replicas)
    flops = sum(each.flops for each in replicas) / seconds
    peaks = [each.peak_flops or 0 for each in ranks]
    record = _finite(ranks[0].shared) | {
        "tokens": tokens,
        "trained_tokens": trained,
        "iteration_ms": slowest.iteration_ms,
        "tokens_per_s": tokens / seconds,
        "tokens_per_s_per_device": tokens / seconds / layout.world_size,
        "tflops_per_device": flops / layout.world_size / 1e12,
        "mfu": flops / sum(peaks) if all(peaks) else None,
        "peak_memory_bytes": max(each.peak_memory for each in ranks),
        "world_size": layout.world_size,
        "tp": layout.tp,
        "pp": layout.pp,
        "dp": layout.dp,
        **{f"{phase}_ms": round(sum(each.phase_ms[phase] for each in ranks) / len(ranks), 3) for phase in PHASES},
    }
    return record | {"ranks": [_own(each) for each in ranks]}


def validation_fields(means: Mapping[str, float], tokens: float, is_cross_entropy: bool = True) -> Record:
    """`means` holds the loss and the objective's other metrics."""
    perplexity = math.exp(means["loss"]) if is_cross_entropy and means["loss"] < 700 else None
    fields = {**means, "perplexity": perplexity, "tokens": round(tokens)}
    return _finite({f"validation_{name}": value for name, value in fields.items()})


def source_fields(losses: Mapping[str, float | None], tokens: Sequence[float]) -> Record:
    each = zip(losses.items(), tokens, strict=True)
    sources = {name: _finite({"loss": loss, "tokens": round(count)}) for (name, loss), count in each}
    return {"sources": sources} if sources else {}


def source_validation_fields(record: Record, losses: Mapping[str, float | None]) -> Record:
    sources = {name: record["sources"][name] | _finite({"validation_loss": loss}) for name, loss in losses.items()}
    return {"sources": sources} if sources else {}


def _own(record: RankRecord) -> Record:
    share = record.tokens / (record.layout.tp * record.layout.pp)
    return {
        "rank": record.rank,
        "node": record.node,
        "iteration_ms": round(record.iteration_ms, 3),
        "compute_ms": round(record.phase_ms["compute"], 3),
        "tokens_per_s": round(share / record.iteration_ms * 1000, 3),
        "matmul_ms": round(record.own_ms, 3),
        "matmul_tflops": round(record.own_flops / record.own_ms / 1e9, 6) if record.own_ms else None,
        "peak_memory_bytes": record.peak_memory,
    }


class Collator:
    """Takes ranks' records in any order, and repeats too; gives an iteration's record once it has them all."""

    def __init__(self) -> None:
        self._open: dict[int, dict[int, RankRecord]] = {}

    def add(self, record: RankRecord) -> Record | None:
        iteration = record.shared["iteration"]
        ranks = self._open.setdefault(iteration, {})
        ranks[record.rank] = record
        if len(ranks) < record.layout.world_size:
            return None
        del self._open[iteration]
        return merge([ranks[rank] for rank in range(len(ranks))])
