"""Some ranks as processes of this node, seen from their supervisor."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from packtrain.node.fork_server import Child
from packtrain.node.launch import Launch, RankSpec
from packtrain.node.messages import Failure, FailureKind
from packtrain.text.credentials import redact


def listening_socket(address: str) -> socket.socket:
    """Listen on a free port of this address alone, as rank 0 does to serve the ranks' store."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=4096)


def say(rank: int, text: str) -> None:
    """Print a rank's text on the supervisor's standard error, which for a rank group is its actor's log."""
    with contextlib.suppress(OSError):
        os.write(2, "".join(f"[rank {rank}] {line}\n" for line in redact(text).splitlines()).encode(errors="replace"))


@contextlib.contextmanager
def _labelled_output(rank: int) -> Iterator[int]:
    reading, writing = os.pipe()

    def relay() -> None:
        with open(reading, errors="replace") as lines:
            for line in lines:
                say(rank, line)

    threading.Thread(target=relay, daemon=True).start()
    try:
        yield writing
    finally:
        os.close(writing)


class RankProcesses:
    def __init__(self, server: str, launch: Launch, specs: Sequence[RankSpec], listener: socket.socket) -> None:
        self._children: dict[int, Child] = {}
        self._ending: list[Child] = []
        try:
            for spec in specs:
                descriptors = (listener.fileno(),) if spec.rank == 0 else ()
                arguments = launch.entry, launch, replace(spec, fork_server=server)
                with _labelled_output(spec.rank) as output:
                    child = Child(server, "packtrain.node.link:serve", arguments, descriptors, output)
                self._children[spec.rank] = child
        except BaseException:
            self.close()
            raise
        self.pids = {rank: child.pid for rank, child in self._children.items()}

    def receive(self, timeout: float | None, *also: Any) -> Iterator[tuple[int, Any]]:
        """Yield each waiting message with its rank. A rank's death comes as a Failure, and `also` can end the wait."""
        ready = wait([*(child.link for child in self._children.values()), *also], timeout)
        for rank, child in list(self._children.items()):
            try:
                while child.link in ready and child.link.poll():
                    yield rank, child.link.recv()
            except (EOFError, OSError):
                yield rank, Failure(FailureKind.CRASH, rank, f"its process {child.pid} {child.ending()}")
                self._ending.append(self._children.pop(rank))

    def send(self, rank: int, message: Any) -> None:
        with contextlib.suppress(KeyError, OSError):  # a dead rank is noticed by `receive`
            self._children[rank].link.send(message)

    def end(self, patience: float) -> bool:
        """Kill all ranks at once, and wait up to `patience` seconds.

        Return whether they are gone, and their memory free.
        """
        self._ending += self._children.values()
        self._children.clear()
        for child in self._ending:
            child.kill()
        deadline = time.monotonic() + patience
        return all(child.has_ended(max(deadline - time.monotonic(), 0)) for child in self._ending)

    def close(self, patience: float = 10.0) -> None:
        self.end(patience)
        while self._ending:
            self._ending.pop().close(patience=0)
