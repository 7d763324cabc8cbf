"""Ending a user's Python code that does not end by itself, such as a chat template that loops, on any thread."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

_CHECK_SECONDS = 0.25


class OutOfTime(BaseException):
    """Raised when the time is up. It is no Exception, so that the code that it interrupts does not catch it."""


@dataclass
class _Limit:
    seconds: float
    deadline: float | None = None  # on its thread's CPU clock. The watcher sets it, since reading that clock is slow


class _Watcher:
    def __init__(self) -> None:
        self.limits: dict[int, _Limit] = {}  # by thread
        self.lock = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            with self.lock:
                for thread, limit in list(self.limits.items()):
                    now = time.clock_gettime(time.pthread_getcpuclockid(thread))
                    limit.deadline = limit.deadline or now + limit.seconds
                    if now > limit.deadline:
                        del self.limits[thread]
                        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(OutOfTime))


@functools.cache
def _watcher_of(process: int) -> _Watcher:
    """Return this process's watcher. Each process needs one, since a fork takes no thread along."""
    return _Watcher()


@contextlib.contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the block once it has run for this long.

    It counts CPU time, so a busy or suspended machine does not trip it.
    """
    watcher = _watcher_of(os.getpid())
    thread = threading.get_ident()
    watcher.limits[thread] = _Limit(seconds)
    try:
        yield
    finally:
        with watcher.lock:
            watcher.limits.pop(thread, None)
