"""Process groups that send nothing, and tell the observer of each call. Each has a stream of its own, as in NCCL."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor

from packtrain.tools.plan.trace.matching import CollectiveCall, Transfer
from packtrain.tools.plan.trace.observer import Observer
from packtrain.tools.plan.trace.streams import WorkQueue

_BACKEND = "traced"


class _Work(dist.Work):
    """A traced collective in flight. As in NCCL, it keeps its tensors alive until it is waited for."""

    def __init__(self, group: TracedGroup, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        super().__init__()
        self._streams = streams = group.observer.streams
        group.stream.wait_for(streams.current.clock)
        streams.run(group.stream, reads, writes)
        self._end = dict(group.stream.clock)
        self._tensors = [*reads, *writes]

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._streams.current.wait_for(self._end)
        self._tensors.clear()
        return True


class TracedGroup(dist.ProcessGroup):
    def __init__(self, rank: int, size: int, observer: Observer) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.observer = observer
        self.axis = "world"
        self.stream = WorkQueue("the world's NCCL stream")

    def name_axis(self, axis: str) -> None:
        self.axis = axis
        self.stream.name = f"the {axis} axis's NCCL stream"

    def _record(self, what: str, transfers: tuple[Transfer, ...] = ()) -> None:
        ranks = tuple(dist.get_process_group_ranks(self))
        self.observer.program.append(CollectiveCall(self.axis, ranks, what, self.observer.place(), transfers))

    def _collective(self, name: str, message: Tensor, passes: int, source: Tensor, *results: Tensor) -> dist.Work:
        """Record a collective whose ring passes the whole `message` on `passes` times."""
        if self.size() > 1:
            self._record(f"{name} of {_describe(message)}")
            self.observer.count_call(self.axis, name, passes * message.nbytes * (self.size() - 1) // self.size())
        return _Work(self, [source], results)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        return self._collective("all-reduce", tensors[0], 2, tensors[0], tensors[0])

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        return self._collective("broadcast", tensors[0], 1, tensors[0], tensors[0])

    def all_gather_single(self, whole: Tensor, part: Tensor, opts: Any = None) -> dist.Work:
        if part.untyped_storage() is not whole.untyped_storage():
            return self._collective("all-gather", whole, 1, part, whole)
        flat, local_start = whole.view(-1), self.rank() * part.numel()  # in place, it leaves this rank's own part alone
        return self._collective("all-gather", whole, 1, part, flat[:local_start], flat[local_start + part.numel() :])

    def reduce_scatter_single(self, part: Tensor, whole: Tensor, opts: Any = None) -> dist.Work:
        return self._collective("reduce-scatter", whole, 1, whole, part)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, incoming: list[int], outgoing: list[int], opts: Any = None
    ) -> dist.Work:
        """Record an all-to-all. The ranks' sizes differ, so only the rows' form must match."""
        self._record(f"all-to-all of rows of {math.prod(x.shape[1:]):,} {_type_of(x)}")
        self.observer.count_call(self.axis, "all-to-all", x.nbytes * (self.size() - 1) // self.size())
        return _Work(self, [x], [out])

    # Their names before torch 2.13.
    alltoall_base: Any = all_to_all_single
    _reduce_scatter_base: Any = reduce_scatter_single
    _allgather_base: Any = all_gather_single

    def barrier(self, opts: Any = None) -> dist.Work:
        self._record("barrier")
        return _Work(self, [], [])

    def exchange(self, operations: Sequence[dist.P2POp]) -> list[dist.Work]:
        transfers = []
        sent = []
        received = []
        for each in operations:
            assert each.peer is not None
            if each.op is dist.isend:
                transfers.append(Transfer(dist.get_rank(), each.peer, _describe(each.tensor)))
                sent.append(each.tensor)
                self.observer.count_call(self.axis, "send", each.tensor.nbytes)
            else:
                transfers.append(Transfer(each.peer, dist.get_rank(), _describe(each.tensor)))
                received.append(each.tensor)
        what = " and ".join(f"{each.message} from rank {each.source} to {each.target}" for each in transfers)
        self._record(f"the transfer of {what}", tuple(transfers))
        return [_Work(self, sent, received)]


def _describe(tensor: Tensor) -> str:
    return f"{tensor.numel():,} {_type_of(tensor)}"


def _type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def join(rank: int, world_size: int, observer: Observer) -> None:
    """Start torch.distributed so that all of this process's groups are traced ones from now on."""

    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> TracedGroup:
        return TracedGroup(rank, size, observer)

    os.environ.update(RANK=str(rank), LOCAL_RANK="0")  # DeepSpeed reads these
    dist.Backend.register_backend(_BACKEND, create, devices="cpu")
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=rank, world_size=world_size)
    mock.patch.object(dist, "batch_isend_irecv", lambda operations: operations[0].group.exchange(operations)).start()


def new_group(axis: str, groups: list[list[int]]) -> dist.ProcessGroup:
    rank = dist.get_rank()
    group = dist.new_group(next((each for each in groups if rank in each), [rank]))
    assert isinstance(group, TracedGroup)
    group.name_axis(axis)
    return group
