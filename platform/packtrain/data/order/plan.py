"""What decides every sample of a run. Pure arithmetic, and small enough to send to each rank."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packtrain.data.cache.store import Store
from packtrain.data.order.shuffling import Mixture, places_in_shuffle, shuffled


@dataclass(frozen=True)
class Packing:
    key: str = ""
    documents: int = 0
    samples: int = 0
    name: str | None = None  # that the recipe gives its source
    pairs: bool = False
    has_trees: bool = False  # a document then has only the room of the tokens that it shares with no earlier one


class Position(NamedTuple):
    """How far a run has read in a source. The last count may run past the epoch's end, on into the next epochs."""

    epoch: int = 0
    drawn: tuple[tuple[int, int], ...] = ()  # in that epoch: each sequence length in turn, and the samples of it

    def after(self, samples: int) -> Position:
        if not samples:
            return self
        *earlier, (length, drawn) = self.drawn
        return Position(self.epoch, (*earlier, (length, drawn + samples)))


class Standing(NamedTuple):
    """Where a run is in its data after an iteration."""

    iteration: int
    consumed_samples: int
    dealt: int  # the samples that the mixture has dealt since the weights last changed
    positions: tuple[Position, ...]

    @classmethod
    def from_json(cls, stored: Any) -> Standing:
        *counts, positions = stored
        iteration, consumed, dealt = counts
        return cls(iteration, consumed, dealt, tuple(Position(n, tuple(map(tuple, drawn))) for n, drawn in positions))


def shares_of(weights: Sequence[float]) -> dict[int, float]:
    """Return each source's share of the samples, for the sources whose weight is not 0."""
    return {source: round(weight / sum(weights), 12) for source, weight in enumerate(weights) if weight}


@dataclass(frozen=True)
class DataPhase:
    """The data of one phase. Each tuple has an entry for each source, and a source of weight 0 has empty packings."""

    before: Standing
    global_size: int
    seq_len: int
    iterations: int  # the run's length, as this phase's schedule has it
    weights: tuple[float, ...] = ()
    train: tuple[Packing, ...] = ()  # of a whole epoch
    rest: tuple[Packing, ...] = ()  # of the epoch in progress: what was left of it when the length last changed
    validation: tuple[Packing, ...] = ()

    @property
    def start(self) -> int:
        return self.before.iteration + 1

    @property
    def validation_samples(self) -> int:
        return sum(packing.samples for packing in self.validation)

    @functools.cached_property
    def shares(self) -> dict[int, float]:
        return shares_of(self.weights)

    def has_same_batches_as(self, other: DataPhase) -> bool:
        """Return whether the batches of two phases are alike in size, length and mixture."""
        return (self.global_size, self.seq_len, self.shares) == (other.global_size, other.seq_len, other.shares)

    @functools.cached_property
    def _mixture(self) -> tuple[Mixture, list[int]]:
        mixture = Mixture(self.weights)
        return mixture, mixture.counts(self.before.dealt)

    def samples(self, iteration: int) -> range:
        first = self.before.consumed_samples + (iteration - self.start) * self.global_size
        return range(first, first + self.global_size)

    def counts(self, last: int) -> list[int]:
        """Return how many samples each source gives from the phase's start through iteration `last`."""
        if not self.weights:
            return []
        mixture, earlier = self._mixture
        counts = mixture.counts(self.before.dealt + (last - self.before.iteration) * self.global_size)
        return [count - before for count, before in zip(counts, earlier, strict=True)]

    def standing(self, iteration: int) -> Standing:
        before = self.before
        samples = (iteration - self.before.iteration) * self.global_size
        positions = tuple(map(Position.after, before.positions, self.counts(iteration)))
        return Standing(iteration, before.consumed_samples + samples, before.dealt + samples, positions)

    def drawn(self, first: int, last: int, seed: int) -> Iterator[tuple[Packing, np.ndarray]]:
        """Yield the samples of these iterations, an epoch of a source at a time, as long as epochs bring new ones."""
        before = self.counts(first - 1)
        through = self.counts(last)
        for source in self.shares:
            (epoch, drawn) = self.before.positions[source]
            packing = self.rest[source]
            whole = self.train[source]
            low = drawn[-1][1] + before[source]
            high = drawn[-1][1] + through[source]
            while high > 0:
                if low < packing.samples:
                    places = places_in_shuffle(np.arange(packing.samples), packing.samples, seed, source, epoch)
                    yield packing, np.flatnonzero((places >= max(low, 0)) & (places < high))
                    if low <= 0 and packing == whole:
                        break
                low = low - packing.samples
                high = high - packing.samples
                epoch = epoch + 1
                packing = whole

    def locate(self, index: int, seed: int) -> tuple[int, Packing, int]:
        """Return the source of the run's sample `index`, the packing that holds it, and its number there."""
        mixture, earlier = self._mixture
        source, count = mixture.locate(self.before.dealt + index - self.before.consumed_samples)
        (epoch, drawn) = self.before.positions[source]
        packing = self.rest[source]
        place = drawn[-1][1] + count - earlier[source]
        if place >= packing.samples:
            further, place = divmod(place - packing.samples, self.train[source].samples)
            epoch = epoch + 1 + further
            packing = self.train[source]
        return source, packing, shuffled(place, packing.samples, seed, source, epoch)


class Needed(NamedTuple):
    """Samples of one packing, and a phase that reads it."""

    phase: DataPhase
    packing: Packing
    samples: np.ndarray


@dataclass(frozen=True)
class DataPlan:
    seed: int
    phases: tuple[DataPhase, ...]
    names: tuple[str, ...] = ()  # that the recipe gives to sources
    store: Store | None = None  # for the files that a node lacks
    disk_budget_gb: float | None = None
    fields: tuple[str, ...] = ()  # the names of the numbers that are stored beside each token

    def phase(self, iteration: int) -> DataPhase:
        return self.phases[max(bisect.bisect(self.phases, iteration, key=lambda each: each.start) - 1, 0)]

    def phase_of_sample(self, index: int) -> DataPhase:
        return self.phases[max(bisect.bisect(self.phases, index, key=lambda each: each.before.consumed_samples) - 1, 0)]

    def spans(self, last: int) -> list[tuple[DataPhase, int]]:
        """Return the phases up to iteration `last`, each with the last iteration that it has."""
        begun = [phase for phase in self.phases if phase.start <= last]
        return list(zip(begun, [*(phase.start - 1 for phase in begun[1:]), last], strict=False))

    def positions_through(self, iteration: int) -> int:
        """Count the tokens and padding in all samples up to this iteration, as a measure of the work."""
        return sum((last + 1 - each.start) * each.global_size * each.seq_len for each, last in self.spans(iteration))

    def needed(self, first: int, last: int) -> list[Needed]:
        """Return every sample that these iterations train or validate on, once."""
        found: dict[str, Needed] = {}

        def add(phase: DataPhase, packing: Packing, samples: np.ndarray) -> None:
            if len(samples):
                earlier = found[packing.key].samples if packing.key in found else samples
                found[packing.key] = Needed(phase, packing, np.union1d(earlier, samples))

        for phase, end in self.spans(last):
            if end >= first:
                for packing, samples in phase.drawn(max(first, phase.start), end, self.seed):
                    add(phase, packing, samples)
                for packing in phase.validation:
                    add(phase, packing, np.arange(packing.samples))
        return list(found.values())

    def packings(self) -> list[str]:
        """Return the keys of the packings that a rank reads."""
        used = (packing for phase in self.phases for packing in (*phase.train, *phase.rest, *phase.validation))
        return sorted({packing.key for packing in used if packing.samples})
