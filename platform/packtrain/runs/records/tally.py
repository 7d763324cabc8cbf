"""Where one driver's wall time went: goodput, stalls and repeated iterations."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from packtrain.metrics.records import Record
from packtrain.runs.records.device_time import DeviceTime


class Tally:
    def __init__(self, device_time: DeviceTime) -> None:
        self._device_time = device_time
        self._is_recovering = False
        self._started = self._last_iteration_at = time.time()
        self._kept: deque[tuple[int, float, int]] = deque()  # iteration, seconds, tokens
        self._faults = self._repeated = self._tokens = 0
        self._seconds = self._waited = 0.0
        self._pause: dict[str, Any] | None = None

    def add(self, record: Record) -> None:
        self._kept.append((record["iteration"], record["iteration_ms"] / 1000, record["tokens"]))
        self._seconds += record["iteration_ms"] / 1000
        self._tokens += record["tokens"]
        self._device_time.add(record)
        self._last_iteration_at = time.time()

    def waited(self, seconds: float) -> None:
        """Count time in which the ranks were ready and had no step to train. It is neither goodput nor a stall."""
        self._waited += seconds
        self._device_time.keep_time_so_far()
        self._last_iteration_at = time.time()

    def quiet_for(self) -> float:
        return time.time() - self._last_iteration_at

    def interrupt(self, cause: str, fault: bool = True, since: float | None = None) -> None:
        """Note that training pauses. Further faults before it resumes belong to the same pause."""
        self._faults += fault
        self._is_recovering |= fault
        self._last_iteration_at = since or self._last_iteration_at
        if self._pause is None:
            self._pause = {"cause": cause, "repeated_iterations": 0}
        else:
            self._pause["cause"] += f"; then {cause}"

    def roll_back(self, reached: int, restored: int) -> None:
        while self._kept and self._kept[-1][0] > restored:
            _, seconds, tokens = self._kept.pop()
            self._seconds -= seconds
            self._tokens -= tokens
        self._device_time.roll_back(restored)
        repeated = max(reached - restored, 0)
        self._repeated += repeated
        if self._pause:
            self._pause["repeated_iterations"] += repeated

    def resume(self) -> dict[str, Any] | None:
        """End any pause, and return its details.

        Its stall runs from the last finished iteration to the start of the next.
        """
        pause = self._pause
        self._pause = None
        self._is_recovering = False
        if pause:
            self._device_time.end_pause()
        else:  # the run's first start is no loss
            self._device_time.keep_time_so_far()
        return pause and pause | {"stall_s": round(self.quiet_for(), 3)}

    def summary(self) -> dict[str, Any]:
        wall = max(time.time() - self._started, 1e-9)
        return {
            "wall_s": round(wall, 3),
            "goodput": round(min(self._seconds / max(wall - self._waited, 1e-9), 1.0), 4),
            **({"loop_s": round(self._waited, 3)} if self._waited else {}),
            "tokens": self._tokens,
            "faults": self._faults,
            "repeated_iterations": self._repeated,
            **self._device_time.summary(self._is_recovering),
        }
