"""One reader a file format. A file's first bytes say more about it than its name."""

from __future__ import annotations

import csv
import io
from pathlib import PurePosixPath

import pyarrow as pa

from packtrain.data.readers.columnar import arrow_records, parquet_records
from packtrain.data.readers.json_text import json_records
from packtrain.data.readers.megatron import megatron_records
from packtrain.data.readers.plain import text_records
from packtrain.data.readers.tables import table_records
from packtrain.data.records import Broken, Records
from packtrain.encoding import MARK_ERRORS, detect_encoding
from packtrain.recipe.sections import Source
from packtrain.storage import Location

_COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab", ".psv")
WHOLE_FILES = (".md", ".rst", ".py", ".tex", ".html")
DATA_SUFFIXES = (*_JSON, *_TABLES, *WHOLE_FILES, ".txt", ".text", ".parquet", ".arrow", ".feather", ".idx")
_HEAD = 1 << 16


def suffix_of(name: str) -> str:
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in (".gz", ".gzip", ".zst", ".zstd") else path.suffix


def file_records(location: Location, source: Source) -> Records:
    row = 0
    try:
        for row, record in _records(location, source):
            yield row, record
    except (OSError, EOFError, pa.ArrowException, csv.Error) as error:
        yield row + 1, Broken(f"the file is damaged or cut short ({error}); copy or export it again", final=True)


def _records(location: Location, source: Source) -> Records:
    suffix = suffix_of(location.name)
    if suffix == ".idx":
        yield from megatron_records(location)
        return
    with location.open() as file:
        magic = file.read(8)
        file.seek(0)
        if (magic.startswith(b"PAR1") and suffix not in (".txt", *_TABLES)) or (suffix == ".parquet" and magic):
            yield from parquet_records(file, source)
            return
        if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            yield from arrow_records(file, source, stream=not magic.startswith(b"ARROW1"))
            return
        codec = next((name for mark, name in _COMPRESSED.items() if magic.startswith(mark)), None)
        stream = io.BufferedReader(pa.CompressedInputStream(file, codec) if codec else file, _HEAD)
        head = stream.peek(_HEAD)
        encoding = detect_encoding(head, source.encoding)
        start = head.decode(encoding, MARK_ERRORS).lstrip("\ufeff \t\r\n")
        foreign = next((kind for mark, kind in _FOREIGN.items() if head.startswith(mark)), None)
        if foreign or "\0\0\0" in start[:1024]:
            yield 1, Broken(f"the file is {foreign or 'binary'}; save it as JSON Lines, CSV, Parquet or text", True)
            return
        text = io.TextIOWrapper(stream, encoding, MARK_ERRORS)  # every kind of line end becomes \n
        looks_like_json = start.startswith(('{"', "[{", "{\n", "{\r", "[\n", "[\r")) and suffix not in WHOLE_FILES
        if source.document is None and (suffix in _JSON or looks_like_json):
            yield from json_records(text, source)
        elif source.document is None and suffix in _TABLES:
            yield from table_records(text, source)
        else:
            yield from text_records(text, source.document or ("file" if suffix in WHOLE_FILES else "line"))
