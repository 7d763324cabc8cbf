"""A node's copy of the pieces that its ranks have quantised, so that no later start does that again at any layout."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

import xxhash

from packtrain.storage.claims import Claim
from packtrain.storage.location import Location

FORMAT_VERSION = 1
_CHECKSUM_BYTES = 8


class QuantizedCache:
    """Quantised pieces of weights, on a node's disk.

    `key` names the weights that are quantised. A piece's file has its checksum, and then its bytes.
    """

    def __init__(self, cache: Path, format_name: str, key: str) -> None:
        folder = cache / "weights" / f"{format_name}-v{FORMAT_VERSION}-{key}"
        self._claim = Claim(folder)
        self._folder = Location.of(folder)

    def remember(self, name: str, make: Callable[[], bytes]) -> bytes:
        """Return the cached piece of this name, or else make it and cache it.

        A piece that is damaged is made again, and one that the disk has no room for is not kept.
        """
        with contextlib.suppress(OSError):
            stored = (self._folder / name).read()
            if xxhash.xxh3_64_digest(content := stored[_CHECKSUM_BYTES:]) == stored[:_CHECKSUM_BYTES]:
                return content
        content = make()
        with contextlib.suppress(OSError):
            (self._folder / name).write(xxhash.xxh3_64_digest(content) + content)
        return content
