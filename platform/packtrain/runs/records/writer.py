"""The thread that does all of a driver's writing to the run folder, so that storage never holds up the control loop."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

from packtrain.storage.retries import is_transient

_RETRY_SECONDS = 1.0


class Writer:
    """Carries out tasks in order. One that fails with a transient error is repeated, so each must be safe to repeat.

    After any other error nothing more is written until `recover`, since later tasks may rest on the one that failed.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._unfinished = 0
        self._changed = threading.Condition()
        self._task_began: float | None = None
        self.error: Exception | None = None
        self.last_transient: OSError | None = None
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, task: Callable[[], object]) -> None:
        with self._changed:
            self._unfinished += 1
        self._tasks.put(task)

    @property
    def is_idle(self) -> bool:
        return self._unfinished == 0

    @property
    def stalled_for(self) -> float:
        """The seconds since the writer took up the task in hand, or 0 if it has none."""
        began = self._task_began
        return 0.0 if began is None else time.monotonic() - began

    def drain(self, patience: float) -> bool:
        """Wait for every task, and raise the error of one that failed.

        Return False if one took longer than `patience`.
        """
        with self._changed:
            while self._unfinished and self.stalled_for < patience:
                self._changed.wait(0.1)
        if self.error:
            raise self.error
        return self.is_idle

    def recover(self) -> None:
        """Skip what is still queued behind an error, and take tasks again."""
        with self._changed:
            self._changed.wait_for(lambda: not self.error or not self._unfinished)
        self.error = None

    def close(self) -> None:
        self.error = self.error or RuntimeError("the writer is closed")
        self._tasks.put(None)

    def _work(self) -> None:
        while task := self._tasks.get():
            self._task_began = time.monotonic()
            while self.error is None:
                try:
                    task()
                    break
                except Exception as error:
                    if isinstance(error, OSError) and is_transient(error):
                        self.last_transient = error
                        time.sleep(_RETRY_SECONDS)
                    else:
                        self.error = error
            with self._changed:
                self._unfinished = self._unfinished - 1
                self._task_began = None
                self.last_transient = None
                self._changed.notify_all()
