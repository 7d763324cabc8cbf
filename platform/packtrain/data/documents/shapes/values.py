"""One value of a record, as text, a list or a switch. In a CSV file every one of them is text."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from packtrain.data.documents.records import MAX_RECORD, TOO_LARGE, WrittenNumber, fold
from packtrain.text.encoding import first_undecoded

_SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class UnreadableValue(Exception):
    pass


def is_absent(value: Any) -> bool:
    """Return whether a value is null, blank or empty. NaN counts too, since it is how data frames write null."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return len(value) == 0 if isinstance(value, list | Mapping | np.ndarray) else value is None or value != value


def text_of(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, Mapping | list):
        raise UnreadableValue(f"the field holds a {'list' if isinstance(value, list) else 'mapping'}, not text")
    if value is None or value != value:
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if len(text) > MAX_RECORD:
        raise UnreadableValue(TOO_LARGE)
    if first_undecoded(text) is not None:
        raise UnreadableValue("the text is not valid Unicode (a stray byte or half of a surrogate pair); repair it")
    return text


def parsed(value: Any, what: str) -> Any:
    """Return a list or a mapping, parsing it first if it was stored as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        raise UnreadableValue(f"{what} is not valid JSON") from None


def with_numbers(value: Any) -> Any:
    """Restore the numbers in a value that is data and not text, such as a tool call's arguments."""
    if isinstance(value, Mapping):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return float(value) if isinstance(value, WrittenNumber) else value


def list_of(value: Any, what: str) -> list[Any]:
    """Return the value as a list. A mapping counts as a list of one."""
    items = parsed(value, what)
    if not isinstance(items, list | Mapping):
        raise UnreadableValue(f"{what} must be a list")
    items = items if isinstance(items, list) else [items]
    return [parsed(each, what) if isinstance(each, str) and each.startswith("{") else each for each in items]


def switch_of(value: Any) -> bool | None:
    """Read true, false, 1 or 0 as a boolean. Return None for anything else."""
    return _SWITCHES.get(fold(value))


def weight_of(value: Any, what: str) -> bool:
    if (switch := switch_of(value)) is None:
        raise UnreadableValue(f"{what} is {str(value)[:40]}, but a token is either trained or not; use 1 or 0")
    return switch
