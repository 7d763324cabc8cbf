"""Timing an iteration's phases without making the host wait for the device."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from packtrain.metrics.records import PHASES
from packtrain_models.layers import ColumnLinear, sharding_of


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._cuda, self._running = device.type == "cuda", False

    def start(self, model: nn.Module) -> None:
        self._running = True
        # These layers' forward passes wait for no other rank, so they show this rank's own speed. The hooks
        # go inside ZeRO-3's, which gather the weights.
        for module in model.modules():
            if isinstance(module, ColumnLinear):
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave, prepend=True)
        self._layers = sum(isinstance(module, ColumnLinear) for module in model.modules())
        self.restart()

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) if self._cuda else (end - start) * 1000

    def _enter(self, *_: Any) -> None:
        self._entered = self._now() if len(self._own) < self._layers else None

    def _leave(self, module: Any, _: Any, out: torch.Tensor) -> None:
        if self._entered is not None:
            self._own.append((self._entered, self._now(), 2 * len(out) * sharding_of(module.weight).size))

    def restart(self) -> None:
        self._started = time.perf_counter()
        self._marks: list[tuple[str, Any]] = [("", self._now())]
        self._own: list[tuple[Any, Any, int]] = []

    def mark(self, phase: str) -> None:
        """The time since the last mark belongs to this phase."""
        if self._running:
            self._marks.append((phase, self._now()))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a collective within the forward and backward passes."""
        self.mark("compute")
        yield
        self.mark("communication")

    def lap(self) -> dict[str, Any]:
        """The timing fields of a RankRecord, since the last lap or restart."""
        if self._cuda:
            self._marks[-1][1].synchronize()
        phases = dict.fromkeys(PHASES, 0.0)
        for (_, start), (phase, end) in zip(self._marks, self._marks[1:], strict=False):
            phases[phase] += self._between(start, end)
        fields = {
            "iteration_ms": (time.perf_counter() - self._started) * 1000,
            "phase_ms": phases,
            "own_ms": sum(self._between(start, end) for start, end, _ in self._own),
            "own_flops": sum(flops for *_, flops in self._own),
        }
        self.restart()
        return fields
