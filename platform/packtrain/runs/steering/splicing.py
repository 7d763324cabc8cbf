"""A run's past, and its course from the next iteration on, written as one recipe."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from packtrain.data.cache.corpus import Corpus
from packtrain.data.order.plan import shares_of
from packtrain.errors import InputError
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.data import Source
from packtrain.recipe.phases import LAYOUT_KEYS, ROPE_KEYS
from packtrain.recipe.running import ENDLESS
from packtrain.recipe.schedule import learning_rate
from packtrain.runs.steering.changes import RecipeChange
from packtrain.runs.steering.commands import Commands
from packtrain.runs.steering.course import Course, Wish
from packtrain.runs.steering.history import History
from packtrain.runs.steering.settings import (
    LENGTH,
    MICRO_SIZE,
    Key,
    Settings,
    SettingsTimeline,
    are_alike,
    at,
    timeline,
    written,
)

_AUTO_WARMUP = 100


class Splice:
    """Joins the asked recipe to a run's history, as one recipe that replays the whole run.

    Sources are numbered as the run has had them: `slots` gives that number for each of the asked recipe's.
    """

    def __init__(
        self,
        asked: PreparedRun,
        history: History,
        stored: SettingsTimeline,
        earlier: Commands,
        slots: Sequence[int],
        sources: Sequence[Source],
        corpora: Sequence[Corpus],
    ) -> None:
        self._asked = asked
        self._history = history
        self._slots = slots
        self._sources = sources
        self._corpora = corpora
        self._done = history.standing.iteration
        wish = Wish.of(asked.recipe)
        stated = {start: self._renumbered_keys(keys) for start, keys in wish.stated.items()}
        self.course = Course(timeline(history.recipe), stored, earlier, self._renumbered_wish(wish, stated), self._done)
        self.course.refuse_new_phases_in_the_past(stated)

    def _renumbered_keys(self, keys: Collection[Key]) -> set[Key]:
        return {self._slots[key] if isinstance(key, int) else key for key in keys}

    def _renumbered_wish(self, wish: Wish, stated: dict[int, set[Key]]) -> Wish:
        current = max(start for start in wish.phases if start <= self._done)
        phases = {start: self._renumbered(start, each, start >= current) for start, each in wish.phases.items()}
        # Where weights had to be written out, a phase may change some that it does not name.
        implied = {
            start: {key for key, weight in after.items() if isinstance(key, int) and weight != before.get(key, 0)}
            for before, (start, after) in zip(phases.values(), list(phases.items())[1:], strict=False)
        }
        listed = self._renumbered_keys(wish.top)
        top = {key: value for key, value in self._renumbered(1, wish.top, True).items() if key in listed}
        all_stated = {start: keys | implied.get(start, set()) for start, keys in stated.items()}
        typed = self._renumbered_keys([key for key in wish.typed if key in wish.top])
        return Wish(top, phases, all_stated, typed, wish.is_from_a_run)

    def _renumbered(self, start: int, settings: Settings, has_all_sources: bool) -> Settings:
        """Return the settings with the sources' weights under the run's numbers for them.

        A source that the recipe has dropped gets weight 0, so the others' must then be stated.
        """
        weights = {self._slots[key]: weight for key, weight in settings.items() if isinstance(key, int)}
        count = max(max(weights, default=-1) + 1, len(self._history.digests) if has_all_sources else 0)
        if len(weights) < count and set(weights.values()) == {None}:
            weights = dict(zip(weights, self._asked.data.planner.weights(self._asked.recipe.at(start)), strict=False))
        others = {key: value for key, value in settings.items() if isinstance(key, str)}
        return others | {slot: weights.get(slot, 0.0) for slot in range(count)}

    def changes_needing_the_flag(self) -> list[RecipeChange]:
        course = self.course
        keys = course.changes_needing_acceptance()
        changes = course.described(keys)
        if any(isinstance(key, int) for key in keys):
            shares = [self._shares(each) for each in (course.before, course.after)]
            if shares[0] != shares[1]:
                listed = [[round(each.get(n, 0.0), 4) for n in range(len(self._sources))] for each in shares]
                key = "data.sources" if len(course.before) != len(course.after) else "data.sources.weight"
                changes.append(
                    RecipeChange(key, wording=f"the shares were {listed[0]} before, and are {listed[1]} now")
                )
        return changes

    def _shares(self, settings: Settings) -> dict[int, float]:
        settings = {key: value for key, value in settings.items() if key not in (*LAYOUT_KEYS, *ROPE_KEYS)}
        alone = self._asked.recipe.with_layout_of(1).override({"parallel": {}})
        recipe = written(alone, self._sources, {1: settings})
        return shares_of(self._asked.data.planner.with_recipe(recipe, self._corpora).weights(recipe))

    def result(self, skip: Sequence[tuple[int, int]]) -> PreparedRun:
        """Return the run, prepared for the joined recipe.

        The asked recipe itself is used if it says the same, since it is in the form that its writer chose.
        """
        asked = self._asked
        phases = self._past() | self.course.future
        in_the_runs_order = list(self._slots) == list(range(len(self._sources)))
        recipe = asked.recipe
        if not in_the_runs_order or not are_alike(timeline(recipe), phases):
            recipe = written(recipe, self._sources, phases)
        spliced = asked.replanned(recipe.override({"data.skip": skip}).untyped(), self._corpora, self._history.anchor)
        if not self._keeps_the_past_rates(spliced.data.lengths):
            raise InputError(
                f"no recipe gives this command's length and also the learning rates of the first {self._done} "
                "iterations; state the length as train.iterations"
            )
        return spliced

    def _past(self) -> SettingsTimeline:
        """Return the settings that were trained with, and for each phase a length that gives it the rates that it had.

        That is the new length if it does, else the phase's own, and else the count that its own came to then: a length
        in tokens or epochs moves when a later phase changes the batch.
        """
        course = self.course
        past = {
            start: each | {MICRO_SIZE: at(course.wish.phases, start)[MICRO_SIZE]} for start, each in course.past.items()
        }
        if all(each[LENGTH][0] == "train.iterations" for each in (*past.values(), course.after)):
            stated = past | {self._done + 1: course.after}
            lengths = {start: each[LENGTH][1] or ENDLESS for start, each in stated.items()}
        else:
            draft = written(self._asked.recipe, self._sources, past | course.future)
            lengths = self._asked.data.planner.with_recipe(draft, self._corpora).lengths()
        has_had_one_length = len({each[LENGTH] for each in past.values()}) == 1
        new_length = at(lengths, self._done + 1)
        if has_had_one_length and new_length > self._done and self._keeps_the_past_rates({1: new_length}):
            return {start: each | {LENGTH: course.after[LENGTH]} for start, each in past.items()}
        if self._keeps_the_past_rates(lengths):
            return past
        counts = self._history.lengths
        return {start: each | {LENGTH: ("train.iterations", at(counts, start))} for start, each in past.items()}

    def _keeps_the_past_rates(self, lengths: dict[int, int]) -> bool:
        """Return whether these lengths leave the learning rates of the trained iterations as they were.

        If two lengths give different rates anywhere, they do so in the warm-up or at a phase's end.
        """
        recipes = {start: each for start, each in self._history.recipe.by_phase().items() if start <= self._done}
        for start, following in itertools.pairwise([*recipes, self._done + 1]):
            pair = at(self._history.lengths, start), at(lengths, start)
            iterations = {*range(start, min(following, _AUTO_WARMUP + 1)), following - 1}
            rates = [[learning_rate(recipes[start].optim, each, length) for each in iterations] for length in pair]
            if rates[0] != rates[1] or pair[1] < following - 1:
                return False
        return True
