"""Assigns the samples of a global batch to the replicas by their cost, which is called dealing here.

A sample of one long document takes far longer than one of short documents. A "row" in this module is a row of the
batch, which is one sample. All of it is pure arithmetic, which every rank repeats with the same result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from packtrain.layout.ranks import accumulation
from packtrain_models.config import ModelConfig
from packtrain_models.placement import even_split

# A rank looks up the documents of at most this many rows, so the replicas trade rows only within pools of that size.
POOL_ROWS = 256
_LEAST_ATTENTION_SHARE = 0.05  # of a layer's FLOPs; below it, rows cost too much alike to repay the look-ups
_ATTENTION_SLOWNESS = 1.6  # attention's kernels reach about 0.6 of the rate of the large products


def rows_differ_in_cost(config: ModelConfig, seq_len: int) -> bool:
    """Return whether a sample of one document costs so much more than one of short documents that dealing pays."""
    return config.attention_flops([seq_len]) > _LEAST_ATTENTION_SHARE * config.token_flops * seq_len


def row_cost(config: ModelConfig, lengths: list[int], trained: int) -> int:
    """Return the cost of a sample with documents of these lengths and `trained` trained tokens.

    The unit is FLOPs at the rate of the large matrix products, so attention's count for more.
    """
    return config.flops(lengths, trained) + int((_ATTENTION_SLOWNESS - 1) * config.attention_flops(lengths))


def deal(costs: Sequence[int], counts: Sequence[int]) -> list[list[int]]:
    """Give each replica its number of items from `counts`, so that the largest total cost is close to the least.

    Each round gives every replica one item, the costliest to the least loaded. Then the most loaded replica trades
    items with others for as long as that lowers its total. Each replica's items are returned costliest first.
    """
    cost = np.array(costs, np.int64)
    owner = np.empty(len(cost), np.int64)
    loads = np.zeros(len(counts), np.int64)
    order = np.argsort(-cost, kind="stable")
    dealt = 0
    for left in range(max(counts), 0, -1):  # replicas with an item more begin a round sooner
        takers = [replica for replica in np.argsort(loads, kind="stable") if counts[replica] >= left]
        items = order[dealt : dealt + len(takers)]
        owner[items] = takers
        loads[takers] += cost[items]
        dealt += len(takers)
    for _ in range(len(cost)):
        slowest = int(loads.argmax())
        slowest_items = np.flatnonzero(owner == slowest)
        moved = cost[slowest_items, None] - cost  # [its items, all items]: the load that each trade would pass on
        larger = np.maximum(loads[slowest] - moved, loads[owner] + moved)
        if not larger.size or larger.min() >= loads[slowest]:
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
    units = -(-global_size // unit)
    pool_size = max(POOL_ROWS // (len(even_split(units, replicas, 0)) * unit), 1)
    pools = -(-replicas // pool_size)
    pool = next(members for members in (even_split(replicas, pools, n) for n in range(pools)) if replica in members)
    shares = [even_split(units, replicas, member) for member in pool]
    rows = range(global_size)[shares[0].start * unit : shares[-1].stop * unit]
    costs = costs_of(rows) if len(pool) > 1 else [0] * len(rows)
    unit_costs = [sum(costs[start : start + unit]) for start in range(0, len(rows), unit)]
    local_items = deal(unit_costs, [len(share) for share in shares])[replica - pool.start]
    local_items.sort(key=lambda item: (item + 1) * unit > len(rows))  # the batch's one short micro-batch comes last
    dealt = [row for item in local_items for row in rows[item * unit : (item + 1) * unit]]
    count = accumulation(global_size, replicas, micro_size)
    return [dealt[step * micro_size : (step + 1) * micro_size] for step in range(count)]
