"""A JSON Lines file that grows while the run goes on, in a folder or in an object store."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from packtrain.runs.records.growing_file import StoredBytes, open_growing
from packtrain.runs.records.writer import Writer
from packtrain.storage.location import Location

_UPLOAD_SECONDS = 10.0
_PATIENCE_SECONDS = 300.0
_BLOCK = 1 << 23


def read_lines(location: Location, offset: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each whole line from `offset` on, parsed, with the offset after it."""
    contents = StoredBytes(location)
    rest = b""
    while block := contents.read(offset + len(rest), _BLOCK):
        *lines, rest = (rest + block).split(b"\n")
        for line in lines:
            offset += len(line) + 1
            with contextlib.suppress(ValueError):
                yield offset, json.loads(line)


def records_from(location: Location, first: int) -> Iterator[dict[str, Any]]:
    """Yield the records of this iteration and later ones.

    The first is sought from the end of the file, in steps that grow and then shrink.
    """
    contents = StoredBytes(location)
    step = _BLOCK >> 7
    low, high = 0, contents.size if first > 1 else 0  # the line sought begins in between
    while high - low > _BLOCK >> 7:
        middle = max(high - step, (low + high) // 2)
        end, record = next(_backwards(contents.read, middle), (0, {"iteration": 0}))
        if record["iteration"] >= first:
            high = end
            step = 4 * step
        elif end > low:
            low = end
        else:  # within one long line
            break
    return (record for _, record in read_lines(location, low) if record["iteration"] >= first)


def _backwards(read: Callable[[int, int], bytes], size: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each whole line from the last to the first, parsed, with the offset after it."""
    start = size
    held = b""
    while held or start:
        cut = held.rfind(b"\n", 0, -1) + 1
        if not cut and start:
            step = min(start, max(_BLOCK >> 7, len(held)))
            block = read(start - step, step)
            if len(block) < step:  # a rollback has just cut the file
                return
            start = start - step
            held = block + held
            continue
        end = start + len(held)
        line = held[cut:]
        held = held[:cut]
        with contextlib.suppress(ValueError):
            if line.endswith(b"\n"):
                yield end, json.loads(line)


def newest_first(location: Location) -> Iterator[dict[str, Any]]:
    contents = StoredBytes(location)
    return (entry for _, entry in _backwards(contents.read, contents.size))


def last_lines(location: Location, count: int) -> list[dict[str, Any]]:
    return list(itertools.islice(newest_first(location), count))[::-1]


def last_line(location: Location) -> dict[str, Any] | None:
    return next(newest_first(location), None)


class Journal:
    """A JSON Lines file that is written in the background.

    Appending, cutting and publishing only queue their work on `writer`, and so never wait for the storage.

    The journal `ahead` is stored first whenever this one is, so that readers never find it behind.
    """

    def __init__(self, location: Location, writer: Writer, ahead: Journal | None = None) -> None:
        self._file = open_growing(location)
        self._writer = writer
        self._ahead = ahead
        self._queued_bytes = self._written_bytes = 0
        self._stored_at = -math.inf
        self._store_is_queued = False
        self._cuts = 0
        # Each of these is a line that was appended, with the number of cuts that had been asked for by then.
        self._last_written: tuple[int, dict[str, Any]] | None = None
        self._last_stored: tuple[int, dict[str, Any]] | None = None
        self._cut(lambda _: False)  # a line that a killed writer left half written
        self.last_at_opening = next((entry for _, entry in _backwards(self._file.read, self._file.size)), None)

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    @property
    def last_stored(self) -> dict[str, Any] | None:
        """The last line that was appended since the last cut and that would outlast this machine, if there is one."""
        stored = self._last_stored
        return stored[1] if stored and stored[0] == self._cuts else None

    def append(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry).encode() + b"\n"
        self._queued_bytes += len(line)
        self._writer.submit(functools.partial(self._append, line, (self._cuts, entry)))

    def cut(self, unwanted: Callable[[dict[str, Any]], bool]) -> None:
        """Take lines off the end while they are unwanted or broken."""
        self._cuts += 1
        self._writer.submit(lambda: self._cut(unwanted))

    def publish(self, durable: bool = False) -> None:
        """Queue a write to the storage if it is time, so that readers catch up.

        With `durable` it is always queued, so the lines are safe from a power cut before any later task runs.
        """
        is_time = not self._store_is_queued and time.monotonic() - self._stored_at > _UPLOAD_SECONDS
        if durable or (is_time and (self._last_written is not self._last_stored or not self._file.is_stored)):
            self._store_is_queued = True
            self._writer.submit(self.store)

    def _append(self, line: bytes, entry: tuple[int, dict[str, Any]]) -> None:
        self._file.append(line)
        self._last_written = entry
        self._written_bytes += len(line)

    def _cut(self, unwanted: Callable[[dict[str, Any]], bool]) -> None:
        lines = _backwards(self._file.read, self._file.size)
        self._file.truncate(next((end for end, entry in lines if not unwanted(entry)), 0))

    def store(self) -> None:
        """Write the lines to the storage now. It blocks, so only the writer's thread may call it."""
        if self._ahead:
            self._ahead.store()
        self._file.store()
        self._last_stored = self._last_written
        self._stored_at = time.monotonic()
        self._store_is_queued = False

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def open_journals(*files: Location) -> Iterator[list[Journal]]:
    """Open journals for a change that is made while no driver records. Leaving the block waits for their writes."""
    writer = Writer()
    journals = [Journal(file, writer) for file in files]
    try:
        yield journals
        if not writer.drain(_PATIENCE_SECONDS):
            raise writer.last_transient or TimeoutError("it does not answer")
    finally:
        writer.close()
    for journal in journals:
        journal.close()
