"""Lines of decoded text, and plain text files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

from packtrain.data.documents.records import MAX_RECORD, TOO_LARGE, Broken, Records
from packtrain.text.encoding import first_undecoded

UNDECODED = "the encoding is not UTF-8 or UTF-16; save the file as UTF-8, or set the source's `encoding` (cp1252, say)"


Lines = Iterator[tuple[int, str | Broken]]


def numbered_lines(text: IO[str], start: str = "") -> Lines:
    """Yield each line with its number, keeping the line's end. `start` is what has been read from `text` already."""
    *read, rest = start.split("\n")
    ready = (line + "\n" for line in read)
    number = 0
    while line := next(ready, None) or rest + text.readline(MAX_RECORD + 2):
        number += 1
        if number > len(read):
            rest = ""
        if len(line) > MAX_RECORD + 1:
            yield number, Broken(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_RECORD)
        elif first_undecoded(line) is not None:
            yield number, Broken(UNDECODED)
        else:  # files joined end to end have marks in the middle; DOS ends a file with ^Z
            yield number, line.lstrip("\ufeff").removesuffix("\x1a")


def text_records(lines: Lines, unit: str) -> Records:
    """Yield each line, paragraph or whole file as a document, less the white space at its end."""
    held: list[str] = []
    first = size = 0
    for number, line in lines:
        if isinstance(line, Broken):
            yield number, line
        elif unit == "line":
            if not line.isspace():
                yield number, line.rstrip()
        elif not line.isspace() or (unit == "file" and held):
            first, size = (first, size + len(line)) if held else (number, len(line))
            if size > MAX_RECORD:
                yield first, Broken(f"{TOO_LARGE}, or set the source's `document` to a smaller unit", final=True)
                return
            held.append(line)
        elif held:
            yield first, "".join(held).rstrip()
            held = []
    if held:
        yield first, "".join(held).rstrip()
