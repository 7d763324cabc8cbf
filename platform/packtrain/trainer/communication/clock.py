"""Dividing an iteration's time among the timers, without making the host wait for the device."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from packtrain.metrics.fields import TIMERS
from packtrain_models.layers.model import ModelShard

ALL_TO_ALL = "all-to-all"  # the part of the communication that is a wait for the experts' tokens


class Clock:
    """Measures a rank's timers from marks, each of which ends an interval and names the timer that it counts towards.

    On a GPU each mark is an event in the stream, which the device reaches some time after the host has set it.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type != "cpu"
        self._running = False
        self._current_timer = "compute"
        self._marks: list[tuple[str, Any]] = []
        self.is_waiting = False  # for other ranks
        self.idles_between_laps = False  # if so, each lap must wait for the device

    def start(self, model: ModelShard) -> None:
        """Start timing, and hook the layers whose forward passes show this rank's own speed."""
        self._running = True
        self._weight_sizes = model.timed_layers()
        for module in self._weight_sizes:  # the hooks go inside those that gather the weights
            module.register_forward_pre_hook(self._before_layer)
            module.register_forward_hook(self._after_layer, prepend=True)
        self.restart()

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _elapsed_ms(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) if self._on_gpu else (end - start) * 1000

    def _before_layer(self, *_: Any) -> None:
        self._entered = self._now() if len(self._layer_times) < len(self._weight_sizes) else None

    def _after_layer(self, module: nn.Module, _: Any, outputs: tuple[Tensor, ...]) -> None:
        if self._entered is not None:
            tokens = len(outputs[0])  # the layer has an output for each leaf, and its weight's size covers them all
            self._layer_times.append((self._entered, self._now(), 2 * tokens * self._weight_sizes[module]))

    def restart(self) -> None:
        """Drop the marks so far, and begin a new lap now."""
        self._begin([("", self._now())])

    def _begin(self, marks: list[tuple[str, Any]]) -> None:
        self._started = time.perf_counter()
        self._marks = marks
        self._reached = 1  # how many of the marks the device is known to have reached
        self._layer_times: list[tuple[Any, Any, int]] = []  # the start, end and FLOPs of each timed layer

    def mark(self, timer: str) -> None:
        """Count the time since the last mark towards this timer."""
        if self._running:
            self._marks.append((timer, self._now()))

    @contextlib.contextmanager
    def waiting(self, timer: str = "communication") -> Iterator[None]:
        """Count the time within the context as a wait for other ranks."""
        self.mark(self._current_timer)
        before = self.is_waiting
        self.is_waiting = True
        yield
        self.is_waiting = before
        self.mark(timer)

    @contextlib.contextmanager
    def during(self, timer: str) -> Iterator[None]:
        """Count the time within the context towards this timer, except the waits for other ranks."""
        self._current_timer = timer
        yield
        self._current_timer = "compute"
        self.mark(timer)

    def read(self, values: Tensor) -> list[float]:
        """Copy the values to the host. That waits for the device, which has then reached every mark."""
        self._reached = len(self._marks)
        return values.cpu().tolist()

    def device_timer(self) -> str | None:
        """Return the timer whose work a GPU is doing, or None if it has reached every mark. Any thread may ask."""
        marks = self._marks[:] if self._on_gpu else []
        pending = bisect.bisect(marks, False, key=lambda mark: not mark[1].query())
        timer = marks[pending][0] if pending < len(marks) else None
        return "communication" if timer == ALL_TO_ALL else timer

    def lap(self) -> dict[str, Any]:
        """End an iteration's timing, and return the timing fields of its `RankRecord`.

        Work that a GPU was given since the last `read` counts towards the next lap.
        """
        if self._on_gpu and self.idles_between_laps:
            self._marks[-1][1].synchronize()
            self._reached = len(self._marks)
        reached = self._reached if self._on_gpu else len(self._marks)
        timer_ms = dict.fromkeys((*TIMERS, ALL_TO_ALL), 0.0)
        for (_, start), (timer, end) in itertools.pairwise(self._marks[:reached]):
            timer_ms[timer] += self._elapsed_ms(start, end)
        all_to_all = timer_ms.pop(ALL_TO_ALL)
        timer_ms["communication"] += all_to_all
        layer_times = self._layer_times
        started = self._started
        self._begin(self._marks[reached - 1 :])
        return {
            "iteration_ms": (self._started - started) * 1000,
            "timer_ms": timer_ms,
            "all_to_all_ms": all_to_all,
            "matmul_ms": sum(self._elapsed_ms(start, end) for start, end, _ in layer_times),
            "matmul_flops": sum(flops for *_, flops in layer_times),
        }
