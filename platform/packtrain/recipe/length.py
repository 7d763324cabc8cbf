"""How many iterations a run has, when its length is given in tokens or epochs and its phases differ in both."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS, Train

EpochSamples = Callable[[Recipe], int]  # the samples in one pass over a phase's sources


def run_lengths(phases: Mapping[int, Recipe], epoch_samples: EpochSamples) -> dict[int, int]:
    """Return the length that each phase's schedule is stretched over, by the phase's first iteration.

    Only the phases that the run reaches are included.

    The last of them is the run's. A phase that begins just after the end is reached if it lengthens the run.
    """
    lengths: dict[int, int] = {}
    last = 0
    last_iteration = _BudgetEnds(phases, epoch_samples)
    for start, recipe in phases.items():
        if start > last + 1:
            break
        length = last_iteration(recipe.train)
        if start <= max(last, length):
            lengths[start] = last = max(length, start - 1)
    return lengths


class _BudgetEnds:
    """Finds the iteration at which the phases have used up a number of tokens or epochs."""

    def __init__(self, phases: Mapping[int, Recipe], epoch_samples: EpochSamples) -> None:
        self._starts = list(phases)
        self._recipes = list(phases.values())
        self._epoch_samples = epoch_samples
        # By whether it counts tokens, what is used before each phase, as far as any length has reached.
        self._used = {counts_tokens: [Fraction(0)] for counts_tokens in (False, True)}

    def __call__(self, train: Train) -> int:
        if not (train.tokens or train.epochs):
            return train.iterations or ENDLESS
        total = Fraction(train.tokens or train.epochs or 0)
        used = self._used[bool(train.tokens)]
        for number in itertools.count(max(bisect.bisect_left(used, total) - 2, 0)):
            start = self._starts[number]
            recipe = self._recipes[number]
            size = recipe.batch.global_size
            left = total - used[number]
            step = size * recipe.data.seq_len if train.tokens else Fraction(size, self._epoch_samples(recipe))
            last = start - 1 + max(1, math.ceil(left / step if train.tokens else round(left / step, 9)))
            if number + 1 == len(self._starts) or last < self._starts[number + 1]:
                break
            if number + 1 == len(used):
                used.append(used[number] + (self._starts[number + 1] - start) * step)
        return last
