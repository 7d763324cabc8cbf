"""Finding a rank that is persistently slower than the others."""

from __future__ import annotations

import statistics
from collections import Counter

from packtrain.metrics.rank_figures import ranks_of
from packtrain.metrics.records import Record

SLOWER = 1.5  # than the median of the other ranks
PERSISTENT = 10  # iterations in a row
_MEASURABLE_MS = 2.0
_LEAST_SHARE = 0.25  # of the busiest rank's tokens; products with few rows are slow on any node


class StragglerWatch:
    """Collectives make every rank's iteration equally long, so this compares their own matrix products."""

    def __init__(self) -> None:
        self._streaks: Counter[int] = Counter()
        self.slowdowns: dict[str, float] = {}  # by a straggler's node, how many times longer it makes an iteration

    @property
    def current(self) -> set[int]:
        return {rank for rank, streak in self._streaks.items() if streak >= PERSISTENT}

    def add(self, record: Record) -> list[Record]:
        """The ranks that this iteration makes persistent stragglers."""
        ranks = sorted((each for each in ranks_of(record) if each["matmul_tflops"]), key=lambda r: r["matmul_tflops"])
        busiest = max((each["tokens_per_s"] for each in ranks), default=0)
        ranks = [each for each in ranks if each["tokens_per_s"] >= _LEAST_SHARE * busiest]
        if len(ranks) < 2:
            return []
        usual = statistics.median(each["matmul_tflops"] for each in ranks[1:])
        slow = [each for each in ranks if each["matmul_tflops"] * SLOWER < usual and each["matmul_ms"] > _MEASURABLE_MS]
        self._streaks = Counter({each["rank"]: self._streaks[each["rank"]] + 1 for each in slow})
        self.slowdowns = {}
        for each in reversed(slow):  # so that a node's slowest rank has the last word
            if self._streaks[each["rank"]] >= PERSISTENT:
                lost_ms = min(each["compute_ms"], record["iteration_ms"]) * (1 - each["matmul_tflops"] / usual)
                self.slowdowns[each["node"]] = record["iteration_ms"] / (record["iteration_ms"] - lost_ms)
        return [
            {"rank": each["rank"], "node": each["node"], "slowdown": round(usual / each["matmul_tflops"], 2)}
            for each in slow
            if self._streaks[each["rank"]] == PERSISTENT
        ]
