"""Megatron's indexed pairs: token ids in a .bin file, and where each document lies in an .idx file."""

from __future__ import annotations

import struct
from fractions import Fraction

import numpy as np

from packtrain.data.documents.records import MAX_RECORD, TOO_LARGE, Broken, Records
from packtrain.storage.location import Location

# Magic, version, the ids' type, the number of sequences, and the number of documents plus one. After it come
# each sequence's length (int32), each one's byte offset (int64), and each document's first sequence (int64).
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DOCUMENTS = 4096


def tokens_file(index: Location) -> Location:
    return Location(index.path[: -len(".idx")] + ".bin", index.query)


def megatron_records(index: Location, share: tuple[Fraction, Fraction]) -> Records:
    """Yield the token ids of each document in this share of an indexed dataset."""
    header = index.read(0, _HEADER.size).ljust(_HEADER.size)
    magic, version, code, sequences, bounds = _HEADER.unpack(header)
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in _TYPES:
        yield 1, Broken("this is not a Megatron index of whole-number ids; prepare it in the mmap format", True)
        return
    if (index.size() or 0) < _HEADER.size + 12 * sequences + 8 * bounds:
        raise EOFError("the index is shorter than its header says")
    dtype = np.dtype(_TYPES[code])

    def table(offset: int, kind: str, start: int, stop: int) -> np.ndarray:
        width = np.dtype(kind).itemsize
        return np.frombuffer(index.read(_HEADER.size + offset + start * width, (stop - start) * width), kind)

    with tokens_file(index).open() as tokens:
        begin, end = (int(each * (bounds - 1)) for each in share)
        for first in range(begin, end, _DOCUMENTS):
            starts = table(12 * sequences, "<i8", first, min(first + _DOCUMENTS, end) + 1)
            low = int(starts[0])
            high = int(starts[-1])
            if low < 0 or high > sequences or (np.diff(starts) < 0).any():
                raise EOFError("the index's documents are out of order")
            lengths = table(0, "<i4", low, high)
            offsets = table(4 * sequences, "<i8", low, high)
            for row, (start, stop) in enumerate(zip(starts[:-1] - low, starts[1:] - low, strict=True), first + 1):
                count = int(lengths[start:stop].sum())
                if count > MAX_RECORD:
                    yield row, Broken(TOO_LARGE)
                    continue
                data = tokens.read_at(count * dtype.itemsize, int(offsets[start])) if count else b""
                if len(data) != count * dtype.itemsize:
                    raise EOFError("the .bin file is shorter than the index says")
                yield row, np.frombuffer(data, dtype)
