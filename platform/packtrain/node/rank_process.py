"""What a rank's process runs for its whole life: it warms up, and then serves one generation after another.

Each generation has a connection of its own to the supervisor, so none of its messages can reach a later one. A release
goes in this order:

1. The supervisor sends `Release`. The rank stops sending, breaks its collectives and leaves its entry function.
2. The supervisor reads the generation's connection to its end, and closes it. Only then does the rank close its
   snapshot slots, which the node's agent may have been opening until now.
3. The rank frees all that it has built and sends `Idle`, or its process ends.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import pkgutil
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Protocol

from packtrain.node.host import use_environment
from packtrain.node.interrupting import Interrupter, Released
from packtrain.node.launch import Launch, RankSpec
from packtrain.node.link import Link, classify
from packtrain.node.messages import Failure, FailureKind

ENTRY = f"{__name__}:serve"
_DEVICE_STATE = "packtrain.trainer.between_generations:ProcessState"  # it imports torch, and the supervisor must not
_RETRY_SECONDS = 0.005
# These failures have their cause outside the process. After any other, the process is replaced.
_HARMLESS = {
    FailureKind.COLLECTIVE,
    FailureKind.NETWORK,
    FailureKind.STORAGE,
    FailureKind.CACHE,
    FailureKind.DAMAGED,
    FailureKind.DIVERGED,
}
_NEVER_KEPT = {FailureKind.DEVICE, FailureKind.MISCOMPUTED}


@dataclass(frozen=True)
class DeviceSeat:
    """Says which device a process computes on. A process that has used a GPU can never change to another."""

    device: str  # as torch names it, such as "cuda:1"
    visible_gpus: str | None = None  # CUDA_VISIBLE_DEVICES; None leaves the fork server's

    @classmethod
    def of(cls, launch: Launch, spec: RankSpec) -> DeviceSeat:
        device = spec.device_of(launch.plan.run)
        return cls(device, None if device == "cpu" else spec.environment.get("CUDA_VISIBLE_DEVICES"))


class WarmUp:
    """The order to do all that needs neither a recipe nor other ranks. The answer is `Idle`."""


class Begin:
    """The order to serve a generation.

    Descriptors follow it: the generation's connection, a file with the pickled `Launch` and `RankSpec`, and for rank 0
    the store's socket. Sending the launch itself would block the supervisor if the process had stopped.
    """


class Release:
    """The order to end the present generation. The answer is `Idle`."""


@dataclass(frozen=True)
class Idle:
    """The process holds nothing of any generation, and waits for the next."""

    after_release: bool


class Resettable(Protocol):
    """Lists what the process needs done to torch and DeepSpeed."""

    def warm_up(self) -> None: ...

    def disconnect(self, store_port: int) -> None: ...

    def reset(self) -> None: ...


def serve(control: Connection, _: list[int], seat: DeviceSeat) -> None:
    """Obey the supervisor until it kills this process, or until the process is unfit for another generation."""
    if seat.visible_gpus is not None:
        use_environment({"CUDA_VISIBLE_DEVICES": seat.visible_gpus})
    _RankProcess(control, pkgutil.resolve_name(_DEVICE_STATE)(seat.device)).run()


class _RankProcess:
    """Runs the orders on the main thread. A second thread receives them, and so can interrupt the first."""

    def __init__(self, control: Connection, state: Resettable) -> None:
        self._control = control
        self._state = state
        self._interrupter = Interrupter()
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._store_port = 0
        self._disconnected = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self._tasks.get()()

    def _listen(self) -> None:
        link = None
        while True:
            try:
                order = self._control.recv()
            except (EOFError, OSError):
                os._exit(1)
            if isinstance(order, WarmUp):
                self._tasks.put(self._warm_up)
            elif isinstance(order, Begin):
                connection, launch_file, *store = self._descriptors()
                link = Link(Connection(connection), store)  # its heartbeats start now, even during a warm-up
                self._disconnected.clear()
                self._tasks.put(functools.partial(self._serve_generation, link, launch_file))
            elif link:
                self._interrupt(link)
                link = None

    def _descriptors(self) -> list[int]:
        with socket.socket(fileno=os.dup(self._control.fileno())) as control:
            descriptors = socket.recv_fds(control, 1, 3)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors

    def _interrupt(self, link: Link) -> None:
        link.release()  # first, since a collective that is broken off can give wrong values without an error
        self._state.disconnect(self._store_port)
        while self._interrupter.is_running:
            self._interrupter.attempt()
            time.sleep(_RETRY_SECONDS)
            self._state.disconnect(self._store_port)  # it may have been making further connections
        self._disconnected.set()

    def _warm_up(self) -> None:
        self._state.warm_up()
        self._control.send(Idle(after_release=False))

    def _serve_generation(self, link: Link, launch_file: int) -> None:
        failure = self._run_entry(link, launch_file)
        self._disconnected.wait()
        link.close()
        try:
            if failure:
                raise RuntimeError(f"it has failed ({failure.kind})")
            self._state.reset()
        except RuntimeError as error:
            print(f"This process is not kept, since {error}", file=sys.stderr, flush=True)
            os._exit(0)
        self._control.send(Idle(after_release=True))

    def _run_entry(self, link: Link, launch_file: int) -> Failure | None:
        """Run the rank's entry function, and report any error. Return a failure that makes the process unfit."""
        with open(launch_file, "rb") as file:
            launch, spec = pickle.load(file)
        self._store_port = spec.store[1]
        use_environment(spec.environment | {"RANK": str(spec.rank), "LOCAL_RANK": str(spec.device_index)})
        try:
            with contextlib.suppress(Released), self._interrupter.allowed():
                if not link.is_released:
                    pkgutil.resolve_name(launch.entry)(link, launch, spec)
        except Exception as error:
            failure = classify(error, spec.rank)
            # A release makes the code fail in all sorts of ways, which say nothing about the process.
            is_unfit = failure.kind in _NEVER_KEPT or not (link.is_released or failure.kind in _HARMLESS)
            link.send(failure)
            return failure if is_unfit else None
        return None
