"""Reward and score functions: the two that are built in, and carrying a user's own to where it is called."""

from __future__ import annotations

import inspect
import pickle
import pkgutil
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import cloudpickle

from packtrain.errors import InputError
from packtrain.plugins.imports import code_digest
from packtrain.plugins.user_code import Modules, loading

_ANSWER_FIELDS = ("answer", "ground_truth", "gold", "target", "label", "output", "completion", "response", "solution")
# A minus sign counts only where it cannot be a subtraction or a hyphen. Commas may separate thousands.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:[0-9]+(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)")
_RESULT_MARK = "####"  # GSM8K's solutions end with this and their result


def right_answers(record: Mapping[str, Any]) -> list[str]:
    """Return the texts that a record gives as right: its `answer` or the like, or its last assistant message."""
    fields = {str(name).strip().casefold(): value for name, value in record.items()}
    if isinstance(nested := fields.get("reward_model"), Mapping):  # as verl stores its prompts
        fields = {**nested, **fields}
    given = next((fields[name] for name in _ANSWER_FIELDS if fields.get(name) not in (None, "", [])), None)
    last = messages[-1] if isinstance(messages := fields.get("messages"), list) and messages else None
    if given is None and isinstance(last, Mapping) and last.get("role") == "assistant":
        given = last.get("content")
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(each, str | int | float) for each in listed):
        raise ValueError("it has no answer to compare with; add a field of that name, with a text or a list of texts")
    return [str(each) for each in listed]


def exact_match(record: Mapping[str, Any], text: str) -> float:
    """Return 1 if the text is the record's answer, apart from white space at its ends, and 0 otherwise."""
    return float(text.strip() in (each.strip() for each in right_answers(record)))


def final_number(record: Mapping[str, Any], text: str) -> float:
    """Return 1 if the text ends with the same number as the record's answer, and 0 otherwise."""
    right = [_final_number_in(each) for each in right_answers(record)]
    if None in right:
        raise ValueError("its answer holds no number; correct it, or use exact_match")
    return float(_final_number_in(text) in right)


def _final_number_in(text: str) -> Decimal | None:
    """Return the first number after the last ####, or else the last number of all."""
    _, mark, result = text.rpartition(_RESULT_MARK)
    found = (_NUMBER.findall(result)[:1] if mark else []) or _NUMBER.findall(text)
    return Decimal(re.sub(r"[$,]", "", found[-1])) if found else None


_BUILT_IN = {function.__name__: function for function in (exact_match, final_number)}


@dataclass(frozen=True)
class GraderCode:
    """Carries a function of a record and a text to the process that calls it."""

    key: str  # the recipe key that names it
    name: str
    pickled: bytes | None = None  # the user's function: by name, or with its code if a script or a notebook defines it
    modules: Modules = field(default_factory=Modules)
    digest: str | None = None  # of the user's code

    @property
    def is_built_in(self) -> bool:
        return self.pickled is None

    @property
    def timeout_key(self) -> str:
        return f"{self.key.rpartition('.')[0]}.timeout"

    def function(self) -> Callable[[Any, str], Any]:
        if self.pickled is None:
            return _BUILT_IN[self.name]
        with self.modules.importable():
            return pickle.loads(self.pickled)


def load_grader(key: str, name: str, folder: str | None) -> GraderCode:
    """Return the function that a recipe key names. A user's is imported here once, so that its mistakes show early."""
    if name in _BUILT_IN:
        return GraderCode(key, name)
    with loading(key, name, folder):
        function = pkgutil.resolve_name(name)
        pickled = cloudpickle.dumps(function)
    try:
        inspect.signature(function).bind({}, "")
    except TypeError:
        raise InputError(
            f"{key} {name} cannot be called with a record and a text; define it as `def {name.rpartition(':')[2]}"
            "(record, text)`, returning a number"
        ) from None
    return GraderCode(key, name, pickled, Modules.around(name, folder), code_digest(name, folder, function))


def arbitrary_reward(record: object, text: str) -> float:
    """Return a number that differs from text to text. `verify` uses it, so that every group has advantages."""
    return zlib.crc32(text.encode()) / 2**32
