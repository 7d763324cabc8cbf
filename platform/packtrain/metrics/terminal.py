"""Output that cannot hold up its writer: a terminal after Ctrl-S, a full pipe and a closed one all just lose lines."""

from __future__ import annotations

import contextlib
import io
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO

_BACKLOG = 10_000  # writes
_PATIENCE_SECONDS = 3.0


def unbuffered(stream: IO[str]) -> IO[str]:
    """Return a separate, unbuffered stream on the same file, if the stream is a real file.

    Python flushes sys.stdout at exit, and hangs or fails there if that is stuck.
    """
    if isinstance(stream, io.TextIOWrapper):
        with contextlib.suppress(OSError, ValueError):
            file = io.FileIO(stream.fileno(), "w", closefd=False)
            stream.flush()
            return io.TextIOWrapper(file, stream.encoding, "backslashreplace", write_through=True)
    return stream


class OutputQueue:
    """Runs writes in order on a thread. While they are stuck, the oldest are dropped and counted."""

    def __init__(self) -> None:
        self._writes: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._working = False
        self._advanced = 0.0
        self.dropped = 0

    def put(self, write: Callable[[], None]) -> None:
        with self._changed:
            if len(self._writes) == _BACKLOG:
                self._writes.popleft()
                self.dropped += 1
            self._writes.append(write)
            if not self._working:
                self._working = True
                self._advanced = time.monotonic()
                threading.Thread(target=self._work, daemon=True).start()

    def flush(self) -> None:
        """Wait for the writes, as long as they advance."""
        with self._changed:
            while self._working and time.monotonic() - self._advanced < _PATIENCE_SECONDS:
                self._changed.wait(0.1)

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._writes:
                    self._working = False
                    self._changed.notify_all()
                    return
                write = self._writes.popleft()
                self._advanced = time.monotonic()
            with contextlib.suppress(OSError, ValueError, SystemExit):  # closed; rich exits on a broken pipe
                write()
