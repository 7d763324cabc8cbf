"""Finding a rank that is persistently slower than the others."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field

from packtrain.metrics.rank_figures import ranks_of
from packtrain.metrics.records import Record

SLOWER = 1.5  # than the median of the other ranks
PERSISTENT = 10  # more slow iterations than ordinary ones make a straggler, and as many more ordinary ones clear it
_MEASURABLE_MS = 2.0
_LEAST_SHARE = 0.25  # of the busiest rank's tokens; products with few rows are slow on any node


@dataclass
class _Suspect:
    """A rank that has been slow of late. One on a shared or throttled node still has ordinary iterations now and then,
    so each of those cancels one slow iteration, and not all of them."""

    node: str
    count: int = 0
    is_straggler: bool = False
    # Of the last iterations, how many times slower its products were, and how many times longer that made each.
    products: deque[float] = field(default_factory=lambda: deque(maxlen=PERSISTENT))
    iterations: deque[float] = field(default_factory=lambda: deque(maxlen=PERSISTENT))

    def add(self, slower: float, compute_ms: float, iteration_ms: float, is_slow: bool) -> None:
        self.count = min(self.count + (1 if is_slow else -1), PERSISTENT)
        lost_ms = min(compute_ms, iteration_ms) * (1 - 1 / max(slower, 1))
        self.products.append(slower)
        self.iterations.append(iteration_ms / (iteration_ms - lost_ms))


class StragglerWatch:
    """Finds stragglers by the speed of each rank's matrix products.

    The time of an iteration cannot show them, since collectives make it equally long on every rank.
    """

    def __init__(self) -> None:
        self._suspects: dict[int, _Suspect] = {}

    @property
    def current(self) -> set[int]:
        return {rank for rank, suspect in self._suspects.items() if suspect.is_straggler}

    @property
    def slowdowns(self) -> dict[str, float]:
        """How many times longer the slowest rank of each straggling node makes an iteration, by node."""
        by_node: dict[str, float] = {}
        for suspect in self._suspects.values():
            if suspect.is_straggler:
                by_node[suspect.node] = max(by_node.get(suspect.node, 1.0), statistics.median(suspect.iterations))
        return by_node

    def add(self, record: Record) -> list[Record]:
        """Take an iteration's record, and return the ranks that have become persistent stragglers with it."""
        ranks = sorted((each for each in ranks_of(record) if each["matmul_tflops"]), key=lambda r: r["matmul_tflops"])
        busiest = max((each["tokens_per_s"] for each in ranks), default=0)
        ranks = [each for each in ranks if each["tokens_per_s"] >= _LEAST_SHARE * busiest]
        if len(ranks) < 2:
            return []
        usual = statistics.median(each["matmul_tflops"] for each in ranks[1:])
        found = []
        for each in ranks:
            rank, slower = each["rank"], usual / each["matmul_tflops"]
            is_slow = slower > SLOWER and each["matmul_ms"] > _MEASURABLE_MS
            if not is_slow and rank not in self._suspects:
                continue
            suspect = self._suspects.setdefault(rank, _Suspect(each["node"]))
            suspect.add(slower, each["compute_ms"], record["iteration_ms"], is_slow)
            if suspect.count == 0:
                del self._suspects[rank]
            elif suspect.count == PERSISTENT and not suspect.is_straggler:
                suspect.is_straggler = True
                slowdown = round(statistics.median(suspect.products), 2)
                found.append({"rank": rank, "node": suspect.node, "slowdown": slowdown})
        return found
