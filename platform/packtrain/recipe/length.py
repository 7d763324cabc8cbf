"""How many iterations a run has, when its length is given in tokens or epochs and its phases differ in both."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Train

EpochSamples = Callable[[Recipe], int]  # the samples in one pass over a phase's sources


def run_lengths(phases: Mapping[int, Recipe], epoch_samples: EpochSamples) -> dict[int, int]:
    """By the first iteration of each phase that the run reaches, the length that its schedule is stretched over.

    The last of them is the run's. A phase that begins just after the end is reached if it lengthens the run.
    """
    lengths: dict[int, int] = {}
    last = 0
    for start, recipe in phases.items():
        if start > last + 1:
            break
        length = _last_iteration(recipe.train, phases, epoch_samples)
        if start <= max(last, length):
            lengths[start] = last = max(length, start - 1)
    return lengths


def _last_iteration(train: Train, phases: Mapping[int, Recipe], epoch_samples: EpochSamples) -> int:
    if train.iterations:
        return train.iterations
    left, last = Fraction(train.tokens or train.epochs or 0), 0
    for (start, recipe), following in zip(phases.items(), [*list(phases)[1:], None], strict=True):
        size = recipe.batch.global_size
        step = size * recipe.data.seq_len if train.tokens else Fraction(size, epoch_samples(recipe))
        last = start - 1 + max(1, math.ceil(left / step if train.tokens else round(left / step, 9)))
        if following is None or last < following:
            break
        left -= (following - start) * step
    return last
