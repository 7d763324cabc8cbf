"""Connecting the ranks under a deadline. Left alone, gloo and NCCL wait for their time-out and then name no node."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from packtrain.node.link import Unreachable
from packtrain.node.messages import Launch, RankSpec

T = TypeVar("T")
NO_TIMEOUT = timedelta(days=1)  # once connected, hangs are the watchdog's to end, since it can name the rank
CONNECT_SECONDS = 120.0  # for each group; NCCL takes tens of seconds for one of hundreds of ranks
_MOST_NAMED = 8


class Rendezvous:
    """Once it exists, every rank has started, so no deadline counts a rank's imports."""

    def __init__(self, launch: Launch, spec: RankSpec, device: torch.device, store_descriptor: int | None) -> None:
        self._device = device
        stated = launch.recipe.train.hang_timeout
        self._seconds = CONNECT_SECONDS if isinstance(stated, str) else max(CONNECT_SECONDS, stated)
        self._variable = "NCCL_SOCKET_IFNAME" if launch.device == "cuda" else "GLOO_SOCKET_IFNAME"
        interface = os.environ.get(self._variable) or "chosen by the library"
        here = f"{spec.node[:8]} ({socket.gethostname()}, interface {interface})"
        size = launch.layout.world_size
        rank = spec.rank
        try:
            if rank:  # rank 0's socket listens before any rank starts
                socket.create_connection(spec.store, self._seconds).close()
        except OSError as error:
            raise Unreachable(f"node {here} cannot reach rank 0 at {spec.store[0]}:{spec.store[1]} ({error})") from None
        self.store = dist.TCPStore(*spec.store, size, rank == 0, NO_TIMEOUT, master_listen_fd=store_descriptor)
        self.store.set(f"node-{rank}", f"{spec.node}\n{here}")
        answers = [each.decode().split("\n") for each in self.store.multi_get([f"node-{n}" for n in range(size)])]
        self.nodes, self._descriptions = zip(*answers, strict=True)  # by rank

    def connect(self, name: str, ranks: Iterable[int], action: Callable[[], T]) -> T:
        """Runs `action`, which connects these ranks, in a thread that can be left behind."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=attempt, daemon=True).start()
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
