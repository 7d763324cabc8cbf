"""Marking a folder of the cache as in use, so that pruning spares it. The mark goes with its process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import weakref
from pathlib import Path

SUFFIX = ".use"


class Claim:
    """Marks a folder as in use for as long as this object lives. Its file's time says when the folder was last used."""

    def __init__(self, folder: Path) -> None:
        with contextlib.suppress(OSError):  # what cannot be written cannot be pruned either
            folder.parent.mkdir(parents=True, exist_ok=True)
            file = os.open(folder.with_suffix(SUFFIX), os.O_RDWR | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, file)
            with open(folder.parent / SUFFIX, "a+b") as gate:
                fcntl.flock(gate, fcntl.LOCK_SH)  # waits for a pruning that is under way
                fcntl.flock(file, fcntl.LOCK_SH)
            os.utime(file)


def is_claimed(folder: Path) -> bool:
    try:
        with folder.with_suffix(SUFFIX).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def hold_back_claims(parent: Path, stack: contextlib.ExitStack) -> None:
    """Block new claims on the folders in `parent`, until the stack is closed."""
    parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(stack.enter_context(open(parent / SUFFIX, "a+b")), fcntl.LOCK_EX)  # noqa: SIM115
