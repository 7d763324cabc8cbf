"""Reading spans into parts and catalogues. It runs on the driver, or as a task on any node."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from packtrain.data.cache import parts
from packtrain.data.cache.access import Cache
from packtrain.data.cache.files import ENTRY, TOKENS_START
from packtrain.data.cache.image_store import ImageImporter
from packtrain.data.cache.processes import TokenizingProcesses
from packtrain.data.cache.spans import Catalogue, Span
from packtrain.data.documents.image_fields import STRAY_MARKER, has_a_stray_marker
from packtrain.data.documents.records import Broken, Conversation, LineCount, MaskedTokens, Pair, Skipped
from packtrain.data.documents.shapes.interpreter import Interpreter
from packtrain.data.documents.tokenize import TokenizedPart, tokenize
from packtrain.data.documents.tokenizer import Codec
from packtrain.errors import InputError
from packtrain.recipe.data import Source

_WORTH_PROCESSES = 2 * parts.PART_BYTES  # bytes to read
_MOST_PROCESSES = 8  # the one thread that reads the records cannot keep more of them busy

ReportBytesRead = Callable[[int], None]  # called with the bytes of each piece of work


@dataclass(frozen=True)
class UnreadableRecord:
    """The record that ended a reading. Every span before its own has been stored."""

    span: str
    row: int
    broken: Broken


class _Stop(Exception):
    pass


@dataclass(frozen=True)
class Reading:
    """How a source is read."""

    source: Source
    codec: Codec
    skip_broken: bool
    source_bytes: int


class Tokenizing:
    """Tokenises on this machine while the next part is read: on threads, or for many conversations in processes."""

    fills_the_store = False

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2)
        self._processes: TokenizingProcesses | None = None
        self._has_conversations = False

    def capacity(self) -> int:
        """The number of parts to keep in flight."""
        return self._processes.count + 1 if self._processes and self._has_conversations else 2

    def submit(self, reading: Reading, batch: parts.PartDocuments) -> Future[TokenizedPart]:
        self._has_conversations = isinstance(batch.documents[0], Conversation | Pair)
        if self._processes and self._has_conversations:
            return self._processes.submit(reading.codec, batch.documents, batch.numbers)
        return self._threads.submit(tokenize, reading.codec, batch.documents, batch.numbers)

    def read(
        self, reading: Reading, spans: Sequence[Span], cache: Cache, done: ReportBytesRead
    ) -> UnreadableRecord | None:
        if sum(span.size for span in spans) > _WORTH_PROCESSES and (cores := len(os.sched_getaffinity(0))) > 1:
            self._processes = TokenizingProcesses(min(cores, _MOST_PROCESSES))
        try:
            return SpanReader(reading, cache, self, done).read(spans)
        finally:
            if self._processes:
                self._processes.close()
            self._processes = None


@dataclass
class _Pending:
    batch: parts.PartDocuments = field(default_factory=parts.PartDocuments)
    spans: list[int] = field(default_factory=list)  # of each document
    rows: list[int] = field(default_factory=list)
    completes: int = 0  # how many spans have no later document


class SpanReader:
    def __init__(
        self, reading: Reading, cache: Cache, tokenizing: Tokenizing, done: ReportBytesRead = lambda _: None
    ) -> None:
        self._reading = reading
        self._cache = cache
        self._tokenizing = tokenizing
        self._done = done
        self._spans: Sequence[Span] = ()
        self._catalogues: dict[int, Catalogue] = {}
        self._stored = 0
        self._unreadable: tuple[int, int, Broken] | None = None

    def first_part(self, spans: Sequence[Span]) -> str | None:
        """Return the key of the spans' first part, which is found without tokenising it."""
        self._spans = spans
        return next((each.batch.key(self._reading.codec) for each in self._batches() if each.rows), None)

    def read(self, spans: Sequence[Span]) -> UnreadableRecord | None:
        self._spans = spans
        waiting: deque[tuple[_Pending, str, Future[TokenizedPart] | parts.Stored | None]] = deque()
        try:
            for pending in self._batches():
                key = pending.batch.key(self._reading.codec)
                job = pending.rows and parts.find_part(self._cache, key)
                if job is None:
                    waiting.append((pending, key, self._tokenizing.submit(self._reading, pending.batch)))
                else:
                    waiting.append((pending, key, job or None))
                pending.batch = parts.PartDocuments(size=pending.batch.size)
                while len(waiting) > self._tokenizing.capacity():
                    self._finish(*waiting.popleft())
            for each in waiting:
                self._finish(*each)
        except _Stop:
            pass
        return self._unreadable and UnreadableRecord(spans[self._unreadable[0]].key, *self._unreadable[1:])

    def _passes_over(self, number: int, row: int, broken: Broken) -> bool:
        if broken.final or not self._reading.skip_broken:
            self._unreadable = number, row, broken
            return False
        catalogue = self._catalogues[number]
        catalogue.count("broken")
        catalogue.first_broken = min(catalogue.first_broken or (row, broken.problem), (row, broken.problem))
        return True

    def _batches(self) -> Iterator[_Pending]:
        pending = _Pending()
        codec = self._reading.codec
        chat = None
        source = self._reading.source
        importer = ImageImporter(self._cache, codec.images.most_pixels) if codec.images else None
        minds_markers = importer is not None or source.passes_over_images
        bos = None if codec.added_bos is None else codec.tokenizer.id_to_token(codec.added_bos)
        for number, span in enumerate(self._spans):
            # A large span starts a part of its own, so that its parts survive changes to other files.
            if pending.rows and (span.size > parts.PART_BYTES // 4 or span.byte_range):
                yield pending
                pending = _Pending(completes=number)
            catalogue = self._catalogues[number] = Catalogue(span.chat)
            interpret = Interpreter(source)
            read = (
                importer.reader(interpret, source, span.input, catalogue.images) if importer else interpret.with_numbers
            )
            for row, record in span.input.records(span.byte_range) if span.byte_range else span.input.records():
                if isinstance(record, LineCount):
                    catalogue.lines = row
                    continue
                document, numbers = read(record)
                if isinstance(document, Skipped):
                    catalogue.count(document.reason)
                    continue
                is_chat = isinstance(document, Conversation)
                if not isinstance(document, Broken) and catalogue.chat not in (None, is_chat):
                    document = Broken("this source mixes text and chat; make two sources of it")
                if isinstance(document, Broken):
                    if self._passes_over(number, row, document):
                        continue
                    yield pending
                    return
                if pending.rows and (pending.batch.size >= parts.PART_BYTES or chat != is_chat):
                    yield pending
                    pending = _Pending(completes=number)
                catalogue.chat = chat = is_chat
                catalogue.masked |= isinstance(document, MaskedTokens)
                if minds_markers and has_a_stray_marker(document):
                    catalogue.name(notes=[STRAY_MARKER])
                if isinstance(document, str):
                    document = codec.without_space_after_the_end(document)
                pending.batch.add(document, bos, codec, numbers)
                pending.spans.append(number)
                pending.rows.append(row)
            catalogue.name(shapes=interpret.shapes, used_fields=interpret.used, unused_fields=interpret.unused)
            pending.completes = number + 1
        yield pending

    def _finish(self, pending: _Pending, key: str, job: Future[TokenizedPart] | parts.Stored | None) -> None:
        completes = pending.completes
        stops = False
        if job is not None:
            stored = parts.store_part(self._cache, key, job.result()) if isinstance(job, Future) else job
            for index, problem in sorted(stored.findings.problems.items()):
                if stops := not self._passes_over(pending.spans[index], pending.rows[index], Broken(problem)):
                    completes = pending.spans[index]
                    break
            self._enter(pending, key, stored)
        for number in range(self._stored, completes):
            span = self._spans[number]
            catalogue = self._catalogues.pop(number)
            if span.input.has_changed():
                name = span.input.name
                raise InputError(f"{name} changed while it was being read; run the command again once it is whole")
            self._cache.put(f"spans/{span.key}", catalogue.to_bytes())
        self._stored = max(self._stored, completes)
        self._done(pending.batch.size)
        if stops:
            raise _Stop

    def _enter(self, pending: _Pending, key: str, stored: parts.Stored) -> None:
        """Add the part's documents to their spans' catalogues."""
        summaries = stored.summaries
        findings = stored.findings
        records = np.arange(len(summaries)) if findings.records is None else np.array(findings.records)
        entries = np.zeros(len(summaries), ENTRY)
        owners = np.array(pending.spans)[records]
        entries["key"], entries["row"] = summaries["hash"], np.array(pending.rows)[records]
        entries["length"] = summaries["length"]
        entries["first_target"] = summaries["first_target"]
        entries["offset"] = summaries["length"].cumsum() - summaries["length"]
        width = (stored.size - TOKENS_START) // max(int(summaries["length"].sum()), 1)
        numbers, starts = np.unique(owners, return_index=True)
        for number, span_entries in zip(numbers.tolist(), map(slice, starts, [*starts[1:], None]), strict=True):
            catalogue = self._catalogues[number]
            useful = summaries["first_target"][span_entries] > 0
            entries["part"][span_entries] = len(catalogue.parts)
            catalogue.parts.append((key, width))
            catalogue.entries.append(entries[span_entries][useful])
            catalogue.name(notes=findings.notes, end_tokens=findings.end_tokens)
            top = span_entries.start + int(summaries["largest"][span_entries].argmax())
            catalogue.largest = max(catalogue.largest, (int(summaries["largest"][top]), int(entries["row"][top])))
            broken = sum(pending.spans[index] == number for index in findings.problems)
            catalogue.count("nothing to train", int((~useful).sum()) - broken)
