"""Telling a spike in the loss or the gradient norm from their usual noise. Pure arithmetic.

Both are compared as logarithms with their median over the recent iterations. Their noise is taken from the differences
between neighbours, so that the steep fall at the start of a run does not count as noise.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

Recent = tuple[tuple[float, float], ...]  # the loss and the gradient norm of each, oldest first

WINDOW = 32  # skipped spikes count too, so a lasting rise is usual after half of it and training goes on
_FEWEST = 8
_DEVIATIONS = 8
_LEAST_RATIOS = (1.1, 10.0)  # of the loss and the norm to their medians; healthy small batches show norms of 7 times
_MEDIAN_DIFFERENCE = 0.954  # between two draws of a standard normal distribution


def is_spike(recent: Recent, loss: float, grad_norm: float) -> bool:
    """Return whether the loss or the gradient norm stands far above its recent values."""
    if len(recent) < _FEWEST:
        return False
    return any(map(_stands_out, zip(*recent, strict=True), (loss, grad_norm), _LEAST_RATIOS))


def remember(recent: Recent, loss: float, grad_norm: float) -> Recent:
    """Return the window of recent values with this iteration's added, unless they are not finite."""
    return (*recent, (loss, grad_norm))[-WINDOW:] if math.isfinite(loss + grad_norm) else recent


def _stands_out(recent: Sequence[float], value: float, least_ratio: float) -> bool:
    if min(*recent, value) <= 0:
        return False
    logarithms = [math.log(earlier) for earlier in recent]
    noise = statistics.median(abs(b - a) for a, b in itertools.pairwise(logarithms)) / _MEDIAN_DIFFERENCE
    return math.log(value) - statistics.median(logarithms) > max(_DEVIATIONS * noise, math.log(least_ratio))
