"""Writing a shard, and reading any slice of a state from the shards that hold it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import xxhash

from packtrain.checkpoint.state import DamagedState, Piece, SavedState, Shard, shard_header
from packtrain.storage import Location, retrying
from packtrain_models.sharding import Box

_CACHED_PIECES = 6
ReadAt = Callable[[str, int, int], bytes]  # a shard's location, an offset and a length
Values = Callable[[int, str], bytes | memoryview]  # a piece's number, and a kind


def write_shard(shard: Shard, values: Values, file: Location) -> Shard:
    """Returns the shard as it is stored, with checksums."""

    def attempt() -> Shard:
        pieces = []
        with file.create() as stream:
            stream.write(shard_header(shard.pieces))
            for number, piece in enumerate(shard.pieces):
                checksums = []
                for kind in piece.kinds:
                    data = values(number, kind)
                    checksums.append(xxhash.xxh3_64_intdigest(data))
                    stream.write(data)
                pieces.append(piece._replace(checksums=tuple(checksums)))
        return Shard(file.name, shard.size, tuple(pieces))

    return retrying(attempt)


class StateReader:
    """`read_at` reaches a snapshot's shards; a checkpoint's are read from its folder."""

    def __init__(self, state: SavedState, read_at: ReadAt | None = None) -> None:
        self._state, self._read_at = state, read_at or self._read_file
        self._pieces: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
        for shard in state.shards:
            for piece in shard.pieces:
                self._pieces[piece.name].append((shard.location, piece))
        self._values = functools.lru_cache(_CACHED_PIECES)(self._load)  # neighbouring slices share pieces

    def read(self, name: str, box: Box, kind: str = "weight") -> np.ndarray:
        out, filled = np.empty(box.shape, np.float32), 0
        for location, piece in self._pieces[name]:
            if part := piece.box.overlap(box):
                out[part.within(box)] = self._values(location, piece, kind)[part.within(piece.box)]
                filled += part.size
        if filled != box.size:
            raise DamagedState(f"its shards hold {filled} of {box.size} values of a slice of {name}")
        return out

    def _read_file(self, location: str, offset: int, length: int) -> bytes:
        try:
            return (Location.of(self._state.folder or "") / location).read(offset, length)
        except FileNotFoundError:
            raise DamagedState(f"{location} is missing") from None

    def _load(self, location: str, piece: Piece, kind: str) -> np.ndarray:
        data = self._read_at(location, piece.offset_of(kind), piece.length)
        if len(data) != piece.length:
            raise DamagedState(f"{location} is cut short")
        if piece.checksums and xxhash.xxh3_64_intdigest(data) != piece.checksums[piece.kinds.index(kind)]:
            raise DamagedState(f"{location} fails its checksum in {piece.name}")
        return np.frombuffer(data, np.float32).reshape(piece.box.shape)
