"""The lines that begin within a range of a file's bytes."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator

import pyarrow as pa

from packtrain.data.documents.readers.plain import Lines, numbered_lines
from packtrain.data.documents.records import Broken, LineCount, Records
from packtrain.text.encoding import MARK_ERRORS

_LOOK = 1 << 16
_BUFFER = 1 << 22


def _line_start(file: pa.NativeFile, at: int, limit: int) -> int:
    """Return the offset of the first line that starts at or after `at`, or `limit` if none starts before that."""
    for start in range(at - 1, limit, _LOOK) if at else ():
        if (found := file.read_at(_LOOK, start).find(b"\n")) >= 0:
            return min(start + found + 1, limit)
    return limit if at else 0


def records_in_range(file: pa.NativeFile, byte_range: tuple[int, int], parse: Callable[[Lines], Records]) -> Records:
    """Yield the records of the lines that begin within a byte range of a UTF-8 file.

    Lines are numbered from the range's start, and their count comes last.
    """
    count = 0

    def counted(lines: Lines) -> Iterator[tuple[int, str | Broken]]:
        nonlocal count
        for numbered in lines:
            count = numbered[0]
            yield numbered

    if (start := _line_start(file, *byte_range)) < byte_range[1]:
        stream = file.get_stream(start, _line_start(file, byte_range[1], file.size()) - start)
        text = io.TextIOWrapper(io.BufferedReader(pa.BufferedInputStream(stream, _BUFFER)), "utf-8", MARK_ERRORS)
        yield from parse(counted(numbered_lines(text)))
    yield count, LineCount()
