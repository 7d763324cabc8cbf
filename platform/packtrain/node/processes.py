"""The processes of a group's ranks, as their supervisor sees them. They outlive a change of the layout."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from packtrain.node.fork_server import Child
from packtrain.node.host import is_stopped
from packtrain.node.launch import Launch, RankSpec
from packtrain.node.messages import Failure, FailureKind
from packtrain.node.rank_process import ENTRY, Begin, DeviceSeat, Release, WarmUp
from packtrain.text.credentials import redact

RELEASE_SECONDS = {"cpu": 5.0, "cuda": 15.0}  # for a released rank to become idle; aborting NCCL alone takes seconds


def listening_socket(address: str) -> socket.socket:
    """Listen on a free port of this address alone, as rank 0 does to serve the ranks' store."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=4096)


def say(rank: int | None, text: str) -> None:
    """Print a rank's text on the supervisor's standard error, which for a rank group is its actor's log."""
    label = "new rank" if rank is None else f"rank {rank}"
    with contextlib.suppress(OSError):
        os.write(2, "".join(f"[{label}] {line}\n" for line in redact(text).splitlines()).encode(errors="replace"))


class RankLinks:
    """Holds the connections to the ranks of one generation. Once that has ended, what is sent to them is dropped."""

    def __init__(self) -> None:
        self.pids: dict[int, int] = {}  # by rank
        self.connections: dict[int, Connection] = {}

    def send(self, rank: int, message: Any) -> None:
        with contextlib.suppress(KeyError, OSError):  # a dead rank is noticed by `receive`
            self.connections[rank].send(message)


class _Process:
    """A rank's process, as its supervisor sees it. `node/rank_process.py` is the other side."""

    def __init__(self, server: str, seat: DeviceSeat) -> None:
        self.place = server, seat
        self.rank: int | None = None  # in its present or last generation
        self.link: Connection | None = None  # its generation's, until that has been read to its end
        self.is_warming_up = False
        self.deadline: float | None = None  # set from its release until it is idle
        reading, writing = os.pipe()
        threading.Thread(target=self._relay_output, args=(reading,), daemon=True).start()
        try:
            self.child = Child(server, ENTRY, (seat,), output=writing)
        finally:
            os.close(writing)

    def _relay_output(self, descriptor: int) -> None:
        with open(descriptor, errors="replace") as lines:
            for line in lines:
                say(self.rank, line)

    @property
    def is_responsive(self) -> bool:
        """This is false for a process that has ended, or that a signal or a debugger has stopped."""
        return not self.child.has_ended(0) and not is_stopped(self.child.pid)

    def order(self, order: WarmUp | Begin | Release, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # a dead process is noticed by `receive`
            self.child.link.send(order)
            if descriptors:
                with socket.socket(fileno=os.dup(self.child.link.fileno())) as control:
                    socket.send_fds(control, [b"."], descriptors)

    def begin(self, launch: Launch, spec: RankSpec, listener: socket.socket) -> Connection:
        self.rank = spec.rank
        self.link, theirs = Pipe()
        with theirs, open(os.memfd_create("packtrain-launch"), "w+b") as file:
            pickle.dump((launch, spec), file, pickle.HIGHEST_PROTOCOL)
            file.seek(0)
            self.order(Begin(), [theirs.fileno(), file.fileno(), *([listener.fileno()] if spec.rank == 0 else [])])
        return self.link

    def close_link(self) -> None:
        if self.link:
            self.link.close()
            self.link = None


class RankProcesses:
    """Keeps one process for each of a group's devices, from one generation to the next.

    A generation lasts from `start` to `release`. No method but `close` waits for a process: the caller goes on calling
    `receive`, which also takes a warm-up or a release forward, until `is_warm` or `is_idle` is true.
    """

    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}  # by the position of their device in the group
        self._ending: list[Child] = []
        self._links = RankLinks()

    @property
    def pids(self) -> dict[int, int]:
        """The process ids of the present or last generation, by rank."""
        return self._links.pids

    @property
    def is_warm(self) -> bool:
        """This is true if no process is still warming up. One that fails in that is replaced at the next `start`."""
        return not any(process.is_warming_up for process in self._processes.values())

    @property
    def is_idle(self) -> bool:
        """This is true if every process of the last generation has freed its memory or is gone."""
        is_busy = any(process.link or process.deadline is not None for process in self._processes.values())
        return not is_busy and all(child.has_ended(0) for child in self._ending)

    def warm_up(self, server: str, seats: Sequence[DeviceSeat]) -> None:
        """Fork a process for each device that has none, and have it do all that needs no other rank."""
        for position, seat in enumerate(seats):
            if position not in self._processes:
                process = self._processes[position] = _Process(server, seat)
                process.is_warming_up = True
                process.order(WarmUp())

    def start(self, server: str, launch: Launch, specs: Sequence[RankSpec], listener: socket.socket) -> RankLinks:
        """Give the i-th process the i-th spec, and return the connections to this generation's ranks.

        A process is forked anew if it is not idle, or if it has another device or fork server. Processes beyond the
        last spec stay idle.
        """
        self._links = links = RankLinks()
        for position, process in list(self._processes.items()):
            if process.link or process.deadline is not None or not process.is_responsive:
                self._kill(position)
        try:
            for position, spec in enumerate(specs):
                place = server, DeviceSeat.of(launch, spec)
                if position in self._processes and self._processes[position].place != place:
                    self._kill(position)
                process = self._processes[position] = self._processes.get(position) or _Process(*place)
                links.connections[spec.rank] = process.begin(launch, replace(spec, fork_server=server), listener)
                links.pids[spec.rank] = process.child.pid
        except BaseException:
            self.close()
            raise
        return links

    def release(self, keep: bool = True) -> None:
        """End the present generation. `receive` still yields what its ranks had sent by then.

        A process that is not idle by its deadline is killed. With `keep=False` they all are.
        """
        self._links.connections.clear()
        for process in self._processes.values():
            if process.link and process.deadline is None:
                seconds = RELEASE_SECONDS[process.place[1].device.partition(":")[0]]
                process.deadline = time.monotonic() + (seconds if process.is_responsive else 0)
                process.order(Release())
            if not keep:
                process.deadline = time.monotonic()

    def send(self, rank: int, message: Any) -> None:
        """Send a message to a rank of the present generation."""
        self._links.send(rank, message)

    def receive(self, timeout: float | None, *also: Any) -> Iterator[tuple[int, Any]]:
        """Yield each waiting message with its rank. A rank's death comes as a Failure, and `also` can end the wait."""
        processes = self._processes.values()
        limits = [max(each.deadline - time.monotonic(), 0) for each in processes if each.deadline is not None]
        connections = [each for process in processes for each in (process.link, process.child.link) if each]
        endings = [child.control for child in self._ending]
        wait([*connections, *endings, *also], min(limits + ([] if timeout is None else [timeout]), default=None))
        for position, process in list(self._processes.items()):
            yield from self._messages_of(position, process)
            if position in self._processes:
                self._follow(position, process)
        for child in [child for child in self._ending if child.has_ended(0)]:
            self._ending.remove(child)
            child.close()

    def _messages_of(self, position: int, process: _Process) -> Iterator[tuple[int, Any]]:
        rank = process.rank or 0
        try:
            while process.link and process.link.poll():
                yield rank, process.link.recv()
        except (EOFError, OSError):
            process.close_link()
            if process.deadline is None:
                cause = f"its process {process.child.pid} {process.child.ending()}"
                self._kill(position)
                yield rank, Failure(FailureKind.CRASH, rank, cause)

    def _follow(self, position: int, process: _Process) -> None:
        """Note that a process has become idle, or let it go if it has ended or has missed its deadline."""
        try:
            while process.child.link.poll():
                if process.child.link.recv().after_release:
                    process.deadline = None
                process.is_warming_up = False
        except (EOFError, OSError):
            if not process.link:  # otherwise its last messages come first
                self._kill(position)
                return
        if process.deadline is not None and time.monotonic() >= process.deadline:
            say(process.rank, f"Process {process.child.pid} is not kept, and is killed.")
            self._kill(position)

    def _kill(self, position: int) -> None:
        process = self._processes.pop(position)
        process.child.kill()
        process.close_link()
        self._ending.append(process.child)

    def close(self, patience: float = 10.0) -> None:
        """Kill all processes at once, and wait up to `patience` seconds until they are gone and their memory free."""
        for position in list(self._processes):
            self._kill(position)
        deadline = time.monotonic() + patience
        while self._ending:
            self._ending.pop().close(max(deadline - time.monotonic(), 0))
