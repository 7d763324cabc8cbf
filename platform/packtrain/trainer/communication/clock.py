"""Timing an iteration's phases without making the host wait for the device."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from packtrain.metrics.fields import PHASES
from packtrain_models.layers.model import ModelShard

ALL_TO_ALL = "all-to-all"  # the part of the communication that is a wait for the experts' tokens


class Clock:
    """On a GPU each mark is an event in the stream, which the device reaches some time after the host has set it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type != "cpu"
        self._running = False
        self._between_waits = "compute"
        self._marks: list[tuple[str, Any]] = []
        self.is_waiting = False  # for other ranks
        self.laps_are_apart = False  # whether the host idles between them, so that each must wait for the device

    def start(self, model: ModelShard) -> None:
        self._running = True
        self._weight_sizes = model.timed_layers()
        for module in self._weight_sizes:  # the hooks go inside those that gather the weights
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, prepend=True)
        self.restart()

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) if self._on_gpu else (end - start) * 1000

    def _enter(self, *_: Any) -> None:
        self._entered = self._now() if len(self._own) < len(self._weight_sizes) else None

    def _leave(self, module: nn.Module, _: Any, out: Tensor) -> None:
        if self._entered is not None:
            self._own.append((self._entered, self._now(), 2 * len(out) * self._weight_sizes[module]))

    def restart(self) -> None:
        self._begin([("", self._now())])

    def _begin(self, marks: list[tuple[str, Any]]) -> None:
        self._started = time.perf_counter()
        self._marks = marks
        self._reached = 1
        self._own: list[tuple[Any, Any, int]] = []

    def mark(self, phase: str) -> None:
        """The time since the last mark belongs to this phase."""
        if self._running:
            self._marks.append((phase, self._now()))

    @contextlib.contextmanager
    def waiting(self, phase: str = "communication") -> Iterator[None]:
        """Counts the time within it as a wait for other ranks."""
        self.mark(self._between_waits)
        before = self.is_waiting
        self.is_waiting = True
        yield
        self.is_waiting = before
        self.mark(phase)

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Counts the time within it towards this phase, except the waits for other ranks."""
        self._between_waits = phase
        yield
        self._between_waits = "compute"
        self.mark(phase)

    def read(self, values: Tensor) -> list[float]:
        """Wait for the device, which has then reached every mark."""
        self._reached = len(self._marks)
        return values.cpu().tolist()

    def device_phase(self) -> str | None:
        """The phase that a GPU is in, or None if it has reached every mark. Any thread may ask."""
        marks = self._marks[:] if self._on_gpu else []
        pending = bisect.bisect(marks, False, key=lambda mark: not mark[1].query())
        phase = marks[pending][0] if pending < len(marks) else None
        return "communication" if phase == ALL_TO_ALL else phase

    def lap(self) -> dict[str, Any]:
        """The timing fields of a RankRecord. What a GPU was given since the last `read` counts towards the next lap."""
        if self._on_gpu and self.laps_are_apart:
            self._marks[-1][1].synchronize()
            self._reached = len(self._marks)
        reached = self._reached if self._on_gpu else len(self._marks)
        phases = dict.fromkeys((*PHASES, ALL_TO_ALL), 0.0)
        for (_, start), (phase, end) in itertools.pairwise(self._marks[:reached]):
            phases[phase] += self._between(start, end)
        all_to_all = phases.pop(ALL_TO_ALL)
        phases["communication"] += all_to_all
        own = self._own
        started = self._started
        self._begin(self._marks[reached - 1 :])
        return {
            "iteration_ms": (self._started - started) * 1000,
            "phase_ms": phases,
            "all_to_all_ms": all_to_all,
            "own_ms": sum(self._between(start, end) for start, end, _ in own),
            "own_flops": sum(flops for *_, flops in own),
        }
