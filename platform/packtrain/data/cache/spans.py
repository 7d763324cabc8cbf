"""Spans: the files of a source, and the ranges of a large one. Each is read by itself, once, into a catalogue."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packtrain.data.cache.files import ENTRY, key_of
from packtrain.data.documents.sources import SourceFile

FORMAT_VERSION = 1
SPAN_BYTES = 1 << 25


@dataclass(frozen=True)
class Span:
    input: SourceFile
    file: int  # the input's number in its source
    reading: str  # a hash of all else that decides how it is read
    byte_range: tuple[int, int] | None = None
    chat: bool | None = None  # whether the source holds conversations, where its own first document must not decide

    @property
    def key(self) -> str:
        return key_of(self.input.digest, self.byte_range, self.chat, self.reading, FORMAT_VERSION)

    @property
    def size(self) -> int:
        return self.byte_range[1] - self.byte_range[0] if self.byte_range else self.input.size

    def ranges(self) -> list[Span]:
        size = self.input.size
        if size <= SPAN_BYTES or not self.input.may_have_ranges:
            return [self]
        bounds = [(start, min(start + SPAN_BYTES, size)) for start in range(0, size, SPAN_BYTES)]
        return [Span(self.input, self.file, self.reading, each) for each in bounds]


@dataclass
class Catalogue:
    """The list of the documents in one span.

    Rows count from the span's start where `lines` is set, and parts are numbered within the span.
    """

    chat: bool | None = None
    masked: bool = False
    lines: int = 0
    parts: list[tuple[str, int]] = field(default_factory=list)  # each one's key, and the bytes of a token in it
    skipped: dict[str, int] = field(default_factory=dict)
    first_broken: tuple[int, str] | None = None
    largest: tuple[int, int] = (0, 0)  # the largest id, and its row
    names: dict[str, list[Any]] = field(default_factory=dict)  # shapes, fields, notes and end tokens, for the report
    entries: list[np.ndarray] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # the keys of those that its records have

    def count(self, reason: str, records: int = 1) -> None:
        if records:
            self.skipped[reason] = self.skipped.get(reason, 0) + records

    def name(self, **found: Any) -> None:
        self.names |= {kind: sorted({*self.names.get(kind, ()), *each}) for kind, each in found.items()}

    def to_bytes(self) -> bytes:
        about = {key: value for key, value in vars(self).items() if key != "entries"} | {"version": FORMAT_VERSION}
        about = {key: value for key, value in about.items() if value or key != "images"}
        return b"".join([json.dumps(about).encode(), b"\n", *(block.tobytes() for block in self.entries)])

    @classmethod
    def from_bytes(cls, data: bytes) -> Catalogue:
        header, _, entries = data.partition(b"\n")
        about = {key: value for key, value in json.loads(header).items() if key != "version"}
        return cls(**about, entries=[np.frombuffer(entries, ENTRY)])
