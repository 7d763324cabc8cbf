"""Turning one source's records into documents, and keeping account of the fields that went into them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from packtrain.data.documents.records import Broken, Conversation, Document, MaskedTokens, Numbers, Pair, Skipped
from packtrain.data.documents.shapes.conversations import read_conversation
from packtrain.data.documents.shapes.fields import Fields, choose_fields, missing_field, refusal
from packtrain.data.documents.shapes.masks import apply_masks, lists_beside, token_ids
from packtrain.data.documents.shapes.messages import Turns
from packtrain.data.documents.shapes.numbers import missing_number, read_label, read_number
from packtrain.data.documents.shapes.pairs import read_pair
from packtrain.data.documents.shapes.values import UnreadableValue, is_absent, parsed, text_of
from packtrain.plugins.objectives import DESIRABLE
from packtrain.recipe.data import Source, SourceWithNumbers

_EMPTY = Skipped("empty")
_MOST_NAMES = 40


class Interpreter:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._fields_of = functools.lru_cache(256)(lambda names: choose_fields(names, source))
        self._plain: tuple[tuple[Any, ...], Any] = (), None  # the last names that held a text alone, and its field
        self.shapes: set[str] = set()
        self.used: set[str] = set()
        self.unused: set[str] = set()

    def __call__(self, record: Any) -> Document | Broken | Skipped:
        try:
            document = self._document(record)
        except UnreadableValue as error:
            return Broken(str(error))
        wanted = self._source.format
        if (
            wanted
            and not isinstance(document, Broken | Skipped)
            and {Conversation: "chat", Pair: "pairs"}.get(type(document), "text") != wanted
        ):
            if wanted == "pairs":
                return missing_field((), self._source)
            return Broken(f"the source's format is {wanted} but this record is not; correct or remove `format`")
        return document

    def with_numbers(self, record: Any) -> tuple[Document | Broken | Skipped, Numbers]:
        """Return a record's document, and the numbers that the objective reads, in the objective's order."""
        document = self(record)
        source = self._source
        if not isinstance(source, SourceWithNumbers) or isinstance(document, Broken | Skipped):
            return document, {}
        fields = self._fields_of(tuple(record)) if isinstance(record, Mapping) else None
        spellings = fields.numbers if fields else {}
        numbers = {}
        try:
            for name in (*source.numbers, *source.optional):
                if name in spellings and not is_absent(record[spellings[name]]):
                    found = record[spellings[name]], spellings[name]
                    numbers[name] = read_label(*found) if name == DESIRABLE else read_number(*found, document)
                    self.used.add(str(spellings[name]))
                elif name in source.numbers:
                    raise missing_number(name)
        except UnreadableValue as error:
            return Broken(str(error)), {}
        if DESIRABLE in numbers and isinstance(document, Conversation) and fields and "completion" not in fields.parts:
            document = replace(document, trained=document.trained[-1:])  # a label is about the last answer alone
        return document, numbers

    def _document(self, record: Any) -> Document | Broken | Skipped:
        if isinstance(record, Broken):
            return record
        if not isinstance(record, Mapping):
            return (
                _text(record)
                if isinstance(record, str)
                else self._document_of_value({"field": record}, {"field": "value"})
            )
        if not record:
            return _EMPTY
        names = tuple(record)
        if names == self._plain[0] and isinstance(text := record[self._plain[1]], str):
            return _text(text)
        if (fields := self._fields_of(names)) is None:
            return missing_field(names, self._source)
        if "chosen" in fields.parts:  # a table that merges several shapes gives each row the others' fields, empty
            fields = self._fields_of(tuple(name for name in names if not is_absent(record[name]))) or fields
        elif fields.is_chat:
            filled = self._fields_of(tuple(name for name in names if not is_absent(record[name])))
            main = (name for part, name in fields.parts.items() if part in ("messages", "prompt"))
            fields = filled if filled and filled.is_chat and all(is_absent(record[name]) for name in main) else fields
        document = self._of_fields(record, fields)
        if isinstance(document, str) and "input_ids" not in fields.parts:
            self._plain = names, fields.parts.get("text", fields.parts.get("field"))
        return document

    def _of_fields(self, record: Mapping[Any, Any], fields: Fields) -> Document | Skipped:
        values = {part: record[name] for part, name in fields.parts.items()}
        is_text = "field" in values and not isinstance(values["field"], list | np.ndarray)
        for name in () if is_text else fields.untrainable:
            if not is_absent(record[name]):
                raise UnreadableValue(refusal(name))
        names = fields.parts | {"stated": "completion" in self._source.columns}
        if "chosen" in values and self._source.format == "pairs":
            document: Document | Skipped = read_pair(values, names, lambda: Turns(self.used, self.unused))
        else:
            document = self._conversation(values, names) if fields.is_chat else self._document_of_value(values, names)
        taken = {name for part, name in fields.parts.items() if part not in values and not is_absent(record[name])}
        self.used.update(map(str, taken))
        if len(self.unused) < 10 * _MOST_NAMES and not isinstance(document, Skipped):
            self.shapes.add(fields.shape)
            blank = {name for name in fields.parts.values() if is_absent(record[name])}
            self.unused.update(map(str, record.keys() - taken - blank - set(fields.untrainable)))
        return document

    def _conversation(self, values: dict[str, Any], names: Mapping[str, Any]) -> Conversation | Skipped:
        messages = values.get("messages")
        if isinstance(messages, str) and not is_absent(messages) and not messages.lstrip().startswith("["):
            raise UnreadableValue(f"the field {names['messages']} holds text and not messages; read it with `field`")
        return read_conversation(values, names, Turns(self.used, self.unused))

    def _document_of_value(self, values: dict[str, Any], names: Mapping[str, Any]) -> Document | Skipped:
        """Read a record's one value as text, token ids or messages, as the value itself tells.

        Ids beside a text count only if they are masked.
        """
        part = next(part for part in ("text", "field", "input_ids") if part in values)
        if part == "text" and not is_absent(values.get("input_ids")):
            rest = {key: value for key, value in values.items() if key != "text"}
            masked = self._document_of_value(rest, names)
            if isinstance(masked, MaskedTokens):
                for key in values.keys() - rest.keys() - {"text"}:
                    del values[key]
                return masked
        value = values.pop(part)
        if part == "input_ids" and isinstance(value, str) and value.lstrip().startswith("["):
            value = parsed(value, f"the list in the field {names[part]}")
        if not isinstance(value, list | np.ndarray):
            return _text(text_of(value))
        if len(value) == 0:
            return _EMPTY
        if isinstance(value[0], Mapping):
            values["messages"] = value
            return self._conversation(values, {**names, "messages": names[part]})
        lists = lists_beside(values, names)
        for key in lists:
            del values[key]
        return apply_masks(token_ids(value), lists, names) if lists else token_ids(value)


def _text(value: str) -> str | Skipped:
    return text_of(value) if value and not value.isspace() else _EMPTY
