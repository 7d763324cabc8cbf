"""A rank's side of the connection to its supervisor: heartbeats, orders, and the report of its end."""

from __future__ import annotations

import contextlib
import errno
import os
import queue
import re
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from packtrain.checkpoint.state import DamagedState
from packtrain.data.cache.checksums import DamagedCache
from packtrain.node.calls import RankCall
from packtrain.node.messages import CheckpointAfter, Failure, FailureKind, Finish, Heartbeat, ReadSnapshot, Replicated
from packtrain.plugins.user_code import UsersCodeFailed
from packtrain.text.credentials import redact

HEARTBEAT_SECONDS = 1.0
_COLLECTIVE = re.compile(r"gloo|NCCL|Connection (closed|reset|refused)|TCPStore|Dist\w*Error|Broken pipe", re.I)
# The modules in which libraries wait for other ranks. Packtrain's own waits set a flag.
_WAITING_MODULES = ("torch.distributed.", "deepspeed.comm.", "deepspeed.runtime.zero.partitioned_param_coordinator")
_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.I)
# CUDA reports a kernel's failed assertion, such as an index out of range, as it reports a broken card.
_BAD_CODE_ON_DEVICE = re.compile(r"device-side assert|no kernel image|invalid configuration argument", re.I)
_DEVICE = re.compile(
    r"CUDA (\w+ )?(error|failure)|Triton Error \[CUDA\]|(CUBLAS|CUDNN)_STATUS_(EXECUTION|INTERNAL|NOT_INIT)|\bECC\b|"
    r"AcceleratorError|NVML|NVIDIA driver|CUDA driver|No CUDA GPUs|unhandled cuda",
    re.I,
)


class SaveFailed(Exception):
    pass


class Diverged(Exception):
    def __init__(self, message: str, last_update: int) -> None:
        super().__init__(message)
        self.last_update = last_update


class Miscomputed(Exception):
    """The replicas got different results. `rank` is one that is wrong, and `agreed` the last iteration to trust."""

    def __init__(self, message: str, rank: int | None, agreed: int) -> None:
        super().__init__(message)
        self.rank = rank
        self.agreed = agreed


class Unreachable(Exception):
    """Some ranks could not connect to each other."""


class Link:
    """Connects a rank to its supervisor for one generation."""

    def __init__(self, connection: Connection, descriptors: list[int]) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._store_descriptors = descriptors
        self._released = threading.Event()
        self.until_closed = contextlib.ExitStack()  # what must last until the supervisor has read every message
        self.activity = "starting"
        self.steps = 0
        self.device_timer: Callable[[], str | None] = lambda: None
        self.is_waiting: Callable[[], bool] = lambda: False  # for other ranks
        self.finish: Finish | None = None
        self.checkpoint_after = 0  # unless it is 0, the driver wants a checkpoint of a later iteration
        self.calls: queue.SimpleQueue[RankCall | Finish] = queue.SimpleQueue()  # in the order in which they came
        self.replicated: queue.SimpleQueue[Replicated] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._listen, self._send_heartbeats)]
        for thread in self._threads:
            thread.start()

    @property
    def store_descriptor(self) -> int | None:
        """On rank 0, a new descriptor of the socket on which it serves the ranks' store. The caller must close it."""
        return os.dup(self._store_descriptors[0]) if self._store_descriptors else None

    @property
    def is_released(self) -> bool:
        """This is true once the generation has ended. Nothing that the rank computes from then on may be stored."""
        return self._released.is_set()

    def send(self, message: Any) -> None:
        """Send a message to the supervisor, unless the generation has ended."""
        with self._lock:
            try:
                if not self.is_released:
                    self._connection.send(message)
            except OSError:  # the supervisor is gone
                os._exit(1)

    def release(self) -> None:
        """Send nothing more, and let the supervisor find the end of the messages."""
        self._released.set()
        with self._lock, socket.socket(fileno=os.dup(self._connection.fileno())) as connection:
            connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Wait until the supervisor has read all messages of a released rank, and close what they referred to."""
        for thread in self._threads:
            thread.join()
        self._connection.close()
        self.until_closed.close()
        for descriptor in self._store_descriptors:
            os.close(descriptor)
        self.device_timer = lambda: None
        self.is_waiting = lambda: False

    def read_snapshot(self, key: str, offset: int, length: int) -> bytes:
        self.send(ReadSnapshot(key, offset, length))
        return self._answers.get()

    def _listen(self) -> None:
        while True:
            try:
                message = self._connection.recv()
            except (EOFError, OSError):
                return
            if isinstance(message, Finish):
                self.finish = message
                self.calls.put(message)
            elif isinstance(message, RankCall):
                self.calls.put(message)
            elif isinstance(message, CheckpointAfter):
                self.checkpoint_after = message.iteration
            elif isinstance(message, Replicated):
                self.replicated.put(message)
            else:
                self._answers.put(message)

    def _send_heartbeats(self) -> None:
        steps = -1
        while not self.is_released:
            stalled = steps == self.steps
            steps = self.steps
            self.send(self._heartbeat(stalled))
            self._released.wait(HEARTBEAT_SECONDS)

    def _heartbeat(self, stalled: bool) -> Heartbeat:
        tops = sys._current_frames()
        compiling = any("torch._dynamo.convert_frame" in _modules_of(top) for top in tops.values())
        main = tops.pop(threading.main_thread().ident or 0)
        tops.clear()  # it holds this very frame, and that cycle would keep the others' tensors alive
        path = main.f_code.co_filename
        where = f"{main.f_code.co_name} ({os.path.basename(path)}:{main.f_lineno})"
        # The host runs ahead of a GPU and then blocks in any call, so only the device can tell what is waited for.
        device = None
        with contextlib.suppress(RuntimeError):  # a broken device is the training thread's to report
            device = self.device_timer() if stalled else None
        on_the_host = self.is_waiting() or any(name.startswith(_WAITING_MODULES) for name in _modules_of(main))
        waiting = device == "communication" if device else on_the_host
        return Heartbeat(
            "compiling" if compiling else self.activity, self.steps, waiting, where, bool(device) and not waiting
        )


def _modules_of(top: FrameType) -> list[str]:
    return [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(top)]


def is_hardware_error(error: BaseException | None) -> bool:
    """Return whether an error out of the user's code may come from a lack of memory, a device or another rank."""
    kinds = FailureKind.MEMORY, FailureKind.DEVICE, FailureKind.COLLECTIVE
    return isinstance(error, RuntimeError | MemoryError) and classify(error, 0).kind in kinds


def classify(error: BaseException, rank: int) -> Failure:
    message = redact(str(error))  # here, where the node's own variables are known
    cause = f"{type(error).__name__}: {message.strip()[:1000]}"
    trace = redact("".join(traceback.format_exception(error)))
    if isinstance(error, DamagedState | SaveFailed):
        return Failure(FailureKind.DAMAGED if isinstance(error, DamagedState) else FailureKind.STORAGE, rank, message)
    if isinstance(error, UsersCodeFailed):
        if error.__cause__ and is_hardware_error(error.__cause__):
            return classify(error.__cause__, rank)
        return Failure(FailureKind.ERROR, rank, message, trace, is_the_users=True)
    if isinstance(error, Diverged):
        return Failure(FailureKind.DIVERGED, None, message, last_update=error.last_update)
    if isinstance(error, Miscomputed):
        return Failure(FailureKind.MISCOMPUTED, error.rank, message, last_update=error.agreed)
    if isinstance(error, DamagedCache):
        return Failure(FailureKind.CACHE, rank, message)
    if isinstance(error, Unreachable):
        return Failure(FailureKind.DEVICE if _DEVICE.search(message) else FailureKind.NETWORK, rank, message)
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM or _MEMORY.search(cause):
        return Failure(FailureKind.MEMORY, rank, cause, trace)
    if _BAD_CODE_ON_DEVICE.search(cause):
        return Failure(FailureKind.ERROR, rank, cause, trace)
    if _DEVICE.search(cause) and "NCCL error" not in cause:  # NCCL also reports another rank's lost memory as CUDA's
        return Failure(FailureKind.DEVICE, rank, cause, trace)
    if isinstance(error, RuntimeError) and _COLLECTIVE.search(cause):
        return Failure(FailureKind.COLLECTIVE, rank, cause, trace)
    return Failure(FailureKind.TRANSIENT if isinstance(error, OSError) else FailureKind.ERROR, rank, cause, trace)
