"""A file that grows at its end, also where nothing can be appended to.

In a folder it is one plain file. In an object store it is that too until it passes a mebibyte. From then on the rest
lies in segments of that size, under `NAME.segments/`, beside an index of the sizes. So storing what was added, and
reading the end, cost the same however long the file is. A folder that was copied from a store keeps that form.
"""

from __future__ import annotations

import contextlib
import os
from typing import Protocol

from packtrain.storage.location import Location

FORMAT_VERSION = 1
SEGMENT_BYTES = 1 << 20


class StoredBytes:
    """A growing file's bytes, as they were stored when this object was made."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.folder = Location(f"{location.path}.segments", location.query)
        index = (self.folder / "index.json").read_json()
        self.is_segmented = index is not None
        self.size: int = index["size"] if index else location.size() or 0
        self.first: int = index["first"] if index else self.size
        self.step = index["segment"] if index else SEGMENT_BYTES

    def segment(self, number: int) -> Location:
        return self.folder / f"{number:08d}"

    def read(self, offset: int, length: int) -> bytes:
        """Read a range of the file. The result is short where a rollback has just cut the file."""
        pieces = []
        end = min(offset + length, self.size)
        with contextlib.suppress(FileNotFoundError):
            while offset < end:
                number, at = divmod(offset - self.first, self.step)
                wanted = min(end - offset, self.first - offset if number < 0 else self.step - at)
                pieces.append(
                    self.location.read(offset, wanted) if number < 0 else self.segment(number).read(at, wanted)
                )
                if len(pieces[-1]) < wanted:
                    break
                offset += wanted
        return b"".join(pieces)


class GrowingFile(Protocol):
    """A file that can be appended to and cut. Each call is safe to repeat after an error."""

    size: int
    is_stored: bool  # whether readers see all of it

    def read(self, offset: int, length: int) -> bytes: ...

    def append(self, data: bytes) -> None: ...

    def truncate(self, size: int) -> None: ...

    def store(self) -> None: ...

    def close(self) -> None: ...


def open_growing(location: Location) -> GrowingFile:
    contents = StoredBytes(location)
    return _Plain(location) if location.is_local and not contents.is_segmented else _Segmented(contents)


class _Plain:
    is_stored = True

    def __init__(self, location: Location) -> None:
        self._location, self._file = location, open(location.path, "a+b", buffering=0)  # noqa: SIM115
        self.size = os.fstat(self._file.fileno()).st_size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)

    def append(self, data: bytes) -> None:
        self._location.check_writable()
        if os.fstat(self._file.fileno()).st_size > self.size:  # an earlier attempt got part of the way
            self._file.truncate(self.size)
        rest = data
        while rest:
            rest = rest[self._file.write(rest) :]
        self.size += len(data)

    def truncate(self, size: int) -> None:
        self._location.check_writable()
        self._file.truncate(size)
        self.size = size

    def store(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class _Segmented:
    """A growing file that is stored as a series of objects.

    It holds the last object in memory, with whatever has not been stored yet.
    """

    def __init__(self, stored: StoredBytes) -> None:
        self._stored = stored
        self.size = stored.size
        self.is_stored = True
        self._load_tail(stored.size)

    def _load_tail(self, size: int) -> None:
        stored = self._stored
        first = min(stored.first, size)
        start = 0 if size == first < stored.step else size - (size - first) % stored.step
        self._tail = bytearray(stored.read(start, size - start))
        self._start = start
        self._first = None if size == first < stored.step else first  # None while the tail is the first object

    def read(self, offset: int, length: int) -> bytes:
        earlier = self._stored.read(offset, min(length, self._start - offset)) if offset < self._start else b""
        return earlier + self._tail[max(offset - self._start, 0) : max(offset + length - self._start, 0)]

    def append(self, data: bytes) -> None:
        self._tail += data
        self.size = self.size + len(data)
        self.is_stored = False

    def truncate(self, size: int) -> None:
        if size < self._start:
            self._load_tail(size)
        del self._tail[size - self._start :]
        self.size, self.is_stored = size, self.is_stored and size == self.size

    def store(self) -> None:
        """Upload what is not stored yet. The index comes last, so that it never names more than there is."""
        stored = self._stored
        step = self._stored.step
        if self.is_stored:
            return
        first = self.size if self._first is None else self._first
        if self._first is None:
            stored.location.write(bytes(self._tail))
        for at in range(0, len(self._tail), step) if self._first is not None else ():
            stored.segment((self._start + at - first) // step).write(bytes(self._tail[at : at + step]))
        if stored.is_segmented or self._first is not None:
            index = {"version": FORMAT_VERSION, "first": first, "segment": step, "size": self.size}
            (stored.folder / "index.json").write_json(index)
            stored.is_segmented = True
        for number in range(-((first - self.size) // step), -((stored.first - stored.size) // step)):  # rolled back
            stored.segment(number).remove()
        stored.first = first
        stored.size = self.size
        self.is_stored = True
        if self._first is not None or self.size >= step:
            start = self.size - (self.size - first) % step
            self._first = first
            self._tail = self._tail[start - self._start :]
            self._start = start

    def close(self) -> None:
        pass
