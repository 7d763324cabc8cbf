"""The ways to steer a running driver: requests in the run folder, signals and callbacks."""

from __future__ import annotations

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from packtrain.elastic.events import ResizeRequested, StopRequested
from packtrain.errors import RunError, StopRun
from packtrain.metrics.rank_figures import with_ranks
from packtrain.metrics.records import Record
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock

_POLL_SECONDS = {True: 0.2, False: 2.0}  # in a local folder, and in an object store
_ECHO_SECONDS = 1.0  # a terminal and a wrapper such as make may each pass on the same Ctrl-C


def stop_signals() -> list[signal.Signals]:
    """Return the signals that ask a run to stop."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # the run is then to outlast its terminal
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


class Controls:
    def __init__(self, folder: RunFolder, lock: RunLock, callbacks: Sequence[Callable[[Record], object]]) -> None:
        self._folder = folder
        self._lock = lock
        self._callbacks = callbacks
        self._resizes: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.token = lock.token
        self.stop: str | None = None  # the reason
        self.rollbacks: list[dict[str, Any]] = []  # the arguments of those that are to follow a stop of the ranks
        self.callback_error: Exception | None = None

    def poll(self) -> Iterator[StopRequested | ResizeRequested]:
        while not self._resizes.empty():
            yield ResizeRequested(self._resizes.get())
        if self.stop:
            yield StopRequested(self.stop)
        elif self.rollbacks:
            yield StopRequested(f"a rollback to iteration {self.rollbacks[0]['iteration']} was requested")

    def needed_checkpoints(self) -> list[int]:
        return [rollback["iteration"] for rollback in self.rollbacks]

    def take_rollbacks(self) -> list[dict[str, Any]]:
        """Take the requested rollbacks, the latest first, so that none sets aside the checkpoint of another."""
        taken = [self.rollbacks.pop(0) for _ in range(len(self.rollbacks))]
        return sorted(taken, key=lambda rollback: -rollback["iteration"])

    def _read_requests(self, ended: threading.Event) -> None:
        while not ended.wait(_POLL_SECONDS[self._folder.location.is_local]):
            with contextlib.suppress(OSError, RunError):  # the recorder reports both an outage and a lost lock
                self._lock.confirm()
                for request in self._folder.take_requests(self.token):
                    if request.get("stop"):
                        self.stop = self.stop or "a stop was requested"
                    elif request.get("rollback"):
                        self.rollbacks.append(request["rollback"] | {"request": request.get("id")})
                    elif replicas := request.get("replicas"):
                        self._resizes.put(replicas)

    def run_callbacks(self, record: Record) -> None:
        """Pass a record to the user's callbacks.

        A callback that fails stops the run cleanly; its error is raised once the state is saved.
        """
        for callback in self._callbacks if self.callback_error is None else ():
            try:
                callback(with_ranks(record))
            except StopRun:
                self.stop = self.stop or "a callback asked to stop"
            except Exception as error:
                self.stop = "a callback failed"
                self.callback_error = error

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Listen for requests and signals while the block runs.

        The first signal stops the run after the iteration in hand, and a second Ctrl-C stops it at once.
        """
        first: list[float] = []

        def handle(number: int, _: object) -> None:
            first.append(time.monotonic())
            if number == signal.SIGINT and first[-1] - first[0] > _ECHO_SECONDS:
                raise KeyboardInterrupt
            self.stop = self.stop or f"{signal.Signals(number).name} was received"

        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, handle) for number in stop_signals() if main}
        ended = threading.Event()
        threading.Thread(target=self._read_requests, args=(ended,), daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            for number, handler in before.items():
                signal.signal(number, handler)
