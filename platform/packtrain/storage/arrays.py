"""Reading NumPy's files from several threads."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator, Mapping

import numpy as np

# NumPy parses each array's header with `ast`, which in Python 3.11 raises a SystemError if two threads are in it.
_PARSING = threading.Lock()


@contextlib.contextmanager
def open_npz(content: bytes) -> Iterator[Mapping[str, np.ndarray]]:
    """Open the bytes of an `.npz` file. Only one thread at a time is inside this context."""
    with _PARSING, np.load(io.BytesIO(content)) as arrays:
        yield arrays
