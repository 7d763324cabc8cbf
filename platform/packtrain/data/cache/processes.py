"""Tokenising parts in other processes. A chat template runs in Python, so threads would share one core for it.

`multiprocessing` would not do: it forks a process that has threads, or else runs the user's main script again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from packtrain.data.documents.tokenize import TokenizedPart, tokenize
from packtrain.errors import RunError


class TokenizingProcesses:
    """Runs `tokenize` in up to `count` processes, which start as they are needed and end when their input does."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by the thread that waits for each
        self._lock = threading.Lock()
        self._is_closed = False

    def submit(self, *arguments: Any) -> Future[TokenizedPart]:
        return self._threads.submit(self._call, arguments)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes.values():
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            with contextlib.suppress(BrokenPipeError), process:  # closes its pipes, and waits for it
                pass

    def _process_of_this_thread(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise CancelledError
            if threading.get_ident() not in self._processes:
                settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TOKENIZERS_PARALLELISM": "false"}
                self._processes[threading.get_ident()] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | settings,
                    process_group=0,  # Ctrl-C is for the parent
                )
            return self._processes[threading.get_ident()]

    def _call(self, arguments: tuple[Any, ...]) -> TokenizedPart:
        process = self._process_of_this_thread()
        assert process.stdin and process.stdout
        try:
            pickle.dump(arguments, process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise RunError(
                f"a process that tokenises ended with status {process.wait()}, perhaps for lack of memory; run the "
                "command again, which keeps what is done"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result


def _serve() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not mix with the results
    with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError), results:  # the parent has ended
        while True:
            arguments = pickle.load(sys.stdin.buffer)
            result: TokenizedPart | Exception
            try:
                result = tokenize(*arguments)
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            pickle.dump(result, results)
            results.flush()


if __name__ == "__main__":
    _serve()
