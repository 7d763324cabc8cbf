"""Showing that slow work advances, on standard error.

A terminal gets one line that is redrawn, for the innermost task. Any other stream gets a plain line once a minute.
Each task has a thread that writes for it, so a terminal that is stuck does not hold up the work.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import IO, TYPE_CHECKING, Self

from packtrain.text.credentials import redact
from packtrain.text.printable import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

DELAY_SECONDS = 2.0  # a task that ends sooner shows nothing
LINE_SECONDS = 60.0
_REDRAW_SECONDS = 0.5
_PATIENCE_SECONDS = 3.0


class _Terminal:
    """The line on which the tasks' bars are drawn. A process has one, as it has one standard error."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.bars: dict[Progress, float] = {}  # each with the start of its task

    def _innermost(self) -> list[Progress]:
        return sorted(self.bars, key=self.bars.__getitem__)[-1:]

    def hide(self) -> None:
        for bar in self._innermost():
            with contextlib.suppress(OSError, ValueError, SystemExit):  # closed; rich exits on a broken pipe
                bar.stop()

    def show(self) -> None:
        for bar in self._innermost():
            with contextlib.suppress(OSError, ValueError, SystemExit):
                bar.start()


_TERMINAL = _Terminal()


@contextlib.contextmanager
def bar_hidden() -> Iterator[None]:
    """Take any bar off the terminal for this block, which may then print."""
    with contextlib.ExitStack() as stack:
        if _TERMINAL.lock.acquire(timeout=_PATIENCE_SECONDS):  # otherwise the terminal is stuck
            stack.callback(_TERMINAL.lock.release)
            _TERMINAL.hide()
            stack.callback(_TERMINAL.show)
        yield


class Task:
    """A piece of work whose progress is shown from `delay` seconds after its start until it is closed.

    The work sets `done`, and may change `total`. Without a total, only the time so far is shown.
    """

    def __init__(
        self,
        name: str,
        total: float | None = None,
        done: float = 0,
        delay: float | None = None,
        stream: IO[str] | None = None,
    ) -> None:
        self._name = name
        self.total = total
        self.done = done
        self._stream = stream or sys.stderr
        self._started = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._show, args=[DELAY_SECONDS if delay is None else delay], daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def advance(self, amount: float = 1) -> None:
        self.done += amount

    def rename(self, name: str) -> None:
        self._name = name

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_PATIENCE_SECONDS)

    def _label(self) -> str:
        so_far = timedelta(seconds=round(time.monotonic() - self._started))
        return printable(redact(self._name)) + ("" if self.total else f", {so_far} so far")

    def _show(self, delay: float) -> None:
        if delay and self._closed.wait(delay):
            return
        from rich.console import Console

        console = Console(file=self._stream)
        with contextlib.suppress(OSError, ValueError, SystemExit):
            if console.is_interactive:
                self._draw_until_closed(console)
            while not self._closed.wait(LINE_SECONDS):
                share = f", {min(self.done / self.total, 1):.0%} done" if self.total else ""
                print(self._label() + share, file=self._stream, flush=True)

    def _draw_until_closed(self, console: Console) -> None:
        bar = _new_bar(console)
        row = bar.add_task("", total=None, left="", completed=int(self.done))

        def update() -> None:
            total = max(self.total, self.done) if self.total else None
            bar.update(row, description=self._label(), completed=self.done, total=total, left="left" if total else "")

        update()
        with _TERMINAL.lock, bar_hidden():
            _TERMINAL.bars[bar] = self._started
        try:
            while True:
                is_closed = self._closed.wait(_REDRAW_SECONDS)
                with _TERMINAL.lock:
                    update()
                    bar.refresh()
                if is_closed:
                    return
        finally:
            with _TERMINAL.lock, bar_hidden():
                del _TERMINAL.bars[bar]


def _new_bar(console: Console) -> Progress:
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        speed_estimate_period=600,
    )
