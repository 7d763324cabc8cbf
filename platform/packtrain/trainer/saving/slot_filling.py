"""Copying a rank's state into a snapshot buffer, from the host's memory or from a GPU's."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from packtrain.checkpoint.snapshot import Slot
from packtrain.checkpoint.state import Piece, Shard
from packtrain.trainer.engine.pinning import pin
from packtrain.trainer.saving.rank_state import StateView


def _places(views: Sequence[StateView], pieces: Sequence[Piece]) -> Iterator[tuple[int, Tensor]]:
    """Yield each tensor's offset in the shard, and the tensor flattened."""
    for view, piece in zip(views, pieces, strict=True):
        for kind, tensor in view.tensors.items():
            yield piece.offset_of(kind), tensor.view(-1)


class HostFiller:
    """Copies state from host memory by writing to the buffer's file. Mapping it would add to the resident memory."""

    def __init__(self, views: Sequence[StateView], shard: Shard) -> None:
        self._views = views
        self._pieces = shard.slices()

    def state_is_ready(self) -> None:
        """Note that the state may be copied. Call this on the training thread, after the optimiser's step."""

    def fill(self, buffer: Slot) -> None:
        for offset, tensor in _places(self._views, self._pieces):
            buffer.write(offset, tensor.numpy().data)


class GpuFiller(HostFiller):
    """Pins the buffer's pages, so that the GPU's copy engine writes straight into them while its cores compute."""

    def __init__(self, views: Sequence[StateView], shard: Shard, device: torch.device) -> None:
        super().__init__(views, shard)
        self._stream = torch.cuda.Stream(device)
        self._mapped = dict[Slot, Tensor]()

    def state_is_ready(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())

    def fill(self, buffer: Slot) -> None:
        if buffer not in self._mapped:
            self._mapped[buffer] = _pinned(buffer)
        memory = self._mapped[buffer]
        done = torch.cuda.Event(blocking=True)  # this thread sleeps rather than spins
        with torch.cuda.stream(self._stream):
            for offset, tensor in _places(self._views, self._pieces):
                memory[offset : offset + tensor.nbytes].view(tensor.dtype).copy_(tensor, non_blocking=True)
            done.record()
        done.synchronize()


def _pinned(buffer: Slot) -> Tensor:
    with open(buffer.path, "r+b") as file:
        return pin(torch.frombuffer(mmap.mmap(file.fileno(), buffer.size), dtype=torch.uint8), "a snapshot")
