"""One record of a task. Each of its fields is used, refused, or named as unused."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from packtrain.data.documents.records import fold
from packtrain.data.documents.shapes.fields import IMAGE_FIELDS, MEDIA_FIELDS, NEEDS_A_TOWER
from packtrain.data.documents.shapes.values import is_absent

_A_CHOICE = re.compile(r"[a-j]|(option|choice|sol|ending|distractor|answer)_?([a-j]|[0-9]{1,2})|op[a-e]|mc[12]_targets")
LISTS_OF_CHOICES = ("choices", "options", "answer_choices")


class BadItem(Exception):
    pass


class TaskRecord:
    """A record's fields under their lower-case names, after the task's `columns` has renamed or removed some."""

    def __init__(self, raw: Any, columns: Mapping[str, str | None]) -> None:
        if not isinstance(raw, dict):
            raise BadItem("the record is no object with fields; give it a prompt and an answer")
        renamed = {fold(name): part for part, name in columns.items() if name}
        fields = ((fold(name), name) for name in raw)
        self.spellings = {renamed.get(key, key): name for key, name in fields if key in renamed or key not in columns}
        self._values = {key: raw[name] for key, name in self.spellings.items() if not _is_empty(raw[name])}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def first(self, keys: Iterable[str]) -> str | None:
        """Return the first of these fields that holds anything."""
        return next((key for key in keys if key in self), None)

    def peek(self, key: str | None) -> Any:
        return self._values.get(key or "")

    def take(self, key: str | None) -> Any:
        return self._values.pop(key or "", None)

    def replace(self, key: str, value: Any) -> None:
        self._values[key] = value

    def text(self, key: str) -> str:
        if key not in self and key in self.spellings and key not in ("answer", "answerkey", "label", "gold"):
            raise BadItem(f"the field {self.spellings[key]} is empty; give it some text")
        return text_of(self.take(key), key)

    def unused(self) -> set[str]:
        """Return the names of the fields that are left. Refuses one that the question cannot do without."""
        for key, name in self.spellings.items():
            if key not in self or is_absent(self.peek(key)):
                continue
            way_out = f"`columns: {{{name}: null}}` passes over the field"
            if key in IMAGE_FIELDS:
                raise BadItem(f"the field {name} holds an image, {NEEDS_A_TOWER}; {way_out}")
            if key in MEDIA_FIELDS:
                raise BadItem(
                    f"the field {name} holds a video or a sound, and only text and images are scored; {way_out}"
                )
            if _A_CHOICE.fullmatch(key) or key in LISTS_OF_CHOICES:
                raise BadItem(f"the field {name} looks like a choice; list all choices in one field, or {way_out}")
        return {str(self.spellings[key]) for key in self._values}


def _is_empty(value: Any) -> bool:
    return value is None or value != value or value in ("", [])


def text_of(value: Any, key: str) -> str:
    if value is None:
        raise BadItem(f"there is no {key}; add it, or use a split that has the answers")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadItem(f"{key} is {json.dumps(value, default=str)[:60]}; make it text")
    return str(value)


def unpacked(value: Any) -> Any:
    """Return the list or the mapping that a table's cell holds as JSON text, or else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def choices_of(value: Any, may_be_empty: bool = False) -> list[str]:
    if not isinstance(value := unpacked(value), list) or len(value) < 2:
        raise BadItem("the choices must be a list of two or more; for a fixed answer, leave them out")
    choices = [text_of(each, "choice") for each in value]
    if not may_be_empty and "" in choices:
        raise BadItem("a choice is empty; give it some text")
    return choices
