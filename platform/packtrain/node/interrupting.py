"""Stopping the code that a rank's main thread runs, without damaging a library that the process goes on using."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_SIGNAL = signal.SIGUSR2
_OWN_MODULES = ("packtrain.", "packtrain_models.")
# An import or a compilation that is cut short would leave the process's caches half filled.
_UNINTERRUPTIBLE_MODULES = ("importlib.", "_frozen_importlib", "torch._dynamo.convert_frame", "torch._inductor.")
# The standard library's functions in which Packtrain's code sleeps.
_WAITS = {
    ("threading", "wait"),
    ("concurrent.futures._base", "result"),
    ("concurrent.futures._base", "wait"),
    ("selectors", "select"),
    ("multiprocessing.connection", "wait"),
    ("multiprocessing.connection", "poll"),
    ("multiprocessing.connection", "_poll"),
    ("socket", "create_connection"),
}


class Released(BaseException):
    """The rank's generation has ended. Like `KeyboardInterrupt`, this passes through `except Exception`."""


class Interrupter:
    """Lets another thread raise `Released` in the main thread, which must be the one that creates this object.

    The exception is raised only while Packtrain's own code runs or sleeps. An attempt that finds the main thread
    elsewhere does nothing, so the caller repeats it for as long as `is_running` is true.
    """

    def __init__(self) -> None:
        self.is_running = False
        self._is_wanted = False
        signal.signal(_SIGNAL, self._handle)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Let the code within the context be interrupted."""
        self._is_wanted = False
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False

    def attempt(self) -> None:
        self._is_wanted = True
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _handle(self, _: int, top: FrameType | None) -> None:
        is_unwinding = sys.exc_info()[1] is not None  # a second exception would cut the clean-up short
        if self.is_running and self._is_wanted and not is_unwinding and top and _is_safe_to_leave(top):
            raise Released


def _is_safe_to_leave(top: FrameType) -> bool:
    calls = [(frame.f_globals.get("__name__") or "", frame.f_code.co_name) for frame, _ in traceback.walk_stack(top)]
    if any(module.startswith(_UNINTERRUPTIBLE_MODULES) for module, _ in calls):
        return False
    innermost = next(module for module, function in calls if (module, function) not in _WAITS)
    return innermost.startswith(_OWN_MODULES) and innermost != __name__
