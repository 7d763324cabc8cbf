"""Writing a shard, and reading any slice of a state from the shards that hold it."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from packtrain.checkpoint.digest import digest_of_slice
from packtrain.checkpoint.state import DamagedState, Piece, SavedState, Shard, family_of, shard_header
from packtrain.storage.location import LARGEST_OBJECT, Location, make_room_for_open_files
from packtrain.storage.retries import retrying
from packtrain_models.boxes import Box

_CACHED_READS = 6
_SMALL_BYTES = 1 << 22  # a piece up to this size is read whole, with all of its kinds and layers
ReadAt = Callable[[str, int, int], bytes]  # a shard's location, an offset and a length
ReadValues = Callable[[int, str], bytes | memoryview]  # a slice's number, and a kind


def write_shard(shard: Shard, values: ReadValues, file: Location) -> Shard:
    """Write a shard's values to the file, and return the shard's description as it is stored."""
    slices = shard.slices()
    is_too_large = not file.is_local and shard.size > LARGEST_OBJECT
    stored = replace(shard, location=file.name, part_bytes=LARGEST_OBJECT if is_too_large else None)

    def attempt() -> Shard:
        checksums = []
        digest = 0
        with _writing(file.parent, stored.files) as write:
            write(shard_header(slices))
            for number, piece in enumerate(slices):
                for kind in piece.kinds:
                    data = values(number, kind)
                    checksums.append(xxhash.xxh3_64_intdigest(data))
                    if shard.digest is not None:
                        digest += digest_of_slice(piece.name, kind, piece.box, data)
                    write(data)
            ending = np.array(checksums, "<u8").tobytes()
            write(ending)
        return replace(
            stored, checksum=xxhash.xxh3_64_intdigest(ending), digest=None if shard.digest is None else digest
        )

    return retrying(attempt)


@contextlib.contextmanager
def _writing(folder: Location, sizes: dict[str, int]) -> Iterator[Callable[[bytes | memoryview], None]]:
    """Yield a write function that fills these files one after the other."""
    files = iter(sizes.items())
    room = 0
    stream: IO[bytes]

    def write(data: bytes | memoryview) -> None:
        nonlocal room, stream
        rest = memoryview(data).cast("B")
        while rest:
            if not room:
                open_file.close()
                name, room = next(files)
                stream = open_file.enter_context((folder / name).create())
            count = min(room, len(rest))
            stream.write(rest[:count])
            rest = rest[count:]
            room = room - count

    with contextlib.ExitStack() as open_file:
        yield write


class _Held(NamedTuple):
    shard: int
    piece: Piece
    first_layer: int
    first_checksum: int  # its place among the shard's


class StateReader:
    """Reads any slice of a saved state.

    `read_at` reaches a snapshot's shards; a checkpoint's are read from its folder.
    """

    def __init__(self, state: SavedState, read_at: ReadAt | None = None) -> None:
        self._state = state
        self._read_at = read_at or self._read_file
        self._held: dict[str, list[_Held]] = defaultdict(list)
        for number, shard in enumerate(state.shards):
            count = 0
            for piece in shard.pieces:
                family, layer = family_of(piece.name)
                self._held[family].append(_Held(number, piece, layer, count))
                count += piece.layers * len(piece.kinds)
        self._parts = {shard.location: shard.files for shard in state.shards if shard.part_bytes}
        self._overlapping = functools.lru_cache(256)(self._find)
        self._bytes = functools.lru_cache(_CACHED_READS)(self._read)  # neighbouring slices share pieces
        self._small = functools.lru_cache(_CACHED_READS * 4)(self._read)
        self._checksums = functools.lru_cache(1024)(self._read_checksums)
        self._files = functools.lru_cache(1024)(self._reader)
        self._held_open: dict[str, Any] = {}

    def hold_files(self) -> None:
        """Keep a local checkpoint readable if its run prunes it meanwhile."""
        folder = Location.of(self._state.folder or "")
        names = [name for shard in self._state.shards for name in shard.files]
        for name in names if folder.is_local and make_room_for_open_files(len(names)) else ():
            with contextlib.suppress(OSError):  # reading it will tell
                self._held_open[name] = (folder / name).open()

    def _reader(self, name: str) -> Callable[[int, int], bytes]:
        if file := self._held_open.get(name):
            return lambda offset, length: file.read_at(length, min(offset, file.size()))
        return (Location.of(self._state.folder or "") / name).reader()

    def has(self, name: str) -> bool:
        return bool(self._held[family_of(name)[0]])

    def read(self, name: str, box: Box, kind: str = "weight") -> np.ndarray:
        out = np.empty(box.shape, np.float32)
        filled = 0
        (family, layer) = family_of(name)
        for held, part in self._overlapping(family, box):
            if 0 <= layer - held.first_layer < held.piece.layers:
                out[part.within(box)] = self._values(held, layer - held.first_layer, kind)[part.within(held.piece.box)]
                filled += part.size
        if filled != box.size:
            raise DamagedState(f"its shards hold {filled} of {box.size} values of a slice of {name}")
        return out

    def _find(self, family: str, box: Box) -> list[tuple[_Held, Box]]:
        return [(held, part) for held in self._held[family] if (part := held.piece.box.overlap(box))]

    def _read_file(self, location: str, offset: int, length: int) -> bytes:
        try:
            if location not in self._parts:
                return self._files(location)(offset, length)
            found = []
            for name, size in self._parts[location].items():
                if offset < size and offset + length > 0:
                    found.append(self._files(name)(max(offset, 0), min(offset + length, size) - max(offset, 0)))
                offset -= size
            return b"".join(found)
        except FileNotFoundError:
            raise DamagedState(f"{location} is missing") from None

    def _read(self, location: str, offset: int, length: int) -> bytes:
        data = self._read_at(location, offset, length)
        if len(data) != length:
            raise DamagedState(f"{location} is cut short")
        return data

    def _read_checksums(self, number: int) -> np.ndarray:
        shard = self._state.shards[number]
        data = self._read(shard.location, shard.size - shard.checksum_bytes, shard.checksum_bytes)
        if xxhash.xxh3_64_intdigest(data) != shard.checksum:
            raise DamagedState(f"{shard.location} fails its checksum at its end")
        return np.frombuffer(data, "<u8")

    def _values(self, held: _Held, step: int, kind: str) -> np.ndarray:
        shard = self._state.shards[held.shard]
        whole = held.piece
        piece = held.piece.in_layer(step)
        start = piece.offset_of(kind)
        length = piece.length
        kinds = len(piece.kinds)
        if whole.layers * kinds * length <= _SMALL_BYTES:
            data = memoryview(self._small(shard.location, whole.offset, whole.layers * kinds * length))[
                start - whole.offset :
            ]
        elif kinds * length <= _SMALL_BYTES:
            data = memoryview(self._bytes(shard.location, piece.offset, kinds * length))[start - piece.offset :]
        else:
            data = memoryview(self._bytes(shard.location, start, length))
        expected: Any = piece.checksums
        if shard.checksum is not None:
            expected = self._checksums(held.shard)[held.first_checksum + step * kinds :]
        if len(expected) and xxhash.xxh3_64_intdigest(data[:length]) != int(expected[piece.kinds.index(kind)]):
            raise DamagedState(f"{shard.location} fails its checksum in {piece.name}")
        return np.frombuffer(data[:length], np.float32).reshape(piece.box.shape)
