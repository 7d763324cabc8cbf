"""How much device time a run has used, and how much of that it has lost to faults and resizes."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_HOUR = 3600


class DeviceTime:
    """Counts a run's device-hours, and carries on the count in the summary of the previous driver.

    A device is counted from the start of its rank until the run ends, changes its size or waits for nodes. Its time is
    lost if it went into an iteration that had to be repeated, or into the pause of a fault or a resize.
    """

    def __init__(self, previous: Mapping[str, Any] | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._previous = previous or {}
        self._clock = clock
        # These three are in device-seconds.
        self._used = self._previous.get("device_hours", 0.0) * _HOUR
        self._lost = self._previous.get("lost_device_hours", 0.0) * _HOUR
        self._used_before_the_pause = self._used
        self._devices = 0
        self._counted_until = clock()
        self._iterations: deque[tuple[int, float]] = deque()  # each one's number and device-seconds

    def inherit(self, records_from: Callable[[int], Iterable[Mapping[str, Any]]], checkpoint: int) -> None:
        """Take over the previous driver's last iterations, from the records that start at a given iteration.

        Those after the checkpoint may yet be repeated, and those after a killed driver's summary are not counted yet.
        """
        counted = self._previous.get("iteration", checkpoint) or 0
        for record in records_from(min(counted, checkpoint) + 1):
            self._iterations.append((record["iteration"], _device_seconds(record)))
            if record["iteration"] > counted:
                self._used += _device_seconds(record)
        self._used_before_the_pause = self._used

    def hold(self, devices: int) -> None:
        """Count this many devices from now on."""
        self._used = self._used_until_now()
        self._counted_until = self._clock()
        self._devices = devices

    def add(self, record: Mapping[str, Any]) -> None:
        self._iterations.append((record["iteration"], _device_seconds(record)))
        self.hold(record["world_size"])
        self.keep_time_so_far()

    def keep_time_so_far(self) -> None:
        """Keep the time up to now out of any later pause."""
        self._used_before_the_pause = self._used_until_now()

    def roll_back(self, restored: int) -> None:
        while self._iterations and self._iterations[-1][0] > restored:
            self._lost += self._iterations.pop()[1]

    def end_pause(self) -> None:
        """Count the time since the last iteration as lost."""
        used = self._used_until_now()
        self._lost += used - self._used_before_the_pause
        self._used_before_the_pause = used

    def summary(self, is_recovering: bool) -> dict[str, float]:
        """Return the two totals. While the run recovers from a fault, the pause so far counts as lost."""
        used = self._used_until_now()
        lost = self._lost + (used - self._used_before_the_pause if is_recovering else 0.0)
        return {"device_hours": round(used / _HOUR, 6), "lost_device_hours": round(min(lost, used) / _HOUR, 6)}

    def _used_until_now(self) -> float:
        return self._used + self._devices * (self._clock() - self._counted_until)


def _device_seconds(record: Mapping[str, Any]) -> float:
    return record["iteration_ms"] / 1000 * record["world_size"]


def describe_device_hours(summary: Mapping[str, Any]) -> str:
    """Return the figures of a run's summary as text, such as `1,204.5 device-hours (12.25 lost)`."""
    return f"{format_hours(summary['device_hours'])} device-hours ({format_hours(summary['lost_device_hours'])} lost)"


def format_hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 100 else f"{hours:.2f}" if hours >= 0.1 or not hours else f"{hours:.4f}"
