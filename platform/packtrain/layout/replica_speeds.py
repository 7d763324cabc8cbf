"""Estimating the replicas' relative speeds, and predicting how long a step takes when its rows are dealt by them.

All of it is pure arithmetic on numbers that every rank has, so all ranks arrive at the same deal.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# Each replica's speed as a share of the fastest one's. The empty tuple says that all are equally fast.
Speeds = tuple[float, ...]

# The speeds change only after a window of measurements, nearly all of which must speak for the change.
_WINDOW_ITERATIONS = 4
_WINDOW_SECONDS = 2.0
_SHORTEST_SECONDS = 0.025  # the time of a shorter iteration says more about the scheduler than about the device
_DISSENTING_SHARE = 0.1
# These are ratios between two replicas' speeds.
_TO_LEAVE_EQUAL = 1.15
_TO_RETURN_TO_EQUAL = 1.1
_TO_CORRECT = 1.05
_LEAST_SPEED = 0.01

_LEAST_GAIN = 1.03  # over an even deal
_COLLECTIVES_SHARE = 0.2  # in lockstep, what the collectives of one more micro-batch are assumed to add to its time


class SpeedEstimate:
    """Follows the replicas' speeds. They stay equal unless one replica is clearly slower for several iterations."""

    def __init__(self) -> None:
        self.speeds: Speeds = ()
        self._window: list[np.ndarray] = []
        self._durations: list[Sequence[float]] = []
        self._seconds = 0.0

    def add(self, paces: Sequence[float], durations: Sequence[float], seconds: float) -> None:
        """Take in an iteration in which the ranks computed for `seconds` on average.

        `paces` has each replica's time for one unit of work, and `durations` has its time for all of the work that was
        measured. Both are 0 for a replica that had no work.
        """
        pace = np.array(paces, np.float64)
        has_worked = pace > 0
        if seconds < _SHORTEST_SECONDS or has_worked.sum() < 2:
            return
        assumed = np.array(self.speeds or [1.0] * len(pace))
        errors = np.zeros(len(pace))  # the logarithm of each measured speed over the assumed one
        errors[has_worked] = -np.log(pace[has_worked] * assumed[has_worked])
        errors[has_worked] -= np.median(errors[has_worked])
        self._window.append(errors)
        self._durations.append(durations)
        self._seconds += seconds
        if len(self._window) >= _WINDOW_ITERATIONS and self._seconds >= _WINDOW_SECONDS:
            self._decide(assumed)
            self._window = []
            self._durations = []
            self._seconds = 0.0

    def _decide(self, assumed: np.ndarray) -> None:
        at_least, usual, at_most = np.quantile(self._window, [_DISSENTING_SHARE, 0.5, 1 - _DISSENTING_SHARE], axis=0)
        if np.exp(at_least.max() - at_most.min()) > (_TO_CORRECT if self.speeds else _TO_LEAVE_EQUAL):
            measured = assumed * np.exp(usual)
            # Fewer rows run at a worse pace on any device, because part of a pass's time is fixed. So a replica's speed
            # falls by no more than the factor by which it takes longer than the fastest one.
            durations = np.median(self._durations, axis=0).clip(min=np.finfo(float).eps)
            longer = np.maximum(durations / durations[measured.argmax()], 1)
            relative = np.maximum(measured / measured.max(), assumed / longer).clip(min=_LEAST_SPEED).round(2)
            self.speeds = tuple(relative.tolist()) if relative.min() * _TO_RETURN_TO_EQUAL < 1 else ()


def is_faster(
    uneven: Sequence[Sequence[float]], even: Sequence[Sequence[float]], speeds: Speeds, stages: int, in_lockstep: bool
) -> bool:
    """Return whether a deal by speed beats the even one. A deal is the cost of each replica's micro-batches."""
    times = (predicted_time(costs, speeds, stages, in_lockstep) for costs in (even, uneven))
    return next(times) > _LEAST_GAIN * next(times)


def predicted_time(costs: Sequence[Sequence[float]], speeds: Speeds, stages: int, in_lockstep: bool) -> float:
    """Return how long a step takes, in the unit of `costs`, which has the cost of each replica's micro-batches.

    A pipeline needs a micro-batch's time for each further stage to fill and drain. In lockstep, every micro-batch takes
    as long as it does on the replica that needs longest for it.
    """
    times = [[cost / speed for cost in replica] for replica, speed in zip(costs, speeds, strict=True)]
    if in_lockstep:
        collectives = _COLLECTIVES_SHARE * max(max(replica, default=0) for replica in costs)
        times = [[max(turn) + collectives for turn in zip(*times, strict=True)]]
    return max(sum(replica) + (stages - 1) * max(replica, default=0) for replica in times)
