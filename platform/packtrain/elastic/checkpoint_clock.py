"""When a checkpoint is due by the clock: `checkpoint.interval`."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace
from typing import Literal

SHORTEST_INTERVAL = 60.0  # seconds, for `auto`
LONGEST_INTERVAL = 1800.0
_ASSUMED_BYTES_PER_SECOND = 2e8  # that a node writes, until a checkpoint has been timed
# Before a run has a history, it counts as if it had gone back to a checkpoint once in this time.
_ASSUMED_SECONDS_BETWEEN_SETBACKS = 3 * 3600.0
# A lost node counts as this much of a setback, to the power of its partners. In a public trace of EC2 spot nodes, about
# this share of the losses take a node together with one partner.
_NEAR_MISS = 0.15
_STORAGE_SHARE = 0.01  # of a write's duration counts as a cost, since the storage is not free either
_SLACK_SECONDS = 1.0  # for the order to reach the ranks
_REMEMBERED_WRITES = 3
_REMEMBERED_ITERATIONS = 128


@dataclass(frozen=True)
class CheckpointClock:
    """Knows how old the newest checkpoint is, what the last ones cost, and how often the run has needed one."""

    started_at: float = 0.0
    saved: int = 0  # the newest checkpoint's iteration
    saved_at: float = 0.0  # no later than when that was the ranks' state
    reached: tuple[tuple[int, float], ...] = ()  # later iterations and when they ended; older ones are thinned out
    writes: tuple[float, ...] = ()  # for the last few, the seconds from the end of the iteration to the manifest
    assumed_write: float = 0.0
    writes_in_the_background: bool = True
    delay_seconds: float = 0.0  # that the last one added to the iterations meanwhile
    faults: int = 0
    setbacks: float = 0.0  # the faults that went back to a checkpoint, and a share of those that nearly did
    asked_after: int = 0  # the iteration after which a checkpoint has been asked for, or 0
    delay_so_far: float = 0.0  # of that one

    @property
    def write_seconds(self) -> float:
        """The usual time of a write. One outage of the storage does not change it."""
        return statistics.median_low(self.writes) if self.writes else self.assumed_write

    def after_fault(self, lost_a_node: bool, partners: int) -> CheckpointClock:
        """Note a fault. `partners` is the fewest that any node had."""
        near_miss = _NEAR_MISS**partners if lost_a_node and partners else 0.0
        return replace(self, faults=self.faults + 1, setbacks=self.setbacks + near_miss)

    def after_start(
        self, now: float, restored: int, is_a_setback: bool, bytes_per_node: float, writes_in_the_background: bool
    ) -> CheckpointClock:
        """Note that new ranks begin after iteration `restored`. An order for a checkpoint ends with the old ranks."""
        return replace(
            self,
            saved_at=now if restored == self.saved else self.saved_at,
            reached=(*(each for each in self.reached if each[0] < restored), (restored, now)),
            assumed_write=bytes_per_node / _ASSUMED_BYTES_PER_SECOND,
            writes_in_the_background=writes_in_the_background,
            setbacks=self.setbacks + is_a_setback,
            asked_after=0,
        )

    def after_iteration(self, seconds: float, usual_seconds: float) -> CheckpointClock:
        """Note an iteration between the order for a checkpoint and its manifest."""
        return replace(self, delay_so_far=self.delay_so_far + seconds - usual_seconds)

    def after_seeing(self, iteration: int, checkpoint: int, now: float) -> CheckpointClock:
        """Note the last iteration in the records, and the newest checkpoint."""
        clock = self
        if not self.reached or iteration > self.reached[-1][0]:
            half = _REMEMBERED_ITERATIONS // 2
            reached = self.reached[:half:2] + self.reached[half:] if len(self.reached) >= 2 * half else self.reached
            clock = replace(self, reached=(*reached, (iteration, now)))
        if checkpoint == clock.saved:
            return clock
        ended_at = max((at for each, at in clock.reached if each <= checkpoint), default=clock.saved_at)
        clock = replace(clock, saved=checkpoint, saved_at=ended_at)
        if not 0 < clock.asked_after < checkpoint:
            return clock
        writes = (*clock.writes, now - ended_at)[-_REMEMBERED_WRITES:]
        return replace(clock, writes=writes, delay_seconds=max(clock.delay_so_far, 0), asked_after=0)

    def asking(self, iteration: int) -> CheckpointClock:
        return replace(self, asked_after=iteration, delay_so_far=0.0)

    def is_writing(self, now: float) -> bool:
        """Return whether the ranks are writing the checkpoint that was asked for, and should be done soon."""
        began_at = self.asked_after and next((at for each, at in self.reached if each > self.asked_after), None)
        return bool(began_at and now - began_at < 2 * self.write_seconds)

    def best_interval(self, now: float) -> float:
        """Return the interval that wastes the least time, by Young's formula: the root of 2 x cost / rate of setbacks.

        No new snapshot can replace the one that is being written, so a fault in that time repeats half of it on
        average. That is a part of the cost too.
        """
        writing = self.write_seconds
        observed = now - self.started_at + _ASSUMED_SECONDS_BETWEEN_SETBACKS
        in_the_background = self.delay_seconds + self.faults / observed * writing**2 / 2
        cost = _STORAGE_SHARE * writing + (in_the_background if self.writes_in_the_background else writing)
        best = math.sqrt(2 * cost * observed / (1 + self.setbacks))
        return max(min(best, LONGEST_INTERVAL), SHORTEST_INTERVAL, 3 * writing)

    def is_due(self, interval: float | Literal["auto"], now: float, iteration_seconds: float) -> bool:
        """Return whether to ask now, so that the checkpoint is committed before the newest is `interval` old."""
        if not interval or self.asked_after:
            return False
        age = now - self.saved_at
        if interval == "auto":
            return age >= SHORTEST_INTERVAL and age >= self.best_interval(now)
        # Until a write has been timed, it gets at least half of the interval.
        writing = 1.5 * max(self.writes) if self.writes else max(1.5 * self.assumed_write, interval / 2)
        return age >= interval - (writing + iteration_seconds + _SLACK_SECONDS)
