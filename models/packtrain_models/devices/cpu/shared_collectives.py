"""Collectives between the CPU ranks of one node, through shared memory. gloo would send them over TCP."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BACKEND = "shared_memory"
MOST_RANKS = 8  # each rank reads every other's data, which past this loses to gloo's ring
_SLOT_BYTES = 1 << 21


class _Done(dist.Work):
    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return True


class SharedMemoryGroup(dist.ProcessGroup):
    """A process group that sums, gathers and exchanges through shared memory, and leaves all else to gloo.

    Calls finish before they return. A rank writes to its two buffers in turn, and tells the others through pipes. It
    can only come back to a buffer after all of them have announced the next one, and so have finished reading it. A
    dead rank shows as a closed pipe.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._gloo = gloo
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        # Inherited, these would enter gloo holding Python's lock, which gloo's threads need to free a tensor.
        for name in ("allgather", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send"):
            setattr(self, name, getattr(gloo, name))
        memory = os.memfd_create("packtrain-collectives")
        pipes = [os.pipe() for _ in range(size)]
        os.ftruncate(memory, 2 * _SLOT_BYTES)
        descriptors = [memory, *(end for _, end in pipes)]
        self._pipes_in = [end for end, _ in pipes]
        self._pipes_out: list[int] = []
        self._close = weakref.finalize(self, _close_all, descriptors, self._pipes_in, self._pipes_out)
        store.set(f"files-{rank}", " ".join(f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in descriptors))
        self._buffers = []
        self._turn = 0
        for other in range(size):
            paths = store.get(f"files-{other}").decode().split()
            with open(paths[0], "r+b") as file:
                self._buffers.append(torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).chunk(2))
            self._pipes_out.append(os.open(paths[1 + rank], os.O_WRONLY))
        self.barrier().wait()
        _close_all(descriptors)

    def shutdown(self) -> None:
        """Close the pipes, which ends the other ranks' waits. torch calls this when the group is destroyed."""
        self._close()
        self._buffers.clear()

    def _exchange(self, rows: Tensor, private: int | None = None) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yield every rank's `rows`, some columns at a time. No other rank reads this rank's row number `private`."""
        step = _SLOT_BYTES // (len(rows) * rows.element_size())
        for start in range(0, rows.shape[1], step):
            piece = rows[:, start : start + step]
            self._turn = 1 - self._turn
            pieces = [
                buffers[self._turn].view(rows.dtype)[: piece.numel()].view(piece.shape) for buffers in self._buffers
            ]
            for row in range(len(rows)):
                if row != private:
                    pieces[self.rank()][row].copy_(piece[row])
            if private is not None:
                pieces[self.rank()] = piece
            self._meet()
            yield slice(start, start + step), pieces

    def _meet(self) -> None:
        """Return once every rank has filled its buffer."""
        try:
            for pipe in self._pipes_out:
                os.write(pipe, b".")
            alive = all(os.read(pipe, 1) for pipe in self._pipes_in)
        except BrokenPipeError:
            alive = False
        if not alive:
            raise RuntimeError("Connection closed by a rank of this node")

    def allreduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        if opts.reduceOp != dist.ReduceOp.SUM or not tensors[0].is_contiguous():
            return self._gloo.allreduce(tensors, opts)
        values = tensors[0].detach().view(1, -1)
        for columns, pieces in self._exchange(values):
            _add_up(pieces, values[:, columns])  # in rank order, so that all get the same bits
        return _Done()

    def reduce_scatter_single(self, out: Tensor, terms: Tensor, opts: Any = None) -> dist.Work:
        if opts.reduceOp != dist.ReduceOp.SUM:
            raise NotImplementedError(f"reduce-scatter with {opts.reduceOp}")
        rank = self.rank()
        for columns, pieces in self._exchange(terms.detach().reshape(self.size(), out.numel()), private=rank):
            # This rank's term comes first, since `out` may be that very row.
            _add_up([piece[rank] for piece in (*pieces[rank:], *pieces[:rank])], out.detach().view(-1)[columns])
        return _Done()

    def all_gather_single(self, gathered: Tensor, part: Tensor, opts: Any = None) -> dist.Work:
        rows = gathered.detach().view(self.size(), part.numel())
        in_place = rows[self.rank()].data_ptr() == part.data_ptr()
        for columns, pieces in self._exchange(part.detach().reshape(1, part.numel())):
            for rank, piece in enumerate(pieces):
                if rank != self.rank() or not in_place:
                    rows[rank, columns] = piece[0]
        return _Done()

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_sizes: list[int], x_sizes: list[int], opts: Any = None
    ) -> dist.Work:
        """Exchange rows with every rank. Each rank's buffer has a section for every other rank."""
        rank = self.rank()
        size = self.size()
        sent, received = (
            [part.view(-1) for part in tensor.detach().split(sizes or [len(tensor) // size] * size)]
            for tensor, sizes in ((x, x_sizes), (out, out_sizes))
        )
        received[rank].copy_(sent[rank])
        others = [other for other in range(size) if other != rank]
        longest = torch.empty(size, dtype=torch.int64)
        self.all_gather_single(longest, torch.tensor([max(len(sent[other]) for other in others)]))
        step = _SLOT_BYTES // (size * x.element_size())
        for start in range(0, int(longest.max()), step):
            self._turn = 1 - self._turn
            buffers = [pair[self._turn].view(x.dtype) for pair in self._buffers]
            for other in others:
                piece = sent[other][start : start + step]
                buffers[rank][other * step :][: len(piece)].copy_(piece)
            self._meet()
            for other in others:
                piece = received[other][start : start + step]
                piece.copy_(buffers[other][rank * step :][: len(piece)])
        return _Done()

    # Their names before torch 2.13.
    alltoall_base: Any = all_to_all_single
    _reduce_scatter_base: Any = reduce_scatter_single
    _allgather_base: Any = all_gather_single


def _close_all(*lists: list[int]) -> None:
    for descriptors in lists:
        while descriptors:
            os.close(descriptors.pop())


def _add_up(terms: list[Tensor], out: Tensor) -> None:
    torch.add(terms[0], terms[1], out=out)
    for term in terms[2:]:
        out += term


dist.Backend.register_backend(BACKEND, SharedMemoryGroup, devices="cpu")
