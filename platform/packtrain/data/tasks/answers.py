"""Finding the right choice from a record's answer, which may be an index, a letter or the choice's text."""

from __future__ import annotations

import re
import string
from collections.abc import Collection, Sequence
from typing import Any, Literal

from packtrain.data.tasks.fields import BadItem, text_of

LETTERS = string.ascii_uppercase
Form = Literal["an index", "a letter", "a choice's text"]


def readings_of(value: Any, key: str, choices: Sequence[str]) -> dict[Form, int]:
    """Return the index of the right choice for each form that the answer can have. A number is always an index."""
    given = text_of(value, key)
    text = given.strip()
    stated: dict[Form, int] = {}
    if re.fullmatch(r"-?[0-9]{1,9}(\.0)?", text):
        stated["an index"] = int(text.partition(".")[0])
    elif len(text) == 1 and text.upper() in LETTERS:
        stated["a letter"] = LETTERS.index(text.upper())
    readings = {form: index for form, index in stated.items() if 0 <= index < len(choices)}
    if given in choices and not (type(value) is not str and "an index" in stated):
        readings["a choice's text"] = choices.index(given)
    if not readings and stated:
        (index,) = stated.values()
        raise BadItem(f"the answer is at index {index}, but the {len(choices)} choices count from 0; correct it")
    if not readings:
        raise BadItem(f"the {key} {text[:40]!r} is none of the choices; give the right one's index, from 0")
    return readings


def is_ambiguous(readings: dict[Form, int]) -> bool:
    return len(set(readings.values())) > 1


def settle(readings: dict[Form, int], forms_of_the_file: Collection[Form], is_lettered: bool) -> int:
    """Choose among an answer's readings by the forms that fit every answer in its file.

    Where the prompt lists the choices under letters, a letter names its own line unless the file says otherwise.
    """
    fitting = {form: index for form, index in readings.items() if form in forms_of_the_file} or readings
    if is_lettered and "a letter" in fitting:
        return fitting["a letter"]
    if is_ambiguous(fitting):
        raise BadItem(f"the answer could be {' or '.join(fitting)}; give the right choice's index as a number, from 0")
    return next(iter(fitting.values()))
