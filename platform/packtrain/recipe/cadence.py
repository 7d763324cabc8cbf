"""When validations and checkpoints are due: every so many iterations, each epoch, or each share of the run."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from packtrain.recipe.length import EpochSamples
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS


class _EpochsOfAPhase(NamedTuple):
    start: int  # the phase's first iteration
    before: Fraction  # the epochs that earlier phases have trained
    each_iteration: Fraction


@dataclass(frozen=True)
class Cadence:
    """Applies a value of `train.validate_every` or `checkpoint.every` to a run of `length` iterations."""

    length: int = ENDLESS
    epochs: tuple[_EpochsOfAPhase, ...] = ()

    @classmethod
    def of(cls, phases: Mapping[int, Recipe], length: int, epoch_samples: EpochSamples) -> Cadence:
        """Work out where the run's epochs end, if the recipe counts by them."""
        if "epoch" not in (phases[1].train.validate_every, phases[1].checkpoint.every):
            return cls(length)
        epochs = []
        done = Fraction(0)
        for start, stop in itertools.pairwise([*(start for start in phases if start <= length), length + 1]):
            step = Fraction(phases[start].batch.global_size, epoch_samples(phases[start]))
            epochs.append(_EpochsOfAPhase(start, done, step))
            done += (stop - start) * step
        return cls(length, tuple(epochs))

    def is_passed(self, every: float | str, after: int, until: int) -> bool:
        """Return whether one is due at any iteration that is later than `after` and no later than `until`."""
        return bool(every) and self._count(every, until) > self._count(every, after)

    def _count(self, every: float | str, iteration: int) -> int:
        """Return how many have been due up to this iteration. A share is rounded up, as in Transformers."""
        if not isinstance(every, str):
            return iteration // (math.ceil(round(every * self.length, 9)) if every < 1 else int(every))
        if not (begun := bisect.bisect(self.epochs, iteration, key=lambda phase: phase.start)):
            return 0
        start, before, each_iteration = self.epochs[begun - 1]
        return math.floor(before + (iteration + 1 - start) * each_iteration)
