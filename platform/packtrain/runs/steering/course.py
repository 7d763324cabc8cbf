"""The settings that a run has had, beside those that a recipe asks for. Pure."""

from __future__ import annotations

from collections.abc import Sequence

from packtrain.errors import InputError
from packtrain.recipe.recipe import Recipe
from packtrain.runs.steering.settings import MICRO_SIZE, Settings, Timeline, at, differing, key_name


class Course:
    """`done` is the run's last iteration. Both timelines number the sources as the run has had them."""

    def __init__(self, had: Timeline, wanted: Timeline, done: int) -> None:
        self.past = {start: each for start, each in had.items() if start <= done}
        self.wanted, self.done = wanted, done
        self.overrides = self._find_overrides()

    def refuse_new_phases_in_the_past(self, recipe: Recipe, own: Timeline, slots: Sequence[int]) -> None:
        """`own` numbers the sources as `recipe` does, and `slots` gives the run's number for each."""
        for number, phase in enumerate(recipe.phases):
            if 1 < phase.start <= self.done:
                changed = differing(at(own, phase.start - 1), own[phase.start])
                keys = {slots[key] if isinstance(key, int) else key for key in changed}
                if new := keys & differing(self.wanted[phase.start], at(self.past, phase.start)):
                    raise InputError(
                        f"phases.{number} sets {', '.join(sorted(map(key_name, new)))} from iteration {phase.start}, "
                        f"but the run is at iteration {self.done} and was trained otherwise. Start the phase at "
                        f"{self.done + 1} or later, or go back with `packtrain rollback` or run.from"
                    )

    def _find_overrides(self) -> Settings:
        """A top-level value that the run never had is a change by hand, although a past phase sets its key."""
        overrides: Settings = {}
        for key, value in self.wanted[1].items():
            changes = (start for start, each in self.wanted.items() if start <= self.done and each[key] != value)
            if key != MICRO_SIZE and (first := next(changes, None)):
                earlier = [each.get(key, 0) for start, each in self.past.items() if start < first]
                overrides |= {} if value in earlier else {key: value}
        return overrides

    def future(self, first: int) -> Timeline:
        now = at(self.wanted, self.done)
        phases = {first: at(self.wanted, first)} | {start: each for start, each in self.wanted.items() if start > first}
        return {
            start: each | {key: value for key, value in self.overrides.items() if each[key] == now[key]}
            for start, each in phases.items()
        }

    @property
    def before(self) -> Settings:
        return at(self.past, self.done)

    @property
    def after(self) -> Settings:
        return self.future(self.done + 1)[self.done + 1]

    @property
    def planned(self) -> set[str | int]:
        """The keys that a phase of the recipe's own changes in the next iteration."""
        return differing(at(self.wanted, self.done), at(self.wanted, self.done + 1))

    @property
    def changed_by_hand(self) -> set[str | int]:
        return differing(self.before, self.after) - self.planned

    def described_changes(self) -> list[str]:
        """Those made by hand, without the sources' weights, whose meaning depends on the data."""
        before, after, keys = self.before, self.after, self.changed_by_hand
        named = (key for key in after if key in keys and isinstance(key, str))
        return [f"{key}: {before[key]} before, {after[key]} now" for key in named]

    def accepted_earlier(self, stored: Timeline) -> Timeline | None:
        """The phases that lead up to the change, if the run's own recipe has it already, but no checkpoint does yet."""
        if not stored or differing(at(stored, self.done), self.before):
            return None
        for start in sorted(stored.keys() - self.wanted.keys() | {self.done + 1}):
            if start > self.done and not differing(at(stored, start), self.future(start)[start]):
                leading = {other: each for other, each in stored.items() if self.done < other < start}
                return leading | {start: self.future(start)[start]}
        return None
