"""Connecting the ranks under a deadline. Left alone, gloo and NCCL wait for their time-out and then name no node."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from packtrain.node.launch import LayoutPlan, RankSpec
from packtrain.node.link import Unreachable
from packtrain.trainer.communication.disconnecting import connect_in_a_thread
from packtrain_models.layers import transfers

T = TypeVar("T")
NO_TIMEOUT = timedelta(days=1)  # once connected, hangs are the watchdog's to end, since it can name the rank
CONNECT_SECONDS = 120.0  # for each group; NCCL takes tens of seconds for one of hundreds of ranks
_MOST_NAMED = 8


def warm_up_group(
    group: dist.ProcessGroup | None, device: torch.device, axis: str, gathers_tensors: bool = False
) -> None:
    """Make one small call of each kind that training will make in this group.

    NCCL connects a pair of ranks only when a call first needs that pair, and an all-reduce needs few of them. Without
    this, a peer that cannot be reached would hang the first iteration, and not be named. `gathers_tensors` says that
    the optimiser brings whole tensors together, as Muon does.
    """
    size, index = dist.get_world_size(group), dist.get_rank(group)
    local, gathered = torch.ones(1, device=device), torch.ones(size, device=device)
    transfers.start_all_reduce(local, group)()
    if axis in ("world", "tensor", "data", "expert_data", "expert"):
        transfers.start_all_gather(gathered, local, group)()
        transfers.start_reduce_scatter(local, gathered, group)()
    if axis in ("expert", "context") or (gathers_tensors and axis in ("tensor", "data", "expert_data")):
        transfers.start_all_to_all(torch.empty_like(gathered), gathered, [1] * size, [1] * size, group)()
    if axis == "pipeline":
        neighbours = [peer for peer in (index - 1, index + 1) if 0 <= peer < size]
        sends = [dist.P2POp(dist.isend, local, group=group, group_peer=peer) for peer in neighbours]
        receives = [
            dist.P2POp(dist.irecv, gathered[peer : peer + 1], group=group, group_peer=peer) for peer in neighbours
        ]
        for work in dist.batch_isend_irecv(sends + receives):
            work.wait()
    local.item()


class Rendezvous:
    """Meets the other ranks at rank 0's store, and connects process groups under a deadline.

    Once it has been created, every rank has started, so no deadline counts a rank's imports.
    """

    def __init__(self, plan: LayoutPlan, spec: RankSpec, device: torch.device, store_descriptor: int | None) -> None:
        self._device = device
        stated = plan.run.recipe.train.hang_timeout
        self._seconds = CONNECT_SECONDS if isinstance(stated, str) else max(CONNECT_SECONDS, stated)
        self._variable = "NCCL_SOCKET_IFNAME" if plan.run.device == "cuda" else "GLOO_SOCKET_IFNAME"
        interface = os.environ.get(self._variable) or "chosen by the library"
        here = f"{spec.node[:8]} ({socket.gethostname()}, interface {interface})"
        size = plan.layout.world_size
        rank = self._rank = spec.rank
        try:
            if rank:  # rank 0's socket listens before any rank starts
                socket.create_connection(spec.store, self._seconds).close()
        except OSError as error:
            raise Unreachable(f"node {here} cannot reach rank 0 at {spec.store[0]}:{spec.store[1]} ({error})") from None
        self.store = dist.TCPStore(*spec.store, size, rank == 0, NO_TIMEOUT, master_listen_fd=store_descriptor)
        self.store.set(f"node-{rank}", f"{spec.node}\n{here}")
        answers = [answer.decode().split("\n") for answer in self.store.multi_get([f"node-{n}" for n in range(size)])]
        self.nodes, self._descriptions = zip(*answers, strict=True)  # by rank

    def held_by_all(self, names: Iterable[str]) -> set[str]:
        """Return those of this rank's names that every other rank has given too."""
        self.store.set(f"names-{self._rank}", json.dumps(list(names)))
        answers = self.store.multi_get([f"names-{rank}" for rank in range(len(self.nodes))])
        return set.intersection(*(set(json.loads(answer)) for answer in answers))

    def connect(self, name: str, ranks: Iterable[int], action: Callable[[], T]) -> T:
        """Run `action`, which connects these ranks, in a thread that is abandoned if the deadline passes."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        connect_in_a_thread(attempt)
        try:
            return outcome.result(self._seconds)
        except TimeoutError:
            problem = f"no answer in {self._seconds:.0f} s"
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise
            problem = " ".join(str(error).split())[:400]
        nodes = list(dict.fromkeys(self._descriptions[rank] for rank in ranks))
        named = ", ".join(nodes[:_MOST_NAMED])
        if len(nodes) > _MOST_NAMED:
            named += f" and {len(nodes) - _MOST_NAMED} more"
        raise Unreachable(
            f"the {name} group did not connect ({problem}). Its nodes are {named}; set {self._variable} to an "
            "interface over which they reach each other"
        )
