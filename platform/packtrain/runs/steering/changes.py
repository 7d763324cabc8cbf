"""A change of one setting, as it is compared, refused and announced. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from packtrain.checkpoint.about import CODE_OF
from packtrain.recipe.phases import ROPE_KEYS
from packtrain.runs.steering.settings import LENGTH, Key, Settings, SettingsTimeline, key_name


@dataclass(frozen=True)
class RecipeChange:
    key: str
    before: Any = None
    after: Any = None
    wording: str | None = None  # in place of the values, where those would tell a person nothing

    def __str__(self) -> str:
        return f"{self.key}: {self.wording or f'{self.before} before, {self.after} now'}"

    @classmethod
    def of(cls, key: Key, before: Settings, after: Settings) -> RecipeChange:
        if key in ROPE_KEYS and key not in before:
            return cls(key_name(key), None, after[key], f"the model's own before, {after[key]} now")
        if key != LENGTH:
            return cls(key_name(key), before.get(key, 0), after.get(key, 0))
        (old_key, old) = before[LENGTH]
        (new_key, new) = after[LENGTH]
        return cls(new_key, old if old_key == new_key else f"{old_key}={old}", new)


def changes_between(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[RecipeChange]:
    """Return the changes from `before` to `after`, for the keys that `after` has."""
    changes = []
    for key, value in after.items():
        if before.get(key) != value and not key.startswith(CODE_OF):
            changes.append(RecipeChange(key, before.get(key), value))
        elif key in before and value is not None and before[key] != value:
            changes.append(RecipeChange(key, before[key], value, "its module, or one that it imports, has been edited"))
    return changes


def coming_changes(before: Settings, future: SettingsTimeline) -> Iterator[tuple[int, list[RecipeChange]]]:
    """Yield the changes that are still to come, with the iteration that they hold from."""
    for start, after in future.items():
        if keys := [key for key in after if after[key] != before.get(key, 0)]:
            yield start, [RecipeChange.of(key, before, after) for key in keys]
        before = after
