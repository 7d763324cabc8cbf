"""A run's past, and from its next iteration on the recipe that is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from packtrain.data.corpus import Corpus
from packtrain.data.plan import shares_of
from packtrain.preparation import PreparedRun
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.schedule import learning_rate
from packtrain.recipe.sections import Source
from packtrain.runs.steering.course import Course
from packtrain.runs.steering.history import History
from packtrain.runs.steering.settings import LENGTH, MICRO_SIZE, Settings, Timeline, at, differing, timeline, written

_AUTO_WARMUP = 100


class Splice:
    """Sources are numbered as the run has had them: `slots` gives that number for each of the asked recipe's."""

    def __init__(
        self,
        asked: PreparedRun,
        history: History,
        slots: Sequence[int],
        sources: Sequence[Source],
        corpora: Sequence[Corpus],
    ) -> None:
        self._asked, self._history, self._slots, self._sources, self._corpora = asked, history, slots, sources, corpora
        self._done = history.standing.iteration
        own = timeline(asked.recipe)
        self._wanted = {start: self._renumbered(start, each) for start, each in own.items()}
        self.course = Course(timeline(history.recipe), self._wanted, self._done)
        self.course.refuse_new_phases_in_the_past(asked.recipe, own, slots)
        self._past = self.course.past

    def _renumbered(self, start: int, settings: Settings) -> Settings:
        """A source that the recipe has dropped gets weight 0, so the others' must then be stated."""
        weights = {self._slots[key]: weight for key, weight in settings.items() if isinstance(key, int)}
        count = max(
            max(weights) + 1, len(self._history.digests) if start > self._done or self._is_current(start) else 0
        )
        if len(weights) < count and set(weights.values()) == {None}:
            weights = dict(zip(weights, self._asked.data.planner.weights(self._asked.recipe.at(start)), strict=True))
        others = {key: value for key, value in settings.items() if isinstance(key, str)}
        return others | {slot: weights.get(slot, 0.0) for slot in range(count)}

    def _is_current(self, start: int) -> bool:
        return not any(start < phase.start <= self._done for phase in self._asked.recipe.phases)

    def changes_by_hand(self) -> list[str]:
        """What differs in the next iteration, and not by a phase of the recipe's own."""
        course = self.course
        before, after, changes = course.before, course.after, course.described_changes()
        adds_sources = len(before) != len(after) and not course.planned
        if adds_sources or any(isinstance(key, int) for key in course.changed_by_hand):
            shares = [self._shares(each) for each in (before, after)]
            if shares[0] != shares[1]:
                listed = [[round(each.get(n, 0.0), 4) for n in range(len(self._sources))] for each in shares]
                key = "data.sources" if len(before) != len(after) else "data.sources.weight"
                changes.append(f"{key}: the shares were {listed[0]} before, and are {listed[1]} now")
        return changes

    def _shares(self, settings: Settings) -> dict[int, float]:
        recipe = written(self._asked.recipe.override({"parallel.data": 1}), self._sources, {1: settings})
        return shares_of(self._asked.data.planner.with_recipe(recipe, self._corpora).weights(recipe))

    def result(self, skip: Sequence[tuple[int, int]], leading: Timeline | None = None) -> PreparedRun:
        """The plainest recipe that gives the past its own settings and learning rates."""
        asked, history = self._asked, self._history
        future = (leading or {}) | self.course.future(max(leading or [self._done + 1]))
        for recipe in self._candidates(future):
            spliced = asked.replanned(recipe.override({"data.skip": skip}), self._corpora, history.anchor)
            if self._keeps_the_schedule(spliced.data.lengths):
                break
        return spliced

    def _candidates(self, future: Timeline) -> Iterator[Recipe]:
        starts = [start for start in {*self._past, *self._wanted} if start <= self._done]
        is_renumbered = list(self._slots) != list(range(len(self._sources)))
        pairs = [(at(self._past, start), at(self._wanted, start)) for start in starts]
        has_the_past = all(len(had) == len(wanted) and not differing(had, wanted) for had, wanted in pairs)
        if has_the_past and not is_renumbered and not self.course.overrides:
            yield self._asked.recipe
        past = {start: each | {MICRO_SIZE: at(self._wanted, start)[MICRO_SIZE]} for start, each in self._past.items()}
        lengths = [{start: each[LENGTH] for start, each in past.items()}]
        if len(set(lengths[0].values())) == 1 and len({at(self._wanted, start)[LENGTH] for start in starts}) == 1:
            lengths.insert(0, dict.fromkeys(past, future[min(future)][LENGTH]))
        lengths.append({start: ("train.iterations", at(self._history.lengths, start)) for start in past})
        for length in lengths:
            phases = {start: each | {LENGTH: length[start]} for start, each in past.items()}
            yield written(self._asked.recipe, self._sources, phases | future)

    def _keeps_the_schedule(self, lengths: dict[int, int]) -> bool:
        """Two lengths give other rates in the warm-up or at a phase's end, if anywhere."""
        recipes = {start: each for start, each in self._history.recipe.by_phase().items() if start <= self._done}
        for (start, recipe), following in zip(recipes.items(), [*list(recipes)[1:], self._done + 1], strict=True):
            pair = at(self._history.lengths, start), at(lengths, start)
            iterations = {*range(start, min(following, _AUTO_WARMUP + 1)), following - 1}
            rates = [[learning_rate(recipe.optim, each, length) for each in iterations] for length in pair]
            if rates[0] != rates[1] or pair[1] < following - 1:
                return False
        return True
