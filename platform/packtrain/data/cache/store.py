"""The token store: the cache's files where every node, and any later head, can reach them.

Each file lies there in blocks of 4 KiB that end with their own checksum, so any range of it can be read and checked.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import xxhash

from packtrain.data.cache.checksums import DamagedCache
from packtrain.storage.location import Location
from packtrain.storage.retries import retrying

FORMAT_VERSION = 1
FOLDER = f"token-store-v{FORMAT_VERSION}"
BLOCK = 4096
PAYLOAD = BLOCK - 8
_BLOCKS_AT_ONCE = 2048


def _seal(payload: bytes | memoryview, name: str, number: int) -> bytes:
    """Return a block's checksum, which also covers the file's name and the block's place in it."""
    return xxhash.xxh3_64_digest(payload, xxhash.xxh3_64_intdigest(name.encode(), number))


def sealed(data: bytes, name: str, first: int = 0) -> bytes:
    """Cut the data into blocks, and end each with its checksum.

    The last block is a short one, if need be an empty one, so that a file cut at a block's end is noticed.
    """
    pieces = (data[at : at + PAYLOAD] for at in range(0, len(data) + 1, PAYLOAD))
    return b"".join(piece + _seal(piece, name, number) for number, piece in enumerate(pieces, first))


def unsealed(blocks: bytes, name: str, first: int = 0) -> bytes | None:
    """Return the data in these blocks, or None unless they are that file's blocks from number `first` on."""
    view = memoryview(blocks)
    pieces = [view[at : at + BLOCK] for at in range(0, len(view), BLOCK)]
    if pieces and all(_seal(piece[:-8], name, number) == piece[-8:] for number, piece in enumerate(pieces, first)):
        return b"".join(piece[:-8] for piece in pieces)
    return None


@dataclass(frozen=True)
class Store:
    folder: Location

    def has(self, name: str) -> bool:
        return (self.folder / name).size() is not None

    def write(self, name: str, open_content: Callable[[], IO[bytes]]) -> None:
        def attempt() -> None:
            with open_content() as content, (self.folder / name).create(durable=False) as file:
                first = 0
                while len(data := content.read(_BLOCKS_AT_ONCE * PAYLOAD)) == _BLOCKS_AT_ONCE * PAYLOAD:
                    file.write(sealed(data, name, first)[:-8])
                    first += _BLOCKS_AT_ONCE
                file.write(sealed(data, name, first))

        retrying(attempt)

    def put(self, name: str, data: bytes) -> None:
        self.write(name, functools.partial(io.BytesIO, data))

    def pieces(self, name: str) -> Iterator[bytes]:
        first = 0
        with self.reading(name):
            read = (self.folder / name).reader()
            while True:
                blocks = read(first * BLOCK, _BLOCKS_AT_ONCE * BLOCK)
                data = self.checked(blocks, name, first, _BLOCKS_AT_ONCE)
                yield data
                if len(data) < _BLOCKS_AT_ONCE * PAYLOAD:
                    return
                first += _BLOCKS_AT_ONCE

    def get(self, name: str) -> bytes | None:
        """Read a whole file from the store. Return None if it is missing or damaged."""
        with contextlib.suppress(DamagedCache):
            return b"".join(self.pieces(name))
        return None

    def get_json(self, name: str) -> Any:
        return None if (data := self.get(name)) is None else json.loads(data)

    def checked(self, blocks: bytes, name: str, first: int, count: int) -> bytes:
        """Check these blocks against their checksums, and return their data.

        Blocks that fail are read once more, since the fault may be this node's and not the file's.
        """
        if (data := unsealed(blocks, name, first)) is None:
            with self.reading(name):
                data = unsealed((self.folder / name).read(first * BLOCK, count * BLOCK), name, first)
        if data is None:
            raise self.damaged(name)
        return data

    def damaged(self, name: str) -> DamagedCache:
        """Remove a damaged file, so that the next preparation makes it again, and return the error to raise."""
        with contextlib.suppress(OSError):
            (self.folder / name).remove()
        return DamagedCache(f"the token store's file {(self.folder / name).path} is damaged")

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedCache(f"the token store's file {(self.folder / name).path} is missing") from None
