"""Pure arithmetic that keeps a step's samples together where they share a prefix, as far as room and balance allow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from packtrain.layout.ranks import Layout
from packtrain.layout.replica_speeds import Speeds, predicted_time
from packtrain.layout.step_dealing import deal_step
from packtrain_models.forest import LEAST_SAVING, SortedSequences

# Where a group must be cut, a token of imbalance between its halves counts as this share of a token computed twice.
_IMBALANCE_WEIGHT = 0.25
# Ever smaller groups are tried, until none costs more than this share of what a replica gets. Each try takes this step.
_SMALL_ENOUGH = 1 / 4
_STEP = 0.9


class _Group(NamedTuple):
    samples: tuple[int, ...]
    tokens: int  # that are computed
    cost: int


class PrefixGroups:
    """Cuts a step's samples into groups that share prefixes.

    `tokens` and `costs` are each sample's by itself, and `cost_of_prefix` gives what sharing so many tokens saves.
    """

    def __init__(
        self,
        sequences: SortedSequences,
        tokens: Sequence[int],
        costs: Sequence[int],
        cost_of_prefix: Callable[[int], int],
    ) -> None:
        self._order = sequences.order
        own = np.array([tokens, costs], np.int64)[:, self._order]
        shared = np.array(sequences.shared) * (np.array(sequences.shared) >= LEAST_SAVING * own[0])
        self._saved = np.array([shared, [cost_of_prefix(count) if count else 0 for count in shared.tolist()]])
        self._running = np.pad((own - self._saved).cumsum(1), ((0, 0), (1, 0)))

    def _within(self, room: int, most_cost: float) -> list[_Group]:
        """Return groups of up to `room` tokens and `most_cost`. A single sample is a group whatever its size."""
        shared, running_tokens = self._saved[0], self._running[0]
        waiting = list(itertools.pairwise([*np.flatnonzero(shared == 0).tolist(), len(shared)]))
        groups = []
        while waiting:
            start, stop = waiting.pop()
            tokens, cost = (self._running[:, stop] - self._running[:, start] + self._saved[:, start]).tolist()
            if stop - start == 1 or (tokens <= room and cost <= most_cost):
                groups.append(_Group(tuple(sorted(self._order[start:stop])), tokens, cost))
                continue
            repeated = shared[start + 1 : stop]
            before = running_tokens[start + 1 : stop] - running_tokens[start] + shared[start]
            imbalance = abs(before - (tokens - before + repeated))
            cut = start + 1 + int((repeated + _IMBALANCE_WEIGHT * imbalance).argmin())
            waiting += [(start, cut), (cut, stop)]
        return sorted(groups)

    def deal(self, room: int, layout: Layout, exact: bool, in_lockstep: bool, speeds: Speeds) -> list[list[list[int]]]:
        """Deal as `deal_step` does, but whole groups. Smaller groups are taken where they make the step faster.

        An exact run's groups depend on `room` alone, since its micro-batches must be the same at any layout.
        """
        ways = [self._within(room, math.inf)]
        parts = layout.data * layout.pipeline
        small_enough = _SMALL_ENOUGH * sum(group.cost for group in ways[0]) / parts
        while not exact and parts > 1:
            largest = max((group.cost for group in ways[-1] if len(group.samples) > 1), default=0)
            if largest <= small_enough:
                break
            ways.append(self._within(room, _STEP * largest))
        deals = []
        for groups in ways:
            _, tokens, costs = zip(*groups, strict=True)
            shares = deal_step(tokens, costs, room, layout, exact, in_lockstep, speeds)
            by_batch = [[sum(costs[number] for number in batch) for batch in share] for share in shares]
            time = predicted_time(by_batch, speeds or (1.0,) * layout.data, layout.pipeline, in_lockstep)
            deals.append((time, groups, shares))
        _, groups, shares = min(deals, key=lambda deal: deal[0])
        return [[sorted(n for number in batch for n in groups[number].samples) for batch in share] for share in shares]
