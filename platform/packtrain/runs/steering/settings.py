"""A recipe's phases as the full settings of each, and back. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from packtrain.recipe.data import Source
from packtrain.recipe.phases import CHANGEABLE, LAYOUT_KEYS, LENGTH_KEYS, ROPE_KEYS, SOURCE_KEY
from packtrain.recipe.recipe import Recipe, dotted

LENGTH = "length"
MICRO_SIZE = "batch.micro_size"
ONLY_FOR_SPEED = (MICRO_SIZE, *LAYOUT_KEYS)
# By recipe key. The run's length is one entry, its key and value; a source's weight is under the source's number.
Key = str | int
Settings = dict[Key, Any]
SettingsTimeline = dict[int, Settings]  # by the first iteration of each phase


def timeline(recipe: Recipe) -> SettingsTimeline:
    """Return the full settings of each phase, by its first iteration.

    A run's first RoPE settings are a part of its identity, so those keys are here only once a phase sets them.
    """
    stated = {phase.start: phase.set for phase in recipe.phases if phase.start > 1}
    rope: Settings = {}
    phases = {}
    for start, each in recipe.by_phase().items():
        rope = rope | {key: value for key, value in stated.get(start, {}).items() if key in ROPE_KEYS}
        phases[start] = top_settings(each) | rope
    return phases


def top_settings(recipe: Recipe) -> Settings:
    """Return the recipe's top-level values of the keys that a phase can change, whatever its phases say."""
    sections = {"batch", "optim", "objective", "train", "moe"}
    values = dotted(recipe.model_dump(mode="json", include=sections)) | recipe.layout_settings()
    values["data.seq_len"] = recipe.data.seq_len
    settings: Settings = {key: values[key] for key in CHANGEABLE if key not in (*LENGTH_KEYS, *ROPE_KEYS)}
    settings[LENGTH] = next(((key, values[key]) for key in LENGTH_KEYS if values[key]), (LENGTH_KEYS[0], None))
    return settings | {number: source.weight for number, source in enumerate(recipe.data.sources)}


def _key_of(name: str) -> Key | None:
    if found := SOURCE_KEY.fullmatch(name):
        return int(found[1])
    if name.startswith("optim.groups."):
        return "optim.groups"
    return LENGTH if name in LENGTH_KEYS else name if name in CHANGEABLE else None


def stated_keys(recipe: Recipe) -> dict[int, set[Key]]:
    """Return the keys that each phase sets, by the phase's first iteration.

    A phase that adds or drops `parallel.devices` also sets the keys that it thereby opens or closes.
    """
    stated = {phase.start: {key for key in map(_key_of, phase.set) if key is not None} for phase in recipe.phases}
    for start, keys in stated.items():
        before, after = (recipe.at(start - 1) if start > 1 else recipe), recipe.at(start)
        if (before.parallel.devices is None) != (after.parallel.devices is None):
            keys |= {"parallel.devices", *before.open_keys, *after.open_keys}
    return stated


def typed_keys(recipe: Recipe) -> set[Key]:
    names = (name for name in recipe.typed if name.endswith(".weight") or not SOURCE_KEY.fullmatch(name))
    return {key for key in map(_key_of, names) if key is not None}


def key_name(key: Key) -> str:
    return f"data.sources.{key}.weight" if isinstance(key, int) else key


def at(phases: Mapping[int, Any], iteration: int) -> Any:
    if iteration in phases:
        return phases[iteration]
    return phases[max(start for start in phases if start <= max(iteration, 1))]


def are_alike(one: SettingsTimeline, other: SettingsTimeline) -> bool:
    """Return whether two timelines give every iteration the same settings."""
    return all(at(one, start) == at(other, start) for start in {*one, *other})


def only(settings: Settings, keys: Collection[Key]) -> Settings:
    return {key: value for key, value in settings.items() if key in keys}


def differing(one: Settings, other: Settings) -> set[Key]:
    """Return the keys that differ, among those that decide what an iteration does.

    The run's length is left out, since it shows only in the schedule.
    """
    return {key for key in {*one, *other} - {LENGTH, *ONLY_FOR_SPEED} if one.get(key, 0) != other.get(key, 0)}


def written(recipe: Recipe, sources: Sequence[Source], phases: SettingsTimeline) -> Recipe:
    """Return `recipe` with these sources and these settings. Each of its phases states only what it changes."""
    starts = sorted(phases)
    first = phases[starts[0]]
    base = _changes({}, {key: value for key, value in first.items() if isinstance(key, str)}, sources)
    base["data.sources"] = [dict(each) | {"weight": first[n]} for n, each in enumerate(sources) if n in first]
    in_force = dict(recipe.at(1).model.config)  # a phase from iteration 1 may have changed it
    base |= {"model.config": in_force} if in_force != recipe.model.config else {}
    steps = ((b, _changes(phases[a], phases[b], sources)) for a, b in itertools.pairwise(starts))
    return recipe.override(base | {"phases": [{"start": start, "set": changes} for start, changes in steps if changes]})


def _changes(before: Settings, after: Settings, sources: Sequence[Source]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for key, value in after.items():
        if isinstance(key, int) and key not in before:
            source = dict(sources[key]) | {"weight": value}
            changes[f"data.sources.{key}"] = {name: each for name, each in source.items() if each not in (None, {})}
        elif key not in before or before[key] != value:
            changes.update([value if key == LENGTH else (key_name(key), value)])
    return changes
