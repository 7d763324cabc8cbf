"""A digest of the weights and the optimiser's state that is the same at any layout.

Each value's bits are multiplied by an odd key of its row and one of its column, and all is summed modulo 2^64. So the
digests of slices add up to that of the whole, and a change in any one value shows. It guards against accidents only.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import xxhash

from packtrain_models.boxes import Box


def keys_of(name: str, kind: str, box: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash keys of the box's rows and of its columns, as int64."""

    def keys(axis: str, start: int, stop: int) -> np.ndarray:
        mixed: np.ndarray = np.arange(start, stop, dtype=np.uint64)
        mixed += np.uint64(xxhash.xxh3_64_intdigest(f"{kind}/{name}/{axis}".encode()))
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(factor)
        return (mixed | np.uint64(1)).view(np.int64)

    return keys("rows", box.top, box.bottom), keys("columns", box.left, box.right)


def digest_of_slice(name: str, kind: str, box: Box, data: bytes | memoryview) -> int:
    rows, columns = keys_of(name, kind, box)
    return int(rows @ np.einsum("rc,c->r", np.frombuffer(data, np.int32).reshape(box.shape), columns))


def whole_digest(parts: Iterable[int]) -> str:
    return f"{sum(parts) % (1 << 64):016x}"
