"""The base class of the recipe's sections, and the kinds of value that their keys take.

The docstring below each key is its entry in the manual, so its links start from `docs/`. After an edit, run
`make references`.
"""

from __future__ import annotations

import codecs
import difflib
import json
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic_core import PydanticCustomError, PydanticSerializationError, to_jsonable_python


def no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Count = Annotated[int, Field(ge=1, le=1 << 62), BeforeValidator(no_flag)]
Natural = Annotated[int, Field(ge=0, le=1 << 62), BeforeValidator(no_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(no_flag)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(no_flag)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(no_flag)]
ShareOfTheRun = Annotated[float, Field(gt=0, lt=1), BeforeValidator(no_flag)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]


def _known_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise ValueError("is not an encoding; try cp1252, latin-1, gbk or shift_jis") from None
    return name


Encoding = Annotated[Text, AfterValidator(_known_encoding)]


def _as_it_is_stored(options: dict[str, Any]) -> dict[str, Any]:
    """Turn tuples into lists and keys into text now, so that a first start and a continuation see the same values."""

    def constant(name: str) -> float:
        if name == "NaN":
            raise ValueError("holds a NaN, which cannot be compared with a stored run's value; use null")
        return float(name)

    try:
        return json.loads(json.dumps(to_jsonable_python(options)), parse_constant=constant)
    except PydanticSerializationError as error:
        raise ValueError(f"can hold only numbers, text, booleans, null, lists and mappings ({error})") from None


FreeForm = Annotated[dict[str, Any], AfterValidator(_as_it_is_stored)]


def built_in_or_class(kind: Any, built_in: Sequence[str]) -> str:
    kind = f"{kind.__module__}:{kind.__qualname__}" if isinstance(kind, type) else str(kind)
    if kind.lower() in built_in:
        return kind.lower()
    if not re.fullmatch(r"[\w.]+:[\w.]+", kind):
        raise ValueError(f"must be {', '.join(built_in)}, or package.module:Class")
    return kind


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        ser_json_inf_nan="constants",
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, raw: Any) -> Any:
        """Refuse an unknown key with the nearest known one; a key without a value takes its default."""
        raw = cls._expand(raw)
        if not isinstance(raw, dict):
            return raw
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in raw:
            if key not in known:
                close = difflib.get_close_matches(str(key), known, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
                raise PydanticCustomError("unknown_key", "unknown key; {hint}", {"key": key, "hint": hint})
        return {key: value for key, value in raw.items() if value is not None}

    @classmethod
    def _expand(cls, raw: Any) -> Any:
        """Write out a short form."""
        return raw
