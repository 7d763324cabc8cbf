"""A JSON Lines file that grows while the run goes on, in a folder or in an object store."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from packtrain.runs.writer import Writer
from packtrain.storage import Location

_UPLOAD_SECONDS = 10.0
_BLOCK = 1 << 23


def read_lines(location: Location, offset: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole line from `offset` on, with the offset after it."""
    rest = b""
    with contextlib.suppress(FileNotFoundError):
        while block := location.read(offset + len(rest), _BLOCK):
            *lines, rest = (rest + block).split(b"\n")
            for line in lines:
                offset += len(line) + 1
                with contextlib.suppress(ValueError):
                    yield offset, json.loads(line)


def _backwards(read: Callable[[int, int], bytes], size: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole line from the last to the first, with the offset after it."""
    start, held = size, b""
    while held or start:
        cut = held.rfind(b"\n", 0, -1) + 1
        if not cut and start:
            step = min(start, max(_BLOCK >> 7, len(held)))
            if len(block := read(start - step, step)) < step:  # a rollback has just cut the file
                return
            start, held = start - step, block + held
            continue
        end, line, held = start + len(held), held[cut:], held[:cut]
        with contextlib.suppress(ValueError):
            if line.endswith(b"\n"):
                yield end, json.loads(line)


def newest_first(location: Location) -> Iterator[dict[str, Any]]:
    return (entry for _, entry in _backwards(location.read, location.size() or 0))


def last_lines(location: Location, count: int) -> list[dict[str, Any]]:
    return list(itertools.islice(newest_first(location), count))[::-1]


def last_line(location: Location) -> dict[str, Any] | None:
    return next(newest_first(location), None)


class Journal:
    """Appending, cutting and publishing only queue their work on `writer`, and so never wait for the storage.

    An object cannot be appended to, so there the file grows in a local copy that is uploaded now and then.
    """

    def __init__(self, location: Location, writer: Writer) -> None:
        self._location, self._writer, self._uploaded, self._upload_at = location, writer, True, 0.0
        self._queued_bytes = self._written_bytes = self._size = 0
        self._file: IO[bytes]
        if location.is_local:
            self._file = open(location.path, "a+b", buffering=0)  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
            with contextlib.suppress(FileNotFoundError):
                self._file.write(location.read())
        self._cut(lambda _: False)  # a line that a killed writer left half written
        self.last_at_opening = last_line(Location.of_open(self._file))

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    def append(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry).encode() + b"\n"
        self._queued_bytes += len(line)
        self._writer.submit(lambda: self._append(line))

    def cut(self, unwanted: Callable[[dict[str, Any]], bool]) -> None:
        """Take lines off the end while they are unwanted or broken."""
        self._writer.submit(lambda: self._cut(unwanted))

    def publish(self, durable: bool = False) -> None:
        """Let readers catch up if it is time; with `durable`, before any later task, and safe from a power cut."""
        if durable or (not self._uploaded and time.monotonic() >= self._upload_at):
            self._upload_at = math.inf  # until this one is done
            self._writer.submit(self.store)

    def _append(self, line: bytes) -> None:
        if self._location.is_local:
            self._location.check_writable()
        if os.fstat(self._file.fileno()).st_size > self._size:  # an earlier attempt got part of the way
            self._file.truncate(self._size)
        rest = line
        self._file.seek(self._size)  # a temporary file does not append by itself
        while rest:
            rest = rest[self._file.write(rest) :]
        self._size, self._written_bytes = self._size + len(line), self._written_bytes + len(line)
        self._uploaded = self._location.is_local

    def _cut(self, unwanted: Callable[[dict[str, Any]], bool]) -> None:
        if self._location.is_local:
            self._location.check_writable()
        size = os.fstat(self._file.fileno()).st_size
        lines = _backwards(lambda offset, length: os.pread(self._file.fileno(), length, offset), size)
        self._size = next((end for end, entry in lines if not unwanted(entry)), 0)
        self._uploaded &= self._size == size or self._location.is_local
        self._file.truncate(self._size)

    def store(self) -> None:
        """At once, so only on the writer's thread."""
        self._upload_at = time.monotonic() + _UPLOAD_SECONDS if self._uploaded else math.inf
        if self._location.is_local:
            os.fsync(self._file.fileno())
        elif not self._uploaded:
            started = time.monotonic()
            Location.of_open(self._file).copy_to(self._location)
            spent = min(time.monotonic() - started, _UPLOAD_SECONDS)  # an outage says nothing of an upload's cost
            self._uploaded, self._upload_at = True, started + max(_UPLOAD_SECONDS, 20 * spent)

    def close(self) -> None:
        self._file.close()
