"""When a checkpoint is due by the clock: `checkpoint.interval`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

SHORTEST_INTERVAL = 60.0  # seconds, for `auto`
LONGEST_INTERVAL = 1800.0
_ASSUMED_BYTES_PER_SECOND = 2e8  # that a node writes, until a checkpoint has been timed
# Before a run has a history, it counts as if it had gone back to a checkpoint once in this time.
_ASSUMED_SECONDS_BETWEEN_SETBACKS = 3 * 3600.0
_NEAR_MISS = 0.1  # how much of a setback a lost node counts for, if its snapshots' other copies saved the run
_STORAGE_SHARE = 0.01  # of a write's duration counts as a cost, since the storage is not free either
_SLACK_SECONDS = 1.0  # for the order to reach the ranks


@dataclass(frozen=True)
class CheckpointClock:
    """Knows how old the newest checkpoint is, what the last one cost, and how often the run has needed one."""

    started_at: float = 0.0
    saved: int = 0  # the newest checkpoint's iteration
    saved_at: float = 0.0  # no later than when that was the ranks' state
    write_seconds: float | None = None  # from the end of its iteration to its manifest
    delay_seconds: float = 0.0  # that it added to the iterations meanwhile
    faults: int = 0
    setbacks: float = 0.0  # the faults that went back to a checkpoint, and a share of those that nearly did
    # The checkpoint that has been asked for.
    asked_after: int = 0  # 0 if there is none
    asked_at: float = 0.0
    began_at: float | None = None
    delay_so_far: float = 0.0

    def with_a_first_guess(self, bytes_per_node: float) -> CheckpointClock:
        guess = bytes_per_node / _ASSUMED_BYTES_PER_SECOND
        return self if self.write_seconds is not None else replace(self, write_seconds=guess)

    def after_fault(self, lost_a_node: bool) -> CheckpointClock:
        return replace(self, faults=self.faults + 1, setbacks=self.setbacks + _NEAR_MISS * lost_a_node)

    def after_start(self, now: float, from_a_snapshot: bool, lost_iterations: int) -> CheckpointClock:
        """Note that new ranks begin. The order for a checkpoint ends with the ranks that had it."""
        if from_a_snapshot:
            return replace(self, asked_after=0)
        return replace(self, asked_after=0, saved_at=now, setbacks=self.setbacks + (lost_iterations > 0))

    def after_iteration(self, seconds: float, usual_seconds: float) -> CheckpointClock:
        if self.began_at is None or not self.asked_after:
            return self
        return replace(self, delay_so_far=self.delay_so_far + seconds - usual_seconds)

    def after_seeing(self, iteration: int, checkpoint: int, now: float) -> CheckpointClock:
        """Note the last iteration in the records, and the newest checkpoint."""
        clock = self
        if clock.asked_after and clock.began_at is None and iteration > clock.asked_after:
            clock = replace(clock, began_at=now)
        if clock.asked_after and checkpoint > clock.asked_after:
            took = now - (now if clock.began_at is None else clock.began_at)
            clock = replace(clock, write_seconds=took, delay_seconds=max(clock.delay_so_far, 0))
            return replace(clock, saved=checkpoint, saved_at=clock.asked_at, asked_after=0)
        if checkpoint != clock.saved:
            return replace(clock, saved=checkpoint, saved_at=now - (clock.write_seconds or 0))
        return clock

    def asking(self, iteration: int, now: float) -> CheckpointClock:
        return replace(self, asked_after=iteration, asked_at=now, began_at=None, delay_so_far=0.0)

    def best_interval(self, now: float) -> float:
        """Return the interval that wastes the least time, by Young's formula: the root of 2 x cost / rate of setbacks.

        No new snapshot can replace the one that is being written, so a fault in that time repeats half of it on
        average. That is a part of the cost too.
        """
        writing = self.write_seconds or 0.0
        observed = now - self.started_at + _ASSUMED_SECONDS_BETWEEN_SETBACKS
        cost = self.delay_seconds + _STORAGE_SHARE * writing + self.faults / observed * writing**2 / 2
        best = math.sqrt(2 * cost * observed / (1 + self.setbacks))
        return max(min(best, LONGEST_INTERVAL), SHORTEST_INTERVAL, 3 * writing)

    def is_due(self, interval: float | Literal["auto"], now: float, iteration_seconds: float) -> bool:
        """Return whether to ask now, so that the checkpoint is committed before the newest is `interval` old."""
        if not interval or self.asked_after:
            return False
        lead = 1.5 * (self.write_seconds or 0) + iteration_seconds + _SLACK_SECONDS
        if interval == "auto":
            return now - self.saved_at >= self.best_interval(now)
        return now - self.saved_at >= interval - lead
