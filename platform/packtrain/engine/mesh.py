"""A rank's process groups."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from packtrain.engine import shared_collectives
from packtrain.engine.clock import Clock
from packtrain.engine.messages import Launch, Seat
from packtrain.recipe.layout import Layout

_NEVER = timedelta(days=1)  # hangs are the watchdog's to end, since it can name the rank


@dataclass(frozen=True)
class Mesh:
    layout: Layout
    rank: int
    replica: int
    stage: int
    tensor_rank: int
    device: torch.device
    tensor: dist.ProcessGroup  # its rank group
    data: dist.ProcessGroup  # the same shard in every replica
    model: dist.ProcessGroup  # its replica
    ends: dist.ProcessGroup | None  # the first and last stage, which share a tied embedding
    host: dist.ProcessGroup  # every rank, on gloo, for numbers that must not wait for the device
    clock: Clock

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.layout.pp - 1

    def helper_thread(self) -> ThreadPoolExecutor:
        """A new thread starts on GPU 0, and would take memory there, unless it is told otherwise."""
        cuda = self.device.type == "cuda"
        return ThreadPoolExecutor(1, initializer=lambda: torch.cuda.set_device(self.device) if cuda else None)

    def host_sum(self, *numbers: int) -> list[int]:
        total = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(total, group=self.host)
        return total.tolist()


def join(launch: Launch, seat: Seat, store_descriptor: int | None) -> Mesh:
    layout, rank = launch.layout, seat.rank
    device = torch.device("cuda", seat.device_index) if launch.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.TCPStore(*seat.store, layout.world_size, rank == 0, _NEVER, master_listen_fd=store_descriptor)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=layout.world_size, timeout=_NEVER)
    everyone = dist.group.WORLD
    assert everyone is not None
    nodes = [""] * layout.world_size
    if backend == "gloo":
        dist.all_gather_object(nodes, seat.node)

    def group_by(*same: int, among: Iterable[int] = range(layout.world_size)) -> dist.ProcessGroup:
        """Of ranks that agree in these of replica (0), stage (1) and place in the group (2), this rank's."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for other in among:
            groups.setdefault(tuple(layout.place(other)[axis] for axis in same), []).append(other)
        near = backend == "gloo" and all(
            1 < len(ranks) <= shared_collectives.MOST_RANKS and len({nodes[other] for other in ranks}) == 1
            for ranks in groups.values()
        )
        kind = shared_collectives.BACKEND if near else None
        return dist.new_subgroups_by_enumeration(list(groups.values()), timeout=_NEVER, backend=kind)[0]

    tensor, data = group_by(0, 1), group_by(1, 2)
    outer = [other for other in range(layout.world_size) if layout.place(other)[1] in (0, layout.pp - 1)]
    mesh = Mesh(
        layout, rank, *layout.place(rank), device, tensor, data,
        model=group_by(0) if layout.pp > 1 else tensor,
        ends=group_by(0, 2, among=outer) if layout.pp > 1 and launch.config.tie_word_embeddings else None,
        host=everyone if backend == "gloo" else dist.new_group(backend="gloo", timeout=_NEVER),
        clock=Clock(device),
    )  # fmt: skip
    if layout.pp > 1:  # NCCL wants every rank in a group's first call, and a pipeline's calls are between two
        dist.all_reduce(torch.zeros(1, device=device), group=mesh.model)
    return mesh
