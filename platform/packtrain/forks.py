"""Keep the processes that a user's program forks, such as a DataLoader's workers, from holding a driver's files open.

A lock, a pipe or a connection ends only when every process has closed it. So a forked copy would keep a run's folder
locked and its embedded cluster alive, and would hide the driver's death from the rescuers.
"""

from __future__ import annotations

import os
import socket
import weakref
from typing import IO

_files: weakref.WeakSet[IO[bytes] | socket.socket] = weakref.WeakSet()


def close_in_forks(file: IO[bytes] | socket.socket) -> None:
    """Have every process that is forked from this one close its copy of `file` at once."""
    _files.add(file)


def _close_inherited_files() -> None:
    while _files:
        _files.pop().close()


os.register_at_fork(after_in_child=_close_inherited_files)
