"""Finds the fastest candidate that fits, for a recipe with `parallel.devices`.

A memory estimate costs far more than a time, and a time far more than a bound on it. So candidates wait in a heap under
a lower bound on their time, and only those that reach its top are looked at more closely.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from packtrain.layout.assessing import Assessor, memory_of_a_rank
from packtrain.layout.candidates import SearchSpace
from packtrain.layout.choice import Candidate, TimeParts
from packtrain.layout.devices import Devices
from packtrain.layout.memory import needed_memory, surely_needed
from packtrain.layout.ranks import Layout

NEARLY_EQUAL = 0.02  # predictions this close count as a tie, which the simpler candidate wins


class Timed(NamedTuple):
    """A candidate that fits, with its corrected prediction."""

    seconds: float
    candidate: Candidate
    deferred: int


class Search:
    """Searches on one set of devices.

    `phases` begins with the present phase, whose speed counts. The candidate must also fit in all the others.
    `ceiling` is the most bytes of tensors that the run's memory shortages still allow.
    """

    def __init__(
        self, space: SearchSpace, phases: Sequence[Assessor], devices: Devices, factors: TimeParts, ceiling: float
    ) -> None:
        self._space = space
        self._phases = phases
        self._now = phases[0]
        self._devices = devices
        self._factors = factors
        self._ceiling = ceiling
        self._may_defer = self._now.phase.parallel.schedule == "auto"
        self._can_fit: dict[Layout, bool] = {}

    def seconds(self, candidate: Candidate, deferred: int) -> float:
        return sum(map(math.prod, zip(self.parts(candidate, deferred), self._factors, strict=True)))

    def parts(self, candidate: Candidate, deferred: int) -> TimeParts:
        layout = candidate.layout
        return self._now.parts(candidate, self._now.hardware(self._devices, layout.tensor, layout.world_size), deferred)

    def timed(self, candidate: Candidate) -> Timed:
        deferred = self._now.deferred(candidate, self._devices)
        return Timed(self.seconds(candidate, deferred), candidate, deferred)

    def fits_in(self, phase: Assessor, candidate: Candidate) -> bool:
        """Return whether the candidate fits this phase, even if the estimate is too low by its whole margin."""
        memory = memory_of_a_rank(candidate.layout, self._devices)

        def is_room_for(tensor_bytes: float, beside: int = 0) -> bool:
            is_allowed = tensor_bytes <= min(self._ceiling, memory)
            return is_allowed and surely_needed(int(tensor_bytes), self._devices.device) + beside <= memory

        if not is_room_for(phase.least_bytes(candidate)):
            return False
        teacher = phase.teacher_bytes(candidate)
        return is_room_for(phase.most_bytes(candidate), teacher) or is_room_for(phase.tensor_bytes(candidate), teacher)

    def _fits_the_hosts(self, phase: Assessor, candidate: Candidate) -> bool:
        return phase.host_bytes(candidate, self._devices) <= (self._devices.host_memory or math.inf)

    def _in_every_phase(self, candidate: Candidate) -> Iterator[tuple[Assessor, Candidate]]:
        """Yield each phase with the candidate, which the later ones may run at their smallest micro-batch size."""
        yield self._now, candidate
        for phase in self._phases[1:]:
            yield phase, candidate._replace(micro_size=phase.micro_sizes(candidate.layout)[0])

    def fits(self, candidate: Candidate) -> bool:
        return all(self._fits_the_hosts(*each) and self.fits_in(*each) for each in self._in_every_phase(candidate))

    def micro_size_in(self, phase: Assessor, candidate: Candidate) -> int:
        """Return the fastest micro-batch size that fits a later phase, or else the smallest."""
        layout = candidate.layout
        on = phase.hardware(self._devices, layout.tensor, layout.world_size)
        sized = [candidate._replace(micro_size=size) for size in phase.micro_sizes(layout)]
        by_speed = sorted(sized, key=lambda each: sum(phase.parts(each, on, 0)))
        fitting = (each for each in by_speed if self._fits_the_hosts(phase, each) and self.fits_in(phase, each))
        return next(fitting, sized[0]).micro_size

    def _leanest_of(self, layout: Layout) -> Iterator[Candidate]:
        return (each._replace(micro_size=self._now.micro_sizes(layout)[0]) for each in self._space.leanest(layout))

    def can_fit_somehow(self, layout: Layout) -> bool:
        if layout not in self._can_fit:
            self._can_fit[layout] = any(
                all(self.fits_in(*each) for each in self._in_every_phase(lean)) for lean in self._leanest_of(layout)
            )
        return self._can_fit[layout]

    def fastest(self, layouts: Sequence[Layout]) -> Timed | None:
        """Return the fastest candidate of these layouts that fits. Of nearly equal ones, it returns the simplest."""
        if not layouts:
            return None
        rate = self._now.hardware(self._devices, 1, 1).matmul / self._factors.computing
        order = itertools.count()
        heap: list[tuple[float, int, Layout | Candidate]] = [
            (self._now.least_computing(layout, rate), next(order), layout) for layout in layouts
        ]
        heapq.heapify(heap)
        seen: set[Candidate] = set()
        found: list[Timed] = []
        limit = math.inf
        while heap and heap[0][0] <= limit:
            following: Iterator[Candidate]
            if isinstance(top := heapq.heappop(heap)[2], Layout):
                following = self._fastest_settings(top)
            elif self._can_fit.get(top.layout) is False:
                continue
            elif self.fits(top):
                found.append(self.timed(top))
                limit = min(limit, found[-1].seconds * (1 + NEARLY_EQUAL))
                if found[-1].seconds <= self._least_seconds(top):
                    continue
                following = self._space.one_step_leaner(top)  # it may leave room to defer more of the pipeline's work
            elif self.can_fit_somehow(top.layout):
                following = self._space.one_step_leaner(top)
            else:
                continue
            for candidate in following:
                if candidate not in seen:
                    seen.add(candidate)
                    heapq.heappush(heap, (self._least_seconds(candidate), next(order), candidate))
        return min((each for each in found if each.seconds <= limit), key=_complexity, default=None)

    def _fastest_settings(self, layout: Layout) -> Iterator[Candidate]:
        if min(map(self._now.least_bytes, self._leanest_of(layout))) > memory_of_a_rank(layout, self._devices):
            return
        for sequence in self._space.sequence_settings(layout):
            fastest = self._space.fastest(layout, sequence)
            yield from (fastest._replace(micro_size=size) for size in self._now.micro_sizes(layout))

    def _least_seconds(self, candidate: Candidate) -> float:
        """Return the candidate's time if there is memory for all that its pipeline could defer."""
        layout = candidate.layout
        micro_batches = -(-self._now.rows(layout) // candidate.micro_size)
        deferred = min(layout.pipeline, micro_batches) if self._may_defer and layout.pipeline > 1 else 0
        return self.seconds(candidate, deferred)

    def needed_bytes(self, candidate: Candidate) -> int:
        """Return what the fullest rank needs in the fullest phase, without the margin for the estimate's error."""
        return max(
            needed_memory(phase.tensor_bytes(each), self._devices.device) + phase.teacher_bytes(each)
            for phase, each in self._in_every_phase(candidate)
        )

    def leanest(self, layouts: Sequence[Layout], must_fit: bool = True) -> Candidate | None:
        """Return the candidate that needs the least memory. With `must_fit`, only one that is estimated to fit."""
        candidates = (lean for layout in layouts for lean in self._leanest_of(layout))
        best = None
        least = math.inf
        for lean in sorted(candidates, key=self._now.least_bytes):
            bound = needed_memory(int(self._now.least_bytes(lean)), self._devices.device)
            room = memory_of_a_rank(lean.layout, self._devices) if must_fit else math.inf
            if bound > min(least, room):
                continue
            for each in self._with_less_offload(lean) if must_fit else [lean]:
                if (needed := self.needed_bytes(each)) < least and needed <= room:
                    best, least = each, needed
        return best

    def _with_less_offload(self, lean: Candidate) -> list[Candidate]:
        """Return the candidate if the hosts can hold what it offloads, or else those with less that they can."""

        def hosts_hold(candidate: Candidate) -> bool:
            return all(self._fits_the_hosts(*each) for each in self._in_every_phase(candidate))

        if hosts_hold(lean):
            return [lean]
        alike = (each._replace(micro_size=lean.micro_size) for each in self._space.all_settings(lean.layout))
        kept = lean.zero, lean.sequence, lean.recompute
        return [each for each in alike if (each.zero, each.sequence, each.recompute) == kept and hosts_hold(each)]


def _complexity(timed: Timed) -> tuple[float, ...]:
    """Order nearly equal candidates: fewer devices, then less offload, smaller replicas, and a lower ZeRO stage."""
    candidate = timed.candidate
    layout = candidate.layout
    offloads = candidate.offload + candidate.offload_activations
    return layout.world_size, offloads, layout.replica_size * layout.expert, candidate.zero, timed.seconds


def with_fewer_replicas(widest: Layout, samples: int, fewest_devices: int) -> Iterator[Layout]:
    """Yield the layout, and for each number of rows on the busiest replica, the fewest replicas that give it."""
    step = widest.expert
    fewest = max(-(-fewest_devices // (widest.replica_size * step)), 1) * step
    replicas = widest.data
    if replicas >= fewest:
        yield widest
    while replicas >= fewest:
        needed = -(-samples // -(-samples // replicas))
        replicas = max(needed + -needed % step, fewest)
        if replicas != widest.data:
            yield replace(widest, data=replicas)
        replicas -= step
