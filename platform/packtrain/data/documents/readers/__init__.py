"""One reader a file format. A file's first bytes say more about it than its name."""

from __future__ import annotations

import csv
import functools
import io
from fractions import Fraction
from pathlib import PurePosixPath

import pyarrow as pa

from packtrain.data.documents.readers.columnar import arrow_records, parquet_records
from packtrain.data.documents.readers.json_text import is_json_lines, json_line_records, json_records
from packtrain.data.documents.readers.megatron import megatron_records
from packtrain.data.documents.readers.plain import numbered_lines, text_records
from packtrain.data.documents.readers.prose import AMBIGUOUS, unit_of_text
from packtrain.data.documents.readers.ranges import records_in_range
from packtrain.data.documents.readers.tables import table_records
from packtrain.data.documents.records import Broken, Records
from packtrain.recipe.data import Source
from packtrain.storage.location import Location
from packtrain.text.encoding import MARK_ERRORS, detect_encoding

_COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_MANY_ZEROS = (
    "the file has many zero bytes, as UTF-16 without a byte-order mark does; save it as UTF-8, or set the source's "
    "`encoding` (utf-16-le, say)"
)
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".tab", ".psv")
WHOLE_FILES = (".md", ".rst", ".py", ".tex", ".html")
DATA_SUFFIXES = (*_JSON, *_TABLES, *WHOLE_FILES, ".txt", ".text", ".parquet", ".arrow", ".feather", ".idx")
_HEAD = 1 << 16
_BUFFER = 1 << 21


def suffix_of(name: str) -> str:
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in (".gz", ".gzip", ".zst", ".zstd") else path.suffix


def may_have_ranges(name: str) -> bool:
    return name.lower().endswith((*_JSON, ".txt", ".text", ".parquet", ".idx"))


def file_records(
    location: Location, source: Source, size: int, byte_range: tuple[int, int] | None = None, by_line: bool = False
) -> Records:
    """Yield the records of a file, or of one range of its bytes.

    A file's ranges together give each of its records once. If it cannot be cut, the first range gives them all.

    With `by_line`, plain text has a document on each line whatever it looks like, unless the source says otherwise.
    """
    row = 0
    try:
        for row, record in _records(location, source, size, byte_range, by_line):
            yield row, record
    except (OSError, EOFError, pa.ArrowException, csv.Error) as error:
        yield row + 1, Broken(f"the file is damaged or cut short ({error}); copy or export it again", final=True)


def _records(
    location: Location, source: Source, size: int, byte_range: tuple[int, int] | None, by_line: bool
) -> Records:
    suffix = suffix_of(location.name)
    is_first = not (byte_range and byte_range[0])
    share = (Fraction(byte_range[0], size), Fraction(byte_range[1], size)) if byte_range else (Fraction(0), Fraction(1))
    if suffix == ".idx":
        yield from megatron_records(location, share)
        return
    with location.open() as file:
        magic = file.read(8)
        file.seek(0)
        if (magic.startswith(b"PAR1") and suffix not in (".txt", *_TABLES)) or (suffix == ".parquet" and magic):
            yield from parquet_records(file, source, share)
            return
        if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            yield from arrow_records(file, source, stream=not magic.startswith(b"ARROW1")) if is_first else ()
            return
        codec = next((name for mark, name in _COMPRESSED.items() if magic.startswith(mark)), None)
        raw = pa.BufferedInputStream(file, _BUFFER)  # Python's own would ask a store for 8 KiB at a time
        stream = io.BufferedReader(pa.CompressedInputStream(raw, codec) if codec else raw, _HEAD)
        head = stream.peek(_HEAD)
        encoding = detect_encoding(head, source.encoding)
        start = head.decode(encoding, MARK_ERRORS).lstrip("\ufeff \t\r\n")
        foreign = next((kind for mark, kind in _FOREIGN.items() if head.startswith(mark)), None)
        if foreign or "\0\0\0" in start[:1024]:
            yield 1, Broken(f"the file is {foreign or 'binary'}; save it as JSON Lines, CSV, Parquet or text", True)
            return
        if not source.encoding and start[:1024].count("\0") > max(1, len(start[:1024]) // 32):
            yield 1, Broken(_MANY_ZEROS, final=True)
            return
        text = io.TextIOWrapper(stream, encoding, MARK_ERRORS)  # every kind of line end becomes \n
        looks_like_json = start.startswith(('{"', "[{", "{\n", "{\r", "[\n", "[\r")) and suffix not in WHOLE_FILES
        is_json = source.document is None and (suffix in _JSON or looks_like_json)
        unit: str = source.document or ("file" if suffix in WHOLE_FILES else "line")
        if not (source.document or by_line or is_json or suffix in (*WHOLE_FILES, *_TABLES)):
            seen, doubt = unit_of_text(start)
            if seen is None:
                yield 1, Broken(AMBIGUOUS.format(doubt), final=True)
                return
            unit = seen
        if byte_range and not codec and encoding in ("utf-8", "utf-8-sig") and unit == "line":
            if not is_json or is_json_lines(text):
                as_json = functools.partial(json_line_records, source=source)
                yield from records_in_range(file, byte_range, as_json if is_json else lambda it: text_records(it, unit))
            elif is_first:
                yield from _records(location, source, size, None, by_line)
            return
        if not is_first:
            return
        if is_json:
            yield from json_records(text, source)
        elif source.document is None and suffix in _TABLES:
            yield from table_records(text, source)
        else:
            yield from text_records(numbered_lines(text), unit)
