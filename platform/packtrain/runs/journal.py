"""A JSON Lines file that grows while the run goes on, in a folder or in an object store."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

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
    """An object cannot be appended to, so there the file grows in a local copy that is uploaded now and then."""

    def __init__(self, location: Location) -> None:
        self._location, self._uploaded, self._upload_at = location, True, 0.0
        self._file: IO[bytes]
        if location.is_local:
            self._file = open(location.path, "a+b", buffering=0)  # noqa: SIM115
        else:
            self._file = tempfile.NamedTemporaryFile("a+b", buffering=0)  # noqa: SIM115
            with contextlib.suppress(FileNotFoundError):
                self._file.write(location.read())
        self.cut(lambda _: False)  # a line that a killed writer left half written

    def append(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]
        self._uploaded = False

    def cut(self, unwanted: Callable[[dict[str, Any]], bool]) -> None:
        """Take lines off the end while they are unwanted or broken."""
        size = os.fstat(self._file.fileno()).st_size
        lines = _backwards(lambda offset, length: os.pread(self._file.fileno(), length, offset), size)
        end = next((end for end, entry in lines if not unwanted(entry)), 0)
        self._uploaded &= end == size
        self._file.truncate(end)
        self._file.seek(end)

    def last(self) -> dict[str, Any] | None:
        return last_line(Location.of(self._file.name))

    def publish(self, durable: bool = False) -> None:
        """Let readers catch up if it is time; with `durable`, now, and safe from a power cut."""
        if self._location.is_local:
            if durable:
                os.fsync(self._file.fileno())
        elif not self._uploaded and (durable or time.monotonic() >= self._upload_at):
            started = time.monotonic()
            with open(self._file.name, "rb") as copy:
                self._location.write(copy.read())
            self._uploaded, self._upload_at = True, started + max(_UPLOAD_SECONDS, 20 * (time.monotonic() - started))

    def close(self) -> None:
        self._file.close()
