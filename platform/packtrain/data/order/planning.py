"""From a recipe's phases and its corpora to the plan of its samples."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from packtrain.data.cache.corpus import Corpus
from packtrain.data.order.overlong import has_overlong_records, overlong_error
from packtrain.data.order.packing import pack
from packtrain.data.order.plan import DataPhase, DataPlan, Packing, Position, Standing, shares_of
from packtrain.data.order.remainder import Drawn, pack_remainder
from packtrain.data.order.selection import packs_records_together
from packtrain.data.order.shuffling import Mixture
from packtrain.errors import InputError
from packtrain.recipe.cadence import Cadence
from packtrain.recipe.length import run_lengths
from packtrain.recipe.recipe import Recipe


class Planner:
    """Packs a run's corpora, and plans the samples of each phase.

    `training` has a corpus for each source that any phase has, and `apart` one for each of `data.validation`.
    """

    def __init__(self, recipe: Recipe, training: Sequence[Corpus], apart: Sequence[Corpus]) -> None:
        self._recipe = recipe
        self.training = training
        self.apart = apart
        self.recipes = recipe.by_phase()
        self.sources = self.recipes[max(self.recipes)].data.sources
        validation = recipe.data.validation
        self.held_out, self._separate = (0.0, validation) if isinstance(validation, tuple) else (validation, ())
        self.counts: dict[str, dict[str, Any]] = {}  # by its key, what each packing holds
        self.whole = functools.cache(self._whole)
        self._packed: dict[tuple[str, bool, int, tuple[float, float]], tuple[str, dict[str, Any]]] = {}
        self._remainders: dict[tuple[str, int, int, tuple[int, ...]], Packing] = {}

    def with_recipe(self, recipe: Recipe, training: Sequence[Corpus]) -> Planner:
        planner = Planner(recipe, training, self.apart)
        if recipe.overlong == self._recipe.overlong:
            planner._packed = self._packed
        return planner

    def _packing(self, corpus: Corpus, name: str | None, key: str, counts: dict[str, Any]) -> Packing:
        self.counts[key] = counts
        pairs = corpus.description["format"] == "pairs"
        return Packing(key, counts["documents"], counts["samples"], name, pairs, packs_records_together(corpus))

    def _pack(self, corpus: Corpus, name: str | None, seq_len: int, share: tuple[float, float]) -> Packing:
        if (key := (corpus.name, bool(corpus.held_apart), seq_len, share)) not in self._packed:
            if self._recipe.overlong == "error" and has_overlong_records(corpus, seq_len):
                raise overlong_error([*self.training, *self.apart], seq_len, self._key_that_sets(seq_len))
            self._packed[key] = pack(corpus, seq_len, share, self._recipe.overlong)
        return self._packing(corpus, name, *self._packed[key])

    def _key_that_sets(self, seq_len: int) -> str:
        """Return the override that replaces this sample length, which may be a phase's."""
        phases = enumerate(self._recipe.phases)
        number = next((number for number, phase in phases if phase.set.get("data.seq_len") == seq_len), None)
        return "data.seq_len" if number is None else f"phases.{number}.set.data.seq_len"

    def _whole(self, source: int, seq_len: int) -> Packing:
        """Return the packing of a whole epoch of a training source."""
        packing = self._pack(self.training[source], self.sources[source].name, seq_len, (self.held_out, 1.0))
        if not packing.samples:
            counts = self.counts[packing.key]
            fix = "raise data.seq_len" if counts["dropped"] else "lower data.validation, or add documents"
            if counts.get("in_validation") and not counts["dropped"]:
                fix = "data.validation has them all. Validate on other files, or on a share: data.validation=0.05"
            raise InputError(
                f"data.sources.{source}: no document of {self.sources[source].origin} is left to train on; {fix}"
            )
        return packing

    def validation(self, recipe: Recipe) -> list[Packing]:
        """Return the packings of all that is held out in the phase that has this recipe."""
        pairs = zip(self.training, recipe.data.sources, strict=False)
        if not self.held_out:
            pairs = zip(self.apart, self._separate, strict=True)
        share = 0.0, self.held_out or 1.0
        return [self._pack(corpus, source.name, recipe.data.seq_len, share) for corpus, source in pairs]

    def weights(self, recipe: Recipe) -> tuple[float, ...]:
        """Return the sources' weights in a phase. Where none is stated, the sources mix by size."""
        stated = [source.weight for source in recipe.data.sources]
        if stated.count(None) == len(stated):
            return tuple(self.whole(source, recipe.data.seq_len).samples for source in range(len(stated)))
        return tuple(1.0 if weight is None else weight for weight in stated)

    def _epoch_samples(self, recipe: Recipe) -> int:
        used = (source for source, weight in enumerate(self.weights(recipe)) if weight)
        return sum(self.whole(source, recipe.data.seq_len).samples for source in used)

    def lengths(self) -> dict[int, int]:
        return run_lengths(self.recipes, self._epoch_samples)

    def cadence(self, length: int) -> Cadence:
        return Cadence.of(self.recipes, length, self._epoch_samples)

    def plan(self, anchor: Standing | None) -> tuple[DataPlan, dict[int, int]]:
        """Return the plan, and the run's length as each phase has it. With `anchor`, the plan begins from there."""
        lengths = self.lengths()
        starts = list(lengths)
        standing = anchor or Standing(0, 0, 0, ())
        first = standing.iteration + 1
        phases: list[DataPhase] = []
        for start in [first, *(start for start in lengths if start > first)]:
            began = starts[bisect.bisect(starts, start) - 1]
            standing = phases[-1].standing(start - 1) if phases else standing
            earlier = self.recipes[starts[max(bisect.bisect_left(starts, start) - 1, 0)]]
            if shares_of(self.weights(earlier)) != shares_of(self.weights(self.recipes[began])):
                standing = standing._replace(dealt=0)
            phases.append(self._phase(self.recipes[began], standing, lengths[began]))
        names = (source.name for source in (*self.sources, *self._separate) if source.name)
        plan = DataPlan(self._recipe.seed, tuple(phases), tuple(dict.fromkeys(names)))
        if corpus := next(iter((*self.training, *self.apart)), None):
            plan = replace(plan, store=corpus.cache.store, fields=corpus.fields)
        return replace(plan, disk_budget_gb=self._recipe.data.disk_budget_gb), lengths

    def _phase(self, recipe: Recipe, before: Standing, iterations: int) -> DataPhase:
        seq_len = recipe.data.seq_len
        weights = self.weights(recipe)
        positions = [*before.positions, *[Position()] * len(weights)][: len(weights)]
        train = [Packing()] * len(weights)
        rest = [Packing()] * len(weights)
        for source in itertools.compress(itertools.count(), weights):
            positions[source] = self._at_length(source, positions[source], seq_len)
            train[source], rest[source] = self.whole(source, seq_len), self._rest(source, positions[source])
        return DataPhase(
            before=before._replace(positions=tuple(positions)),
            global_size=recipe.batch.global_size,
            seq_len=seq_len,
            iterations=iterations,
            weights=weights,
            train=tuple(train),
            rest=tuple(rest),
            validation=_capped(self.validation(recipe), recipe.train.validate_samples),
        )

    def _at_length(self, source: int, position: Position, seq_len: int) -> Position:
        """Return the same position in a source, within its epoch and ready for samples of this length."""
        if not position.drawn:
            return Position(position.epoch, ((seq_len, 0),))
        epoch, (*earlier, (length, drawn)) = position
        if drawn >= (available := self._rest(source, position).samples):
            further, drawn = divmod(drawn - available, self.whole(source, length).samples)
            epoch = epoch + 1 + further
            earlier = []
        if length != seq_len and drawn:
            earlier = [*earlier, (length, drawn)]
            drawn = 0
        return Position(epoch, (*earlier, (seq_len, drawn)))

    def _rest(self, source: int, position: Position) -> Packing:
        """Return the packing that the position's last count refers to."""
        corpus = self.training[source]
        keys = (self._recipe.seed, source, position.epoch)
        packing = self.whole(source, position.drawn[0][0])
        taken = list[Drawn]()
        for (length, drawn), (following, _) in itertools.pairwise(position.drawn):
            if not packing.samples:
                break
            taken.append(Drawn(packing.key, length, packing.samples, drawn, keys))
            if (step := (packing.key, drawn, following, keys)) not in self._remainders:
                made = pack_remainder(corpus, taken, following, (self.held_out, 1.0), self._recipe.overlong)
                self._remainders[step] = self._packing(corpus, packing.name, *made)
            packing = self._remainders[step]
        return packing


def _capped(packings: list[Packing], limit: int | None) -> tuple[Packing, ...]:
    """Cut the packings down to `limit` samples in all, keeping each source's first samples, in proportion.

    Samples are in the order of a hash, so these are a fair draw.
    """
    sizes = [packing.samples for packing in packings]
    if limit is None or sum(sizes) <= limit:
        return tuple(packings)
    return tuple(replace(each, samples=n) for each, n in zip(packings, Mixture(sizes).counts(limit), strict=True))
