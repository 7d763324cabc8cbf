"""Finding a rank that is persistently slower than the others."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field

from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import REPLICA_SPEEDS
from packtrain.metrics.rank_figures import ranks_of
from packtrain.metrics.records import Record

SLOWER = 1.5  # than the median of the other ranks
PERSISTENT = 10  # more slow iterations than ordinary ones make a straggler, and as many more ordinary ones clear it
_SUSPECTED = 3  # such iterations make a rank the likely cause of its replica's slowness
_MEASURABLE_MS = 2.0
_LEAST_SHARE = 0.25  # of the tokens that a rank is due; products with few rows are slow on any node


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

    def add(self, slower: float, slowdown: float, is_slow: bool) -> None:
        self.count = min(self.count + (1 if is_slow else -1), PERSISTENT)
        self.products.append(slower)
        self.iterations.append(slowdown)


def _slowdown(record: Record, rank: Record, slower: float, usual_compute_ms: float) -> float:
    """Return how many times longer the iteration took than it would if this rank had the usual speed.

    All replicas would then get equal shares. Where a slow one has been dealt less, the others have had to take more.
    """
    iteration_ms = record["iteration_ms"]
    compute_ms = min(rank["compute_ms"], iteration_ms)
    at_usual_speed_ms = compute_ms / max(slower, 1)
    if REPLICA_SPEEDS in record:
        rows = record["global_batch_size"]
        equal_share = -(-rows // record["dp"]) / rows * record["tokens"]
        tokens = rank["tokens_per_s"] * rank["iteration_ms"] / 1000 * record["world_size"] / record["dp"]
        at_usual_speed_ms *= equal_share / tokens
        compute_ms = min(max(compute_ms, usual_compute_ms), iteration_ms)
    return iteration_ms / (iteration_ms - max(compute_ms - at_usual_speed_ms, 0))


def _replica_slowness(record: Record, layout: Layout) -> dict[int, float]:
    """Return, by rank, how many times slower its replica is than the others. It is empty while the speeds are equal."""
    if REPLICA_SPEEDS not in record:
        return {}
    speeds = record[REPLICA_SPEEDS]
    by_replica = [statistics.median(speeds[:n] + speeds[n + 1 :]) / speed for n, speed in enumerate(speeds)]
    return {rank: by_replica[layout.place_of(rank)["data"].rank] for rank in range(layout.world_size)}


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
        """How many times longer the slowest rank of each straggling node makes an iteration, by node.

        This is what remains after the node's replica has been dealt fewer rows. The comparison is with as many
        replicas, all of the usual speed and with equal shares.
        """
        by_node: dict[str, float] = {}
        for suspect in self._suspects.values():
            if suspect.is_straggler:
                by_node[suspect.node] = max(by_node.get(suspect.node, 1.0), statistics.median(suspect.iterations))
        return by_node

    def add(self, record: Record) -> list[Record]:
        """Take an iteration's record, and return the ranks that have become persistent stragglers with it."""
        ranks = sorted((each for each in ranks_of(record) if each["matmul_tflops"]), key=lambda r: r["matmul_tflops"])
        busiest = max((each["tokens_per_s"] for each in ranks), default=0)
        # A rank that has few rows because it is slow must stay in view.
        least = _LEAST_SHARE * busiest * min(record.get(REPLICA_SPEEDS, [1]))
        ranks = [each for each in ranks if each["tokens_per_s"] >= least]
        if len(ranks) < 2:
            return []
        usual = statistics.median(each["matmul_tflops"] for each in ranks[1:])
        usual_matmul_ms = statistics.median(each["matmul_ms"] for each in ranks[1:])
        usual_compute_ms = statistics.median(each["compute_ms"] for each in ranks[1:])
        layout = Layout.of_record(record)
        replica_slowness = _replica_slowness(record, layout)
        found = []
        for each in ranks:
            rank = each["rank"]
            replica_slower = replica_slowness.get(rank, 1.0)
            # Products with fewer rows have a lower rate on any device, so a slow rank must also take longer, unless it
            # has been dealt fewer rows for being slow.
            longer = each["matmul_ms"] / usual_matmul_ms * max(replica_slower, 1)
            slower = min(usual / each["matmul_tflops"], longer)
            if replica_slower > 1 and self._slows_its_replica(layout, rank):
                slower = max(slower, replica_slower)
            is_slow = slower > SLOWER and each["matmul_ms"] > _MEASURABLE_MS
            if not is_slow and rank not in self._suspects:
                continue
            suspect = self._suspects.setdefault(rank, _Suspect(each["node"]))
            suspect.add(slower, _slowdown(record, each, slower, usual_compute_ms), is_slow)
            if suspect.count == 0:
                del self._suspects[rank]
            elif suspect.count == PERSISTENT and not suspect.is_straggler:
                suspect.is_straggler = True
                slowdown = round(statistics.median(suspect.products), 2)
                found.append({"rank": rank, "node": suspect.node, "slowdown": slowdown})
        return found

    def _slows_its_replica(self, layout: Layout, rank: int) -> bool:
        """Return whether this rank is known to be the cause, if its replica is slow.

        A rank that has been dealt few rows has products so short that they may not show a shared or throttled device.
        """
        return layout.replica_size == 1 or self._suspects.get(rank, _Suspect("")).count >= _SUSPECTED
