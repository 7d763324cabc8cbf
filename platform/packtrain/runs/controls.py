"""The ways to steer a running driver: requests in the run folder, signals and callbacks."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from packtrain.elastic.events import ResizeRequested, StopRequested
from packtrain.errors import StopRun
from packtrain.metrics.records import Record
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock

_POLL_SECONDS = {True: 0.2, False: 2.0}  # in a local folder, and in an object store
_ECHO_SECONDS = 1.0  # a terminal and a wrapper such as make may each pass on the same Ctrl-C


class Controls:
    def __init__(self, folder: RunFolder, lock: RunLock, callbacks: Sequence[Callable[[Record], object]]) -> None:
        self._folder, self._lock, self._callbacks, self._polled = folder, lock, callbacks, 0.0
        self.token = lock.token
        self.stop: str | None = None  # the reason
        self.callback_error: Exception | None = None

    def poll(self) -> Iterator[StopRequested | ResizeRequested]:
        self._lock.check()
        if time.monotonic() - self._polled >= _POLL_SECONDS[self._folder.location.is_local]:
            self._polled = time.monotonic()
            for request in self._folder.take_requests(self.token):
                if request.get("stop"):
                    self.stop = self.stop or "a stop was requested"
                elif replicas := request.get("replicas"):
                    yield ResizeRequested(replicas)
        if self.stop:
            yield StopRequested(self.stop)

    def run_callbacks(self, record: Record) -> None:
        """A callback that fails stops the run cleanly; its error is raised once the state is saved."""
        for callback in self._callbacks if self.callback_error is None else ():
            try:
                callback(record)
            except StopRun:
                self.stop = self.stop or "a callback asked to stop"
            except Exception as error:
                self.stop, self.callback_error = "a callback failed", error

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The first signal stops after the iteration in hand; a second Ctrl-C does not wait."""
        first: list[float] = []

        def handle(number: int, _: object) -> None:
            first.append(time.monotonic())
            if number == signal.SIGINT and first[-1] - first[0] > _ECHO_SECONDS:
                raise KeyboardInterrupt
            self.stop = self.stop or f"{signal.Signals(number).name} was received"

        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
