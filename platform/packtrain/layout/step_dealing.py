"""Pure arithmetic that deals a step's samples, which may have any lengths, to replicas and micro-batches."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import numpy as np

from packtrain.layout.ranks import Layout
from packtrain.layout.replica_speeds import Speeds, is_faster


def spread(items: Sequence[int], sizes: Sequence[int], count: int, room: float = math.inf) -> list[list[int]]:
    """Spread the items over `count` bins, the largest first and each to the emptiest bin.

    An item that would take that bin past `room` opens another.
    """
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for item in sorted(items, key=lambda item: -sizes[item]):
        load, number = heapq.heappop(loads)
        if load and load + sizes[item] > room:
            heapq.heappush(loads, (load, number))
            load = 0
            number = len(bins)
            bins.append([])
        bins[number].append(item)
        heapq.heappush(loads, (load + sizes[item], number))
    return [sorted(members) for members in bins]


def _packed(samples: Sequence[int], lengths: Sequence[int], room: int, fewest: int) -> list[list[int]]:
    """Pack the samples into micro-batches of up to `room` tokens: at least `fewest`, if there are enough samples."""
    count = max(-(-sum(lengths[sample] for sample in samples) // room), fewest)
    return [batch for batch in spread(samples, lengths, count, room) if batch]


def _spread_by_speed(items: Sequence[int], costs: Sequence[int], speeds: Speeds) -> list[list[int]]:
    """Give the items to the replicas, the costliest first and each to the replica that would finish it soonest.

    The last items go to replicas that have none, since their speed could not be measured otherwise.
    """
    shares: list[list[int]] = [[] for _ in speeds]
    speed = np.array(speeds)
    loads = np.zeros(len(speeds))
    is_empty = np.ones(len(speeds), bool)
    for dealt, item in enumerate(sorted(items, key=lambda item: -costs[item])):
        finishes = (loads + costs[item]) / speed
        if len(items) - dealt <= is_empty.sum():
            finishes[~is_empty] = np.inf
        replica = int(finishes.argmin())
        shares[replica].append(item)
        loads[replica] += costs[item]
        is_empty[replica] = False
    return [sorted(share) for share in shares]


def deal_step(
    lengths: Sequence[int],
    costs: Sequence[int],
    room: int,
    layout: Layout,
    exact: bool,
    in_lockstep: bool,
    speeds: Speeds = (),
) -> list[list[list[int]]]:
    """Return each replica's micro-batches, as lists of the numbers of samples with up to `room` tokens in all.

    An exact run packs first and then deals whole micro-batches, as many together as there are replicas that share
    experts, so that they are the same at any replica count. With `in_lockstep`, all replicas get equally many. With
    `speeds`, a slower replica gets less if that makes the step faster.
    """
    even = _deal(lengths, costs, room, layout, exact, in_lockstep, ())
    if not speeds or (exact and in_lockstep):  # exact mode's micro-batches cannot be made smaller
        return even
    uneven = _deal(lengths, costs, room, layout, exact, in_lockstep, speeds)
    uneven_costs, even_costs = (
        [[sum(costs[sample] for sample in batch) for batch in share] for share in shares] for shares in (uneven, even)
    )
    return uneven if is_faster(uneven_costs, even_costs, speeds, layout.pipeline, in_lockstep) else even


def _deal(
    lengths: Sequence[int],
    costs: Sequence[int],
    room: int,
    layout: Layout,
    exact: bool,
    in_lockstep: bool,
    speeds: Speeds,
) -> list[list[list[int]]]:
    def share_out(item_costs: Sequence[int], takers: int) -> list[list[int]]:
        items = range(len(item_costs))
        return _spread_by_speed(items, item_costs, speeds) if speeds else spread(items, item_costs, takers)

    if exact:
        together = layout.expert
        packed = _packed(range(len(lengths)), lengths, room, 1)
        packed += [[]] * (-len(packed) % together)
        turns = [packed[start : start + together] for start in range(0, len(packed), together)]
        turn_costs = [sum(costs[sample] for batch in turn for sample in batch) for turn in turns]
        dealt = share_out(turn_costs, layout.data // together)
        shares = [[turns[turn][member] for turn in numbers] for numbers in dealt for member in range(together)]
    else:
        dealt = share_out(costs, layout.data)
        shares = [_packed(share, lengths, room, layout.pipeline) for share in dealt]
        if speeds and in_lockstep:  # a slower replica needs smaller micro-batches, and not fewer
            most = max(map(len, shares))
            shares = [_packed(share, lengths, room, most) for share in dealt]
    count = max(map(len, shares)) if in_lockstep else 1
    return [share + [[]] * (count - len(share)) for share in shares]
