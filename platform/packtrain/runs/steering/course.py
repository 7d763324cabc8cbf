"""How a command changes the settings of a run that has already trained. This module does no I/O.

What has been trained stays as it was; from the next iteration on the run follows the command's recipe, and a value
that the command newly gives applies from that iteration until a planned phase changes its key.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from packtrain.errors import InputError
from packtrain.recipe.phases import LAYOUT_KEYS, ROPE_KEYS
from packtrain.recipe.recipe import Recipe
from packtrain.runs.steering.changes import RecipeChange
from packtrain.runs.steering.commands import Commands, ManualChange, Statement
from packtrain.runs.steering.settings import (
    LENGTH,
    ONLY_FOR_SPEED,
    Key,
    Settings,
    SettingsTimeline,
    at,
    differing,
    key_name,
    only,
    stated_keys,
    timeline,
    top_settings,
    typed_keys,
)


@dataclass(frozen=True)
class Wish:
    """The settings that a command asks for: its recipe's top-level values and phases, and which keys it overrides."""

    top: Settings  # the recipe's values outside its phases
    phases: SettingsTimeline
    stated: Mapping[int, Collection[Key]]  # by its start, the keys that each phase sets
    typed: Collection[Key]
    is_from_a_run: bool  # it then spells out earlier commands' values, which another recipe takes back by its silence

    @classmethod
    def of(cls, recipe: Recipe) -> Wish:
        return cls(top_settings(recipe), timeline(recipe), stated_keys(recipe), typed_keys(recipe), bool(recipe.origin))

    def without_the_sources(self) -> Wish:
        """Return the wish without its top-level source weights, for where the sources cannot be matched with the run's.

        Their weights then follow the phases alone.
        """
        return replace(self, top={key: value for key, value in self.top.items() if isinstance(key, str)})


class Course:
    """The settings of a run's past and future iterations, once a command's wish is joined to what it has trained.

    `done` is the run's last iteration, `had` its settings so far, and `stored` those of its recipe.yaml.

    All of them, and the wish, number the sources as the run has had them.
    """

    def __init__(
        self, had: SettingsTimeline, stored: SettingsTimeline, earlier: Commands, wish: Wish, done: int
    ) -> None:
        # No result depends on the layout, so the past gets the command's, and another one needs no phase.
        starts = {*had, *(start for start, keys in wish.stated.items() if set(keys) & set(LAYOUT_KEYS) and had)}
        self.past = {
            start: at(had, start) | only(at(wish.phases, start), LAYOUT_KEYS)
            for start in sorted(starts)
            if start <= done
        }
        self.wish = wish
        self.done = done
        self._stored = stored or had
        self._earlier = earlier
        self._by_hand = {(start, key, repr(value)) for start, key, value in earlier.by_hand}
        self._statements = {key: found for key in wish.top if (found := self._statement(key))}
        self.future = self._work_out_the_future()
        self.after = self.future[done + 1]
        self.before = at(self.past, done) if done else self.after

    def _statement(self, key: Key) -> Statement | None:
        """Return the top-level value that the command gives for this key, with the iteration that it holds from.

        Return None for the value that the run began with, which leaves the key to the recipe's phases.
        """
        value = self.wish.top[key]
        typed = key in self.wish.typed
        earlier = self._earlier.statements.get(key)
        if not typed and key in self._earlier.first and value == self._earlier.first[key]:
            return None
        if earlier and earlier.value == value and earlier.typed in (typed, None):  # the same command again
            return earlier
        was_taken_back = earlier and earlier.typed and not typed  # the file then holds as it is written
        return Statement(value, typed, self.done + 1 if self.done and not was_taken_back else 0)

    def _is_planned(self, start: int, key: Key) -> bool:
        """Return whether the wish's phase from `start` decides this key.

        A statement outweighs earlier phases, and those made by hand.
        """
        if key not in self.wish.stated.get(start, ()):
            return False
        statement = self._statements.get(key)
        was_by_hand = (start, key, repr(self.wish.phases[start].get(key))) in self._by_hand
        return statement is None or (start > statement.since and not was_by_hand)

    def _work_out_the_future(self) -> SettingsTimeline:
        first = self.done + 1
        phases = self.wish.phases
        future = {}
        # The weights have been trained with these, so they hold until another phase sets them.
        rope = only(at(self.past, self.done), ROPE_KEYS) if self.past else {}
        values = {key: statement.value for key, statement in self._statements.items()}
        awaited = {statement.since for statement in self._statements.values() if statement.since > first}
        leading = (start for start in self._stored if start < max(awaited, default=0))
        for start in sorted({first, *phases, *awaited, *leading}):
            values |= {
                key: phases[start][key]
                for key in self.wish.stated.get(start, ())
                if key in values and self._is_planned(start, key)
            }
            if start < first:
                continue
            settings = rope | at(phases, start) | values
            # After a rollback, a value that was given later holds from the same iteration as before.
            for key in (key for key, statement in self._statements.items() if start < statement.since):
                if key in (stored := at(self._stored, start)):
                    settings[key] = stored[key]
                else:
                    del settings[key]
            future[start] = settings
        return future

    def refuse_new_phases_in_the_past(self, keys_by_phase: Mapping[int, Collection[Key]]) -> None:
        for number, (start, keys) in enumerate(keys_by_phase.items()):
            if not 1 < start <= self.done:
                continue
            had = at(self.past, start)
            wanted = self.wish.phases[start]
            outweighed = {
                key
                for key in keys
                if (start, key, repr(had.get(key))) in self._by_hand
                or (key in self._statements and (start, key, repr(wanted.get(key))) in self._by_hand)
            }
            if new := (set(keys) - outweighed) & differing(wanted, had):
                raise InputError(
                    f"phases.{number} sets {', '.join(sorted(map(key_name, new)))} from iteration {start}, but the run "
                    f"is at iteration {self.done} and was trained otherwise. Start the phase at {self.done + 1} or "
                    "later, or go back with `packtrain rollback` or run.from"
                )

    @property
    def changed_by_hand(self) -> list[Key]:
        """The keys that change in the next iteration, and not by a phase that was planned."""
        before = self.before
        after = self.after
        return [key for key in after if after[key] != before.get(key, 0) and not self._is_planned(self.done + 1, key)]

    def changes_needing_acceptance(self) -> list[Key]:
        """Return the keys changed by hand that bear on what an iteration does, and that no earlier start accepted."""
        now = at(self._stored, self.done)
        then = at(self._stored, self.done + 1)
        accepted = {
            key for key in then if now.get(key, 0) == self.before.get(key, 0) and then[key] == self.after.get(key, 0)
        }
        return [key for key in self.changed_by_hand if key not in (LENGTH, *ONLY_FOR_SPEED, *accepted)]

    def described(self, keys: Collection[Key]) -> list[RecipeChange]:
        """Return the changes to these keys, without the sources' weights, whose meaning depends on the data."""
        return [RecipeChange.of(key, self.before, self.after) for key in keys if isinstance(key, str)]

    def outweighed(self) -> list[RecipeChange]:
        """Return, for each overridden or edited value that will never hold, a change from it to the one that does."""
        earlier = self._earlier.statements
        keys = (key for key, each in self._statements.items() if each.typed or (self.done and each != earlier.get(key)))
        idle = (key for key in keys if all(each.get(key, 0) != self.wish.top[key] for each in self.future.values()))
        return [RecipeChange.of(key, self.wish.top, self.after) for key in idle]

    def remembered(self, written: Recipe) -> Commands:
        """Return what the run is to remember of this command, once `written` is its recipe."""
        planned = at(self._stored, self.done + 1) if self._stored else self.after
        earlier = self._earlier.statements if self.wish.is_from_a_run else {}
        still_hold = {key: each for key, each in earlier.items() if planned.get(key) == self.after.get(key)}
        first = self.done + 1
        outweighing = (key for key in self.wish.stated.get(first, ()) if not self._is_planned(first, key))
        made = [
            ManualChange(first, key, self.after[key]) for key in dict.fromkeys([*self.changed_by_hand, *outweighing])
        ]
        by_hand = (*self._earlier.by_hand, *(each for each in made if each not in self._earlier.by_hand))
        return Commands(still_hold | self._statements, top_settings(written), by_hand)
