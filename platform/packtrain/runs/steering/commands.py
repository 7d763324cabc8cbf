"""What a run remembers of the commands that started it, in `commands.json`.

recipe.yaml says what the run trains. It cannot say whether a typed value is a new wish or the same command again, or
which of its phases a person planned and which were only the trace of a value typed earlier.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from packtrain.errors import InputError
from packtrain.recipe.phases import CHANGEABLE, LENGTH_KEYS, ROPE_KEYS
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.journal import read_lines
from packtrain.runs.steering.settings import LENGTH, Key, Settings, only, stated_keys, timeline, top_settings

FORMAT_VERSION = 1
_FILE = "commands.json"


class Statement(NamedTuple):
    """A top-level value that a command gave. It holds from `since` on, until a planned phase sets its key."""

    value: Any
    typed: bool | None  # as KEY=VALUE, and not in the recipe's file; None where an earlier release did not note it
    since: int  # 0 if the run began with it


class ManualChange(NamedTuple):
    """A phase's value that came from a command, and not from a plan."""

    start: int
    key: Key
    value: Any


@dataclass(frozen=True)
class Commands:
    statements: dict[Key, Statement] = field(default_factory=dict)  # the latest for each key
    first: Settings = field(default_factory=dict)  # the top-level values of recipe.yaml, as it was written
    by_hand: tuple[ManualChange, ...] = ()
    accepted: tuple[str, ...] = ()  # changes that no phase can make, until a checkpoint has them

    @classmethod
    def of(cls, folder: RunFolder, trained: Recipe | None = None) -> Commands:
        """Read what the run remembers of its commands.

        `trained` is the recipe of its checkpoint, from which a run without the file is understood.
        """
        try:
            stored = (folder.location / _FILE).read_json()
        except NotADirectoryError:
            stored = None
        except ValueError:
            text = f"{folder.location / _FILE} is damaged, so earlier commands are worked out from the run's events"
            warnings.warn(text, stacklevel=1)
            stored = None
        if stored is None:
            recipe = trained or folder.stored_recipe()
            return _commands_from_events(folder, recipe) if recipe else cls()
        if stored["version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder.location / _FILE} has format {stored['version']}, and this Packtrain reads "
                f"{FORMAT_VERSION}; upgrade it"
            )
        first = {key: _value(key, value) for key, value in stored["first"]}
        if lacking := set(CHANGEABLE) - {*LENGTH_KEYS, *ROPE_KEYS, *first}:  # no phase of its release could set these
            recipe = folder.stored_recipe() or trained
            first |= only(top_settings(recipe), lacking) if recipe and first else {}
        return cls(
            {key: Statement(_value(key, value), typed, since) for key, value, typed, since in stored["statements"]},
            first,
            tuple(ManualChange(start, key, _value(key, value)) for start, key, value in stored["by_hand"]),
            tuple(stored["accepted"]),
        )

    def write(self, folder: RunFolder) -> None:
        statements = [(key, *each) for key, each in self.statements.items()]
        content = vars(self) | {"statements": statements, "first": list(self.first.items())}
        (folder.location / _FILE).write_json({"version": FORMAT_VERSION, **content})

    def as_of(self, iteration: int) -> Commands:
        """Return what the commands gave, without the values for iterations after this one."""
        statements = {key: each for key, each in self.statements.items() if each.since <= iteration}
        return replace(self, statements=statements, accepted=())


def has_commands(folder: RunFolder) -> bool:
    return (folder.location / _FILE).size() is not None


def _value(key: Key, stored: Any) -> Any:
    return tuple(stored) if key == LENGTH else stored


def _commands_from_events(folder: RunFolder, trained: Recipe) -> Commands:
    """Work out the commands of a run of an earlier release, which did not store them.

    Its events tell the changes by hand, except those of the length.
    """
    recipe = folder.stored_recipe() or trained
    first = top_settings(trained)
    events = (event for _, event in read_lines(folder.events))
    changed = {event.get("iteration") for event in events if event["event"] == "recipe_changed" and event.get("phase")}
    phases = timeline(recipe)
    by_hand = tuple(
        ManualChange(start, key, phases[start][key])
        for start, keys in stated_keys(recipe).items()
        for key in keys
        if start in changed or key == LENGTH
    )
    statements = {key: Statement(value, None, 0) for key, value in first.items()}
    statements |= {key: Statement(value, None, start) for start, key, value in by_hand}
    return Commands(statements, first, by_hand)
