"""The numbers that an objective reads from a record: one for the whole of it, or one for each of its token ids."""

from __future__ import annotations

from typing import Any

import numpy as np

from packtrain.data.documents.marks import UNTRAINED
from packtrain.data.documents.records import Document, MaskedTokens
from packtrain.data.documents.shapes.conversations import verdict_of
from packtrain.data.documents.shapes.values import UnreadableValue, parsed, switch_of
from packtrain.plugins.objectives import DESIRABLE, REFERENCE


def missing_number(name: str) -> UnreadableValue:
    fix = "add it"
    if name == DESIRABLE:
        return UnreadableValue(
            "there is no label that says whether the answer is desirable; add `label` as true or false, or name the "
            "field with the source's `columns: {label: FIELD}`"
        )
    if name == REFERENCE:
        fix = "add what `Trainer.score(rows, initial=True)` gives, or train without the penalty of objective.beta"
    return UnreadableValue(f"the field {name}, which the objective reads, is missing or holds no number; {fix}")


def read_label(value: Any, name: str) -> np.ndarray:
    """Read the label of an unpaired answer as 1 or 0."""
    if (verdict := verdict_of(value)) is None:
        raise UnreadableValue(f"the field {name} holds {str(value)[:40]}; make it true or false")
    return np.array(verdict, np.float32)


def read_number(value: Any, name: str, document: Document) -> np.ndarray:
    """Read one of the objective's fields: a number for the whole record, or one for each token.

    A token that is not trained may have anything that stands for no number, and gets 0.
    """
    if isinstance(value, str) and value.lstrip().startswith("["):  # a table's cell, perhaps as Python prints a list
        value = parsed(value.replace("None", "null").replace("nan", "null"), f"the list in the field {name}")
    elif isinstance(value, str) and (switch := switch_of(value)) is not None:
        value = switch
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(value, np.float32)
    except (TypeError, ValueError, OverflowError):
        numbers = None
    if numbers is None or numbers.ndim > 1:
        raise UnreadableValue(
            f"the field {name} holds {str(value)[:40]}; make it a number, or a list of one for each token"
        )
    if numbers.ndim == 1:
        return _for_each_token(numbers, name, document)
    if not np.isfinite(numbers):
        raise UnreadableValue(f"the field {name} is {str(value)[:40]}; make it a finite number")
    return numbers


def _for_each_token(numbers: np.ndarray, name: str, document: Document) -> np.ndarray:
    document = MaskedTokens(document) if isinstance(document, np.ndarray) else document
    if not isinstance(document, MaskedTokens):
        raise UnreadableValue(
            f"the field {name} is a list, which needs input_ids beside it; add those, or give one number"
        )
    before, after = document.padding
    length = before + len(document.tokens) + after
    if len(numbers) != length:
        raise UnreadableValue(
            f"the field {name} has {len(numbers)} values for {length} token ids; give one for each, the prompt's too"
        )
    numbers = numbers[before : length - after]
    is_trained = document.tokens < UNTRAINED
    is_trained[0] = False
    if len(wrong := np.flatnonzero(is_trained & ~np.isfinite(numbers))):
        raise UnreadableValue(
            f"the field {name} is {numbers[wrong[0]]} at token {before + wrong[0]}, which is trained; make it finite"
        )
    return np.where(is_trained, numbers, np.float32(0))
