"""`train --restarts`: a supervisor that runs the driver as its child process, and starts it again when it is lost.

An exit status does not tell whether a driver was lost, since Ray ends a process that cannot reach its head with
status 1. So a driver that ends on purpose creates a verdict file, and the supervisor restarts any that leaves none.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from packtrain.errors import ClusterLost, InputError, RunError
from packtrain.metrics.log import Log
from packtrain.runs.folder import RunFolder
from packtrain.runs.liveness import supervisor_folder
from packtrain.runs.lock import RunLock, live_driver
from packtrain.runs.steering.controls import stop_signals
from packtrain.runs.webhook import Webhook
from packtrain.storage.location import Location

_VERDICT_FILE = "PACKTRAIN_VERDICT_FILE"
_PR_SET_PDEATHSIG = 1
_LONGEST_DELAY = 60.0  # seconds
_HEALTHY_SECONDS = 600.0  # after a driver that lived this long, the delay starts from one second again


def will_be_restarted(error: BaseException) -> bool:
    """Return whether this process is a supervised driver, and a new one may well get past this error."""
    of_ray = sys.modules.get("ray.exceptions")
    is_from_ray = (
        of_ray is not None and isinstance(error, of_ray.RayError) and not isinstance(error, of_ray.RayTaskError)
    )
    return _VERDICT_FILE in os.environ and (isinstance(error, ClusterLost) or is_from_ray)


@contextlib.contextmanager
def reporting_to_the_supervisor() -> Iterator[None]:
    """Tell this driver's supervisor, if there is one, when the block has ended in a way that calls for no restart."""
    if _VERDICT_FILE not in os.environ:
        yield
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # killing the command kills its driver
    is_final = True
    try:
        yield
    except Exception as error:
        is_final = not will_be_restarted(error)
        raise
    finally:
        if is_final:
            with contextlib.suppress(OSError):
                Path(os.environ[_VERDICT_FILE]).touch()


def supervise(arguments: Sequence[str], run_dir: str, restarts: int, log: IO[str] | None) -> int:
    """Run `packtrain` with these arguments under a supervisor, and return its exit status."""
    options = [] if sys.path[0] == os.getcwd() else ["-P"]  # so that the driver finds the same modules as this process
    command = [sys.executable, *options, "-m", "packtrain", *arguments]
    return Supervisor(command, Location.of(run_dir), restarts, Log(log)).run()


class Supervisor:
    """Runs `command`, which is the driver of the run in `folder`, and starts it again up to `restarts` times."""

    def __init__(self, command: Sequence[str], folder: Location, restarts: int, log: Log) -> None:
        self._command = command
        self._folder = folder
        self._restarts = restarts
        self._log = log
        # Ray unpacks a job's folder anew when the first driver connects, which leaves this process in a deleted one.
        self._working_folder = os.getcwd()
        self._driver: subprocess.Popen[bytes] | None = None
        self._is_stopping = False
        self._ended = threading.Event()

    def run(self) -> int:
        """Return the last driver's exit status, or raise `RunError` if the restarts are used up."""
        with self._log, Webhook(str(self._folder), self._log.line) as webhook, self._listening():
            delay = 1.0
            for restart in range(1, self._restarts + 2):
                started = time.monotonic()
                status, is_final = self._run_driver()
                if -status in stop_signals():  # it had not begun to train, or had finished
                    return 0 if self._is_stopping else 128 - status
                if is_final or status == 0 or self._is_stopping:
                    return status if status >= 0 else 128 - status
                cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
                if restart > self._restarts:
                    break
                delay = 1.0 if time.monotonic() - started > _HEALTHY_SECONDS else delay
                self._log.line(f"the driver {cause}; restart {restart} of {self._restarts} follows in {delay:.0f} s")
                if not self._sleep_unless_stopped(delay):
                    return 0
                delay = min(2 * delay, _LONGEST_DELAY)
            error = RunError(
                f"the driver {cause}, and its restarts are used up (--restarts {self._restarts}); check its machine's "
                "memory, and run the same command to continue"
            )
            webhook.failed(error)
            raise error

    def _run_driver(self) -> tuple[int, bool]:
        """Run one driver, and return its exit status and whether it ended on purpose."""
        with tempfile.TemporaryDirectory(prefix="packtrain-") as scratch:
            verdict = Path(scratch, "verdict")
            environment = os.environ | {_VERDICT_FILE: str(verdict)}
            self._driver = subprocess.Popen(self._command, env=environment, cwd=self._working_folder)
            if self._is_stopping:  # the signal came while there was no process to pass it on to
                self._driver.terminate()
            return self._driver.wait(), verdict.exists()

    def _sleep_unless_stopped(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._is_stopping:
            time.sleep(0.1)  # a signal handler cannot safely set an event that this thread waits for
        return not self._is_stopping

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        """Pass signals and `packtrain stop` on to the driver while the block runs. No restart follows either."""

        def pass_on(number: int, _: object) -> None:
            self._is_stopping = True
            if self._driver:
                self._driver.send_signal(number)

        before = {number: signal.signal(number, pass_on) for number in stop_signals()}
        requests = threading.Thread(target=self._take_requests, daemon=True)
        requests.start()
        try:
            yield
        finally:
            self._ended.set()
            requests.join(10)  # it releases its lock, unless the storage is away
            for number, handler in before.items():
                signal.signal(number, handler)

    def _take_requests(self) -> None:
        """Hold the supervisor's lock, by which `status` and `stop` find the run between two drivers.

        The lock is taken only once a driver of this supervisor has the run, so a refused command writes nothing.
        """
        mailbox = supervisor_folder(self._folder)
        seconds = 0.2 if self._folder.is_local else 2.0
        while not self._ended.wait(seconds):
            with contextlib.suppress(OSError, InputError, RunError):  # the driver reports trouble with the storage
                if self._driver_token():
                    with RunLock(mailbox.location) as lock:
                        self._serve(mailbox, lock.token, seconds)

    def _serve(self, mailbox: RunFolder, token: str, seconds: float) -> None:
        must_stop_driver = False
        while not self._ended.wait(seconds):
            with contextlib.suppress(OSError):
                if mailbox.take_requests(token):
                    self._is_stopping = must_stop_driver = True
                if must_stop_driver:
                    must_stop_driver = not self._stop_driver()

    def _driver_token(self) -> str | None:
        """Return the token of the run's lock, if this supervisor's driver holds it."""
        holder = live_driver(self._folder)
        if holder and self._driver and (holder["host"], holder["pid"]) == (socket.gethostname(), self._driver.pid):
            return holder["token"]
        return None

    def _stop_driver(self) -> bool:
        """Ask the driver to stop. Return False if it may be closing the run, which a signal would cut short."""
        if token := self._driver_token():
            RunFolder(self._folder).request(token, stop=True)
        elif self._driver and (RunFolder(self._folder).read_summary() or {}).get("state") == "running":
            self._driver.terminate()  # it has not opened the run yet, so it has nothing to save
        else:
            return False
        return True
