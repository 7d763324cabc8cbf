"""JSON Lines, arrays and indented objects, under any name, a record at a time.

Each record is parsed alone, so a column may change its type from row to row. The Arrow reader behind
`datasets` refuses that, and reads text that looks like a date as one.
"""

from __future__ import annotations

import json
import re
from typing import IO, Any

from packtrain.data.documents.readers.plain import UNDECODED, Lines, numbered_lines
from packtrain.data.documents.records import MAX_RECORD, TOO_LARGE, Broken, Records, WrittenNumber, fold
from packtrain.data.documents.shapes.fields import choose_fields
from packtrain.recipe.data import Source
from packtrain.text.encoding import first_undecoded

_READ = 1 << 20
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, parse_constant=lambda _: None, strict=False)


def json_records(text: IO[str], source: Source) -> Records:
    start = text.read(_READ)
    if _is_one_a_line(start):
        return json_line_records(numbered_lines(text, start), source)
    return _unwrapped(_Stream(text, start).values(), source)


def is_json_lines(text: IO[str]) -> bool:
    return _is_one_a_line(text.read(_READ))


def json_line_records(lines: Lines, source: Source) -> Records:
    return _unwrapped(_lines(lines), source)


def _unwrapped(values: Records, source: Source) -> Records:
    for line, value in values:
        # {"data": [...]}: an object with nothing to read but one list of records.
        if isinstance(value, dict) and len(lists := [each for each in value.values() if _holds_records(each)]) == 1:
            inner = lists[0]
            if choose_fields(value, source) is None and choose_fields(inner[0], source) is not None:
                yield from ((line, record) for record in inner)
                continue
        yield line, value


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not _is_message(value[0])


def _is_message(value: Any) -> bool:
    keys = {fold(key) for key in value} if isinstance(value, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def _is_one_a_line(start: str) -> bool:
    start = start.lstrip("\ufeff \t\n")
    first, _, rest = start.partition("\n")
    try:
        if start.startswith("["):  # an array, unless it is itself a record: token ids or a conversation
            element = _DECODER.raw_decode(start[1:].lstrip())[0]
            return (type(element) is int or _is_message(element)) and first.rstrip().endswith("]")
        return _DECODER.raw_decode(start)[1] <= len(first)
    except (ValueError, RecursionError):
        return not start.startswith("[") and first.strip() != "{" and not rest.lstrip().startswith('"')


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}); repair it"
    return "the JSON is nested too deeply or has too long a number; repair it"


def _lines(lines: Lines) -> Records:
    for number, line in lines:
        if isinstance(line, Broken):
            yield number, line
        elif line and not line.isspace():
            try:
                record = _DECODER.decode(line.rstrip().removesuffix(","))
            except (ValueError, RecursionError) as error:
                record = Broken(_problem(error))
            yield number, record


class _Stream:
    """Reads JSON values that may span lines: the elements of top-level arrays, and top-level objects."""

    def __init__(self, text: IO[str], start: str) -> None:
        self.text = text
        self.buffer = start
        self.at = 0
        self.line = 1

    def values(self) -> Records:
        inside = False
        while character := self._peek():
            if character == "," or character == ("]" if inside else "["):
                inside ^= character != ","
                self._advance(self.at + 1)
                continue
            line, value = self._value()
            yield line, value
            if isinstance(value, Broken) and value.final:
                return
        if inside:
            yield self.line, Broken("the JSON array is never closed; the file is cut short", final=True)

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        more = self.text.read(max(_READ, len(self.buffer) - self.at))
        self.buffer = self.buffer[self.at :] + more
        self.at = 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self.buffer, self.at)
            self._advance(space.end() if space else self.at)
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
            except (ValueError, RecursionError) as error:
                where = getattr(error, "pos", self.at)
                line = self.line + self.buffer.count("\n", self.at, where)
                cut = "Unterminated" in str(error) or where > len(self.buffer) - 16
                if cut and len(self.buffer) - self.at > MAX_RECORD:
                    return self.line, Broken(TOO_LARGE, final=True)
                if not cut or not self._read_more():
                    return line, Broken(_problem(error), final=True)
                continue
            if end == len(self.buffer) and self.buffer[-1].isdigit() and self._read_more():
                continue
            line = self.line
            start = self.at
            self._advance(min(end, len(self.buffer)))
            if (bad := first_undecoded(self.buffer[start:end])) is not None:
                return line + self.buffer.count("\n", start, start + bad), Broken(UNDECODED)
            return line, value
