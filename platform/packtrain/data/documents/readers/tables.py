"""CSV and its relatives. Every cell is text; the header is the first row that names the field."""

from __future__ import annotations

import contextlib
import csv
import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from packtrain.data.documents.readers.plain import numbered_lines
from packtrain.data.documents.records import MAX_RECORD, Broken, Records, fold
from packtrain.data.documents.shapes.fields import TASK_PROMPTS, choose_fields, missing_field
from packtrain.recipe.data import Source
from packtrain.recipe.evaluation import TaskSource

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_HEADER_LINES = 50


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    padded: bool  # a space follows each separator


def table_records(text: IO[str], source: Source) -> Records:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    lines = numbered_lines(text)
    top = list(itertools.islice(lines, _HEADER_LINES))
    rows = [(number, line) for number, line in top if isinstance(line, str) and line.strip()]
    header = _mmlu_header(top) if isinstance(source, TaskSource) and not any(source.columns.values()) else None
    header = header or _find_header(rows, source)
    if header is not None:
        yield from _rows(itertools.chain(top[header.line :], lines), header)
    elif broken := [(number, line) for number, line in top if isinstance(line, Broken)]:
        yield broken[0][0], Broken(broken[0][1].problem, final=True)
    elif rows:
        number, names = max(
            ((n, _cells(line, s)) for n, line in rows[:5] for s in _SEPARATORS), key=lambda r: len(r[1])
        )
        yield number, Broken(missing_field(names, source).problem, final=True)


def _mmlu_header(top: list[tuple[int, str | Broken]]) -> _Header | None:
    """Return a header for a table in MMLU's form, or None if it has another form.

    MMLU's files have no header: a row is a question, the choices and the answer's letter. A title has fewer cells.
    """
    lines = [line if isinstance(line, str) else "\n" for _, line in top]
    for separator in _SEPARATORS:
        reader, skipped = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
        with contextlib.suppress(csv.Error, StopIteration):
            while sum(map(bool, row := list(map(str.strip, next(reader))))) < 3:
                skipped = reader.line_num
            *first, answer = row[: max(n for n, cell in enumerate(row) if cell) + 1]
            letters = list(string.ascii_uppercase[: len(first) - 1])
            is_a_header = "answer" in map(fold, first) and not {*map(fold, first)}.isdisjoint(TASK_PROMPTS)
            if len(letters) >= 2 and answer.upper() in letters and not is_a_header:
                padded = lines[reader.line_num - 1].rstrip(f"{separator}\r\n ").endswith(f"{separator} {answer}")
                return _Header(skipped, ["question", *letters, "answer"], separator, padded)
    return None


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(rows: list[tuple[int, str]], source: Source) -> _Header | None:
    candidates = []
    for number, line in rows:
        fitting = [(cells, s) for s in _SEPARATORS if choose_fields(cells := _cells(line, s), source)]
        if fitting:
            names, separator = max(fitting, key=lambda fit: len(fit[0]))
            padded = len(names) > 1 and line.count(f"{separator} ") == len(names) - 1
            candidates.append(_Header(number, names, separator if len(names) > 1 else _NO_SEPARATOR, padded))
    # A title can be the field's name too; then a row just below it names more columns.
    near = [header for header in candidates if header.line <= candidates[0].line + 3]
    return next((header for header in near if sum(map(bool, header.names)) > 1), candidates[0] if near else None)


def _rows(lines: Iterator[tuple[int, str | Broken]], header: _Header) -> Records:
    taken: list[tuple[int, str | Broken]] = []  # the lines of the row in hand

    def feed() -> Iterator[str]:
        for number, line in lines:
            taken.append((number, line))
            yield line if isinstance(line, str) else "\n"

    reader = csv.reader(feed(), delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    width = len(header.names)
    folded = [fold(name) for name in header.names]
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            number, line = taken[0]
            if len(taken) > 1 or header.separator not in ("\t", _NO_SEPARATOR) or "end of data" in str(error):
                problem = f"a quote is out of place or never closed ({error}); quote the cell and double its quotes"
                yield number, Broken(problem, final=len(taken) > 1)
                continue
            cells = str(line).removesuffix("\n").split(header.separator)  # a TSV file that never quotes
        number = taken[0][0]
        if broken := [(at, line) for at, line in taken if isinstance(line, Broken)]:
            yield broken[0]
        elif any(cell.strip() for cell in cells[width:]):
            problem = f"the row has {len(cells)} cells but the header has {width}"
            yield number, Broken(f"{problem}; quote the cells that hold {header.separator!r}")
        elif any(cell.strip() for cell in cells) and (width == 1 or [fold(cell) for cell in cells] != folded):
            yield number, dict(itertools.zip_longest(header.names, cells[:width]))
