"""A shard in anonymous memory. It lasts while any process holds it open, so none is ever left behind."""

from __future__ import annotations

import io
import os
import socket
from dataclasses import dataclass

from packtrain.checkpoint.shards import ReadValues
from packtrain.checkpoint.state import DamagedState, Progress, Shard

STAMP_BYTES = 8


class Slot:
    """Room for one shard, then a stamp: the iteration that the shard is complete for, or 0 while it is written."""

    def __init__(self, size: int, path: str | None = None) -> None:
        self.size = size
        self._file = open(path or os.memfd_create("packtrain-snapshot"), "rb" if path else "r+b", 0)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    @property
    def path(self) -> str:
        """The path by which another process of this node opens the slot."""
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    @property
    def stamp(self) -> int:
        return int.from_bytes(self.read(self.size, STAMP_BYTES), "little")

    @stamp.setter
    def stamp(self, iteration: int) -> None:
        self.write(self.size, iteration.to_bytes(STAMP_BYTES, "little"))

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)

    def read_if(self, iteration: int, offset: int, length: int) -> bytes:
        """Read from the slot, but return no bytes unless it still holds that iteration after the read.

        A late copy may be overwriting it.
        """
        data = self.read(offset, length)
        return data if self.stamp == iteration else b""

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data).cast("B")
        while view:
            written = os.pwrite(self._file.fileno(), view, offset)
            view = view[written:]
            offset = offset + written

    def send_to(self, connection: socket.socket) -> None:
        connection.sendfile(self._file, 0, self.size)

    def fill_from(self, stream: io.BufferedIOBase) -> bool:
        """Fill the slot from the stream. Return False if the stream ends early."""
        buffer = memoryview(bytearray(1 << 18))
        offset = 0
        while offset < self.size and (count := stream.readinto(buffer[: self.size - offset])):
            self.write(offset, buffer[:count])
            offset += count
        return offset == self.size

    def values(self, shard: Shard, iteration: int) -> ReadValues:
        slices = shard.slices()

        def read(number: int, kind: str) -> bytes:
            piece = slices[number]
            if not (data := self.read_if(iteration, piece.offset_of(kind), piece.length)):
                raise DamagedState(f"the snapshot of iteration {iteration} was overwritten")
            return data

        return read


@dataclass(frozen=True)
class Snapshot:
    """The description of the shard that one slot holds."""

    generation: int  # which start of the ranks
    rank: int
    world_size: int
    slot: int
    progress: Progress
    shard: Shard

    def is_trusted(self, distrusted: tuple[int, int]) -> bool:
        """Return False if `distrusted`, a generation and the last good iteration up to it, rules this one out."""
        generation, agreed = distrusted
        return self.generation > generation or self.progress.iteration <= agreed

    @property
    def key(self) -> str:
        return f"{self.generation}-{self.rank}-{self.slot}"
