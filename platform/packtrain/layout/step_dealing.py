"""Pure arithmetic that deals a step's samples, which may have any lengths, to replicas and micro-batches."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from packtrain.layout.ranks import Layout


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


def deal_step(
    lengths: Sequence[int], costs: Sequence[int], room: int, layout: Layout, exact: bool, in_lockstep: bool
) -> list[list[list[int]]]:
    """Return each replica's micro-batches, as lists of the numbers of samples with up to `room` tokens in all.

    An exact run packs first and then deals whole micro-batches, as many together as there are replicas that share
    experts, so that they are the same at any replica count. With `in_lockstep`, all replicas get equally many.
    """
    samples = range(len(lengths))
    if exact:
        together = layout.expert
        packed = _packed(samples, lengths, room, 1)
        packed += [[]] * (-len(packed) % together)
        turns = [packed[start : start + together] for start in range(0, len(packed), together)]
        turn_costs = [sum(costs[sample] for batch in turn for sample in batch) for turn in turns]
        dealt = spread(range(len(turns)), turn_costs, layout.data // together)
        shares = [[turns[turn][member] for turn in numbers] for numbers in dealt for member in range(together)]
    else:
        shares = [_packed(share, lengths, room, layout.pipeline) for share in spread(samples, costs, layout.data)]
    count = max(map(len, shares)) if in_lockstep else 1
    return [share + [[]] * (count - len(share)) for share in shares]
