"""What a run has learned about its hardware: how long iterations took, and which settings ran out of memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from packtrain.layout.choice import BatchShape, Candidate, LayoutChoice, TimeParts
from packtrain.layout.devices import Devices
from packtrain.layout.ranks import Layout

FORMAT_VERSION = 1
_MOST_TIMINGS = 24
_NOISE = 0.03  # the share by which two measurements of one layout may differ without meaning anything
# How far the speed model is expected to be off, as standard deviations of the logarithm: in all parts alike, and in
# each of `TimeParts` by itself. Links and networks vary much more than GPUs of one kind, so they get most of the
# blame for a slow iteration. CPU ranks often share their cores, which slows all parts alike.
_COMMON_SPREAD = {"cuda": 0.15, "cpu": 2.0}
_SPREAD_BY_PART = {"cuda": (0.1, 1.2, 1.2), "cpu": (0.15, 0.5, 0.7)}
_MORE_MEMORY = 1.25  # devices with this many times the memory are no longer like those that ran out of it


class Timing(NamedTuple):
    """One layout's measured seconds for an iteration, beside the uncorrected prediction."""

    kind: str  # of the devices
    label: str  # names the layout, its settings, the batch and the nodes
    predicted: TimeParts
    seconds: float


class Shortage(NamedTuple):
    """Settings that ran out of memory. Their bytes are estimated when needed, so a better estimate still applies."""

    candidate: Candidate
    shape: BatchShape
    deferred: int
    memory: int  # of one device
    devices: int  # how many the run could choose from, or 0 if that was in an earlier start

    def scale_for(self, devices: Devices) -> float:
        """Return how many times as much these devices can hold. Free memory varies, so a little more counts as 1."""
        ratio = devices.memory / max(self.memory, 1)
        return ratio if ratio > _MORE_MEMORY else 1.0

    def happened_on(self, devices: Devices) -> bool:
        return self.devices == devices.count and self.scale_for(devices) == 1


@dataclass(frozen=True)
class Lessons:
    """Holds a run's measured times and memory shortages, from which later choices are corrected."""

    timings: tuple[Timing, ...] = ()
    shortages: tuple[Shortage, ...] = ()

    def after_timing(self, choice: LayoutChoice, devices: Devices, seconds: float) -> Lessons:
        """Return the lessons with a typical iteration time of this choice, such as the median of the last ten.

        A time that only repeats what is known returns `self`, so that nothing needs to be stored or chosen again.
        """
        nodes = len(devices.filled(choice.layout.tensor, choice.layout.world_size))
        label = f"{choice.candidate}, {choice.shape.samples} x {choice.shape.seq_len} tokens, nodes: {nodes}"
        timing = Timing(devices.kind, label, choice.parts, seconds)
        known = next((each for each in self.timings if each[:2] == timing[:2]), None)
        if not 0 < seconds < np.inf or (known and abs(seconds / known.seconds - 1) < _NOISE):
            return self
        others = [each for each in self.timings if each is not known]
        return replace(self, timings=(*others, timing)[-_MOST_TIMINGS:])

    def after_running_out(self, choice: LayoutChoice, devices: Devices) -> Lessons:
        """Return the lessons with which every later choice on such devices is leaner than this one."""
        shortage = Shortage(choice.candidate, choice.shape, choice.deferred, devices.memory, devices.count)
        return replace(self, shortages=tuple(dict.fromkeys((*self.shortages, shortage))))

    def for_a_new_start(self) -> Lessons:
        """Return lessons that let the leanest settings be tried once more, since the cause may have gone."""
        return replace(self, shortages=tuple(dict.fromkeys(each._replace(devices=0) for each in self.shortages)))

    def corrections(self, devices: Devices) -> TimeParts:
        """Return the factor by which each predicted part is multiplied on these devices."""
        return _fitted(tuple(each for each in self.timings if each.kind == devices.kind), devices.device)

    def to_json(self) -> dict[str, Any]:
        timings = [each._asdict() | {"predicted": each.predicted._asdict()} for each in self.timings]
        shortages = [
            each._asdict()
            | {"candidate": each.candidate._asdict() | {"layout": dict(each.candidate.layout)}}
            | {"shape": each.shape._asdict()}
            for each in self.shortages
        ]
        return {"version": FORMAT_VERSION, "timings": timings, "shortages": shortages}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Lessons:
        timings = (Timing(**each | {"predicted": TimeParts(**each["predicted"])}) for each in stored["timings"])
        shortages = []
        for each in stored["shortages"]:
            candidate = Candidate(**each["candidate"] | {"layout": Layout(**each["candidate"]["layout"])})
            shortages.append(Shortage(**each | {"candidate": candidate, "shape": BatchShape(**each["shape"])}))
        return cls(tuple(timings), tuple(shortages))


@functools.lru_cache(maxsize=64)
def _fitted(timings: tuple[Timing, ...], device: str) -> TimeParts:
    """Return the likeliest factors, by Gauss-Newton steps on their logarithms.

    One timing cannot tell the parts apart, so their expected spreads do. Each further layout separates them more.
    """
    logs = np.zeros(len(TimeParts._fields))
    if timings:
        predicted = np.array([each.predicted for each in timings])
        measured = np.log([each.seconds for each in timings])
        prior = np.linalg.inv(_COMMON_SPREAD[device] ** 2 + np.diag(np.square(_SPREAD_BY_PART[device])))
        for _ in range(40):
            parts = predicted * np.exp(logs)
            totals = parts.sum(1)
            shares = parts / totals[:, None]
            slope = shares.T @ (measured - np.log(totals)) / _NOISE**2 - prior @ logs
            logs += np.clip(np.linalg.solve(shares.T @ shares / _NOISE**2 + prior, slope), -1, 1) / 2
    return TimeParts(*np.exp(logs).tolist())
