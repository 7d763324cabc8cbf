"""Calling a reward or score function on many answers, in processes that can be ended if it hangs."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import inspect
import math
import numbers
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from packtrain.plugins.graders import GraderCode
from packtrain.plugins.user_code import UsersCodeFailed, users_call

_PR_SET_PDEATHSIG = 1
_IMPORTING_SECONDS = 600.0  # the function's module may load a model


class Failed(NamedTuple):
    """A call that gave no grade. `problem` is a sentence about the function."""

    problem: str


Grade = float | Failed | None  # None for a call that was not made, since another had failed


class GraderPool:
    """Runs a function in up to `workers` processes, which start when they are first needed."""

    def __init__(self, code: GraderCode, workers: int, timeout: float) -> None:
        self._code = code
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(workers)
        self._processes: dict[int, _GraderProcess] = {}  # by thread

    def grade(self, answers: Sequence[tuple[Any, str]], stops_at_a_failure: bool) -> list[Grade]:
        """Return the grade of each record and text."""
        has_failed = threading.Event()

        def grade_one(answer: tuple[Any, str]) -> Grade:
            if stops_at_a_failure and has_failed.is_set():
                return None
            if isinstance(grade := self._call(answer), Failed):
                has_failed.set()
            return grade

        return list((map if self._code.is_built_in else self._threads.map)(grade_one, answers))

    def _call(self, answer: tuple[Any, str]) -> float | Failed:
        if self._code.is_built_in:
            return _checked_call(self._code, self._code.function(), *answer)
        thread = threading.get_ident()
        try:
            if thread not in self._processes:
                self._processes[thread] = _GraderProcess()
                self._processes[thread].ask(self._code, _IMPORTING_SECONDS)
            return self._processes[thread].ask(answer, self._timeout)
        except TimeoutError:
            problem = f"it did not return within {self._timeout:g} s; correct it, or raise {self._code.timeout_key}"
        except (EOFError, OSError):
            problem = "its process ended during the call"
        except UsersCodeFailed as error:
            problem = str(error)
        if process := self._processes.pop(thread, None):
            process.kill()
        return Failed(problem)

    def close(self) -> None:
        for process in list(self._processes.values()):
            process.kill()
        self._threads.shutdown(wait=False, cancel_futures=True)


class _GraderProcess:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as it; it.serve({theirs.fileno()})"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isdir, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def ask(self, message: Any, timeout: float) -> Any:
        self._connection.send(message)
        if not self._connection.poll(timeout):
            raise TimeoutError
        if isinstance(reply := self._connection.recv(), UsersCodeFailed):
            raise reply
        return reply

    def kill(self) -> None:
        """End the process, and any that the function has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _checked_call(code: GraderCode, function: Callable[[Any, str], Any], record: Any, text: str) -> float | Failed:
    try:
        with users_call("call", code.modules):
            grade = function(record, text)
            grade = asyncio.run(grade) if inspect.iscoroutine(grade) else grade
    except UsersCodeFailed as error:
        return Failed(str(error))
    grade = grade.item() if getattr(grade, "ndim", None) == 0 else grade
    if not isinstance(grade, numbers.Real) or not math.isfinite(grade):
        return Failed(f"it returned {repr(grade)[:80]}; make it return a finite number")
    return float(grade)


def serve(descriptor: int) -> None:
    """Load the function that the first message carries, and then grade each record and text that follows."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError):
        code: GraderCode = connection.recv()
        try:
            with users_call("import", code.modules):
                function = code.function()
        except UsersCodeFailed as error:
            return connection.send(UsersCodeFailed(str(error)))
        connection.send(None)
        while True:
            connection.send(_checked_call(code, function, *connection.recv()))


def describe_failure(code: GraderCode, place: str, text: str, failed: Failed) -> str:
    """Say which function failed on which record and answer. `place` is the record's file and line."""
    return f"{code.key} {code.name} failed on {place}, with the answer {text[:200]!r}: {failed.problem}"
