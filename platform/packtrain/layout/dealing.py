"""Assigns the samples of a global batch to the replicas by cost and speed, which is called dealing here.

A sample of one long document takes far longer than one of short documents. A "row" in this module is a row of the
batch, which is one sample. All of it is pure arithmetic, which every rank repeats with the same result.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from packtrain.layout.ranks import accumulation
from packtrain.layout.replica_speeds import Speeds, is_faster
from packtrain_models.config import ModelConfig
from packtrain_models.placement import even_split

# A rank looks up the documents of at most this many rows, so the replicas trade rows only within pools of that size.
POOL_ROWS = 256
_LEAST_ATTENTION_SHARE = 0.05  # of a layer's FLOPs; below it, rows cost too much alike to repay the look-ups
_ATTENTION_SLOWNESS = 1.6  # attention's kernels reach about 0.6 of the rate of the large products


def rows_differ_in_cost(config: ModelConfig, seq_len: int) -> bool:
    """Return whether a sample of one document costs so much more than one of short documents that dealing pays.

    That is always so where some samples may hold images.
    """
    if config.vision:
        return True
    return config.attention_flops([seq_len]) > _LEAST_ATTENTION_SHARE * config.token_flops * seq_len


def row_cost(config: ModelConfig, lengths: list[int], trained: int, shared: Sequence[int] = ()) -> int:
    """Return the cost of a sample. The arguments are those of `ModelConfig.flops`.

    The unit is FLOPs at the rate of the large matrix products, so attention's count for more.
    """
    attention = config.attention_flops(lengths) - config.attention_flops(shared)
    return config.flops(lengths, trained, shared) + int((_ATTENTION_SLOWNESS - 1) * attention)


def deal(costs: Sequence[int], counts: Sequence[int], speeds: Speeds = ()) -> list[list[int]]:
    """Give each replica its number of items from `counts`, so that the largest total cost is close to the least.

    Each round gives every replica one item, the costliest to the least loaded. Then the most loaded replica trades
    items with others for as long as that lowers its total. Each replica's items are returned costliest first.
    With `speeds`, a replica's load is its total cost divided by its speed.
    """
    cost = np.array(costs, np.int64)
    owner = np.empty(len(cost), np.int64)
    loads = np.zeros(len(counts), np.int64)
    speed = np.array(speeds or [1.0] * len(counts))
    order = np.argsort(-cost, kind="stable")
    dealt = 0
    for left in range(max(counts), 0, -1):  # replicas with an item more begin a round sooner
        takers = [replica for replica in np.argsort(loads / speed, kind="stable") if counts[replica] >= left]
        items = order[dealt : dealt + len(takers)]
        owner[items] = takers
        loads[takers] += cost[items]
        dealt += len(takers)
    for _ in range(len(cost)):
        slowest = int((loads / speed).argmax())
        slowest_items = np.flatnonzero(owner == slowest)
        moved = cost[slowest_items, None] - cost  # [its items, all items]: the load that each trade would pass on
        larger = np.maximum((loads[slowest] - moved) / speed[slowest], (loads[owner] + moved) / speed[owner])
        if not larger.size or larger.min() >= loads[slowest] / speed[slowest]:
            break
        given, taken = np.unravel_index(larger.argmin(), larger.shape)
        partner = owner[taken]
        loads[slowest] -= moved[given, taken]
        loads[partner] += moved[given, taken]
        owner[slowest_items[given]] = partner
        owner[taken] = slowest
    return [order[owner[order] == replica].tolist() for replica in range(len(counts))]


def micro_batches_by_cost(
    global_size: int,
    replicas: int,
    replica: int,
    micro_size: int,
    exact: bool,
    costs_of: Callable[[range], Sequence[int]],
) -> list[list[int]]:
    """Return the rows of each of the replica's micro-batches, which have the same sizes as when dealt in order.

    An exact run deals whole micro-batches, which must be the same at any replica count. `costs_of` is called once, for
    the rows of the replica's pool.
    """
    unit = micro_size if exact else 1
    counts = [len(even_split(-(-global_size // unit), replicas, member)) for member in range(replicas)]
    dealt = _rows_by_cost(global_size, unit, counts, replica, costs_of)
    count = accumulation(global_size, replicas, micro_size)
    return [dealt[step * micro_size : (step + 1) * micro_size] for step in range(count)]


def _rows_by_cost(
    global_size: int,
    unit: int,
    counts: Sequence[int],
    replica: int,
    costs_of: Callable[[range], Sequence[int]],
    speeds: Speeds = (),
) -> list[int]:
    """Return the replica's rows, when each replica gets its number from `counts` of units of `unit` rows."""
    replicas = len(counts)
    pool_size = max(POOL_ROWS // (max(counts) * unit), 1)
    pools = -(-replicas // pool_size)
    pool = next(members for members in (even_split(replicas, pools, n) for n in range(pools)) if replica in members)
    rows = range(global_size)[sum(counts[: pool.start]) * unit : sum(counts[: pool.stop]) * unit]
    costs = costs_of(rows) if len(pool) > 1 else [0] * len(rows)
    unit_costs = [sum(costs[start : start + unit]) for start in range(0, len(rows), unit)]
    local_items = deal(unit_costs, counts[pool.start : pool.stop], speeds[pool.start : pool.stop])[replica - pool.start]
    local_items.sort(key=lambda item: (item + 1) * unit > len(rows))  # the batch's one short micro-batch comes last
    return [row for item in local_items for row in rows[item * unit : (item + 1) * unit]]


def micro_batches_by_speed(
    global_size: int,
    speeds: Speeds,
    replica: int,
    micro_size: int,
    stages: int,
    exact: bool,
    in_lockstep: bool,
    costs_of: Callable[[range], Sequence[int]] | None = None,
) -> list[list[int]] | None:
    """Return the rows of each of the replica's micro-batches, or None if an even deal is about as fast.

    For example, 12 rows go to replicas of speeds 1 and 0.5 as 8 and 4. No micro-batch has over `micro_size` rows. In
    lockstep all replicas get equally many micro-batches, so a slower replica's are smaller.
    """
    counts = _counts_by_speed(global_size, speeds, micro_size, stages, exact, in_lockstep)
    if counts is None:
        return None
    unit = micro_size if exact else 1
    if costs_of:
        rows = _rows_by_cost(global_size, unit, counts, replica, costs_of, speeds)
    else:
        rows = list(range(global_size)[sum(counts[:replica]) * unit :][: counts[replica] * unit])
    sizes = _micro_sizes([count * unit for count in counts], micro_size, in_lockstep)[replica]
    return [rows[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@functools.lru_cache(maxsize=16)
def _counts_by_speed(
    global_size: int, speeds: Speeds, micro_size: int, stages: int, exact: bool, in_lockstep: bool
) -> tuple[int, ...] | None:
    """Return each replica's number of rows, or in an exact run of micro-batches. Return None for an even deal.

    Every replica gets at least one, since its speed could not be measured otherwise.
    """
    unit = micro_size if exact else 1
    units = -(-global_size // unit)
    if units <= len(speeds) or (exact and in_lockstep):  # exact mode's micro-batches cannot be made smaller
        return None
    bubble = (stages - 1) * micro_size / unit
    counts = [1] * len(speeds)
    finishes = [((2 + bubble) / speed, replica) for replica, speed in enumerate(speeds)]  # with one unit more
    heapq.heapify(finishes)
    for _ in range(units - len(speeds)):
        replica = finishes[0][1]
        counts[replica] += 1
        heapq.heapreplace(finishes, ((counts[replica] + 1 + bubble) / speeds[replica], replica))
    even_counts = [len(even_split(units, len(speeds), replica)) for replica in range(len(speeds))]
    uneven, even = (_micro_sizes([n * unit for n in each], micro_size, in_lockstep) for each in (counts, even_counts))
    return tuple(counts) if is_faster(uneven, even, speeds, stages, in_lockstep) else None


def _micro_sizes(rows: Sequence[int], micro_size: int, in_lockstep: bool) -> list[list[int]]:
    """Return the sizes of each replica's micro-batches, given each replica's number of rows."""
    if in_lockstep:
        turns = -(-max(rows) // micro_size)
        return [[len(even_split(count, turns, turn)) for turn in range(turns)] for count in rows]
    return [[min(micro_size, count - start) for start in range(0, count, micro_size)] for count in rows]
