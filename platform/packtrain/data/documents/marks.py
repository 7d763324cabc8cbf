"""The high bits of a stored token, which mark untrained tokens and the second side of a preference pair."""

from __future__ import annotations

import numpy as np

UNTRAINED = np.uint32(1 << 31)  # set on a stored token that is no target
REJECTED = np.uint32(1 << 30)  # in a preference pair, set on the first token of the second conversation


def sides_of_pair(stored: np.ndarray) -> list[np.ndarray]:
    return np.split(stored & ~REJECTED, np.flatnonzero(stored & REJECTED))


def cut_pair(stored: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """Split a stored pair into its two sides, and cut them to fit in `room` tokens together.

    Where a pair is too long, each side has half of the room, and whatever the other does not need.
    """
    chosen, rejected = sides_of_pair(stored)
    chosen = chosen[: max(room // 2, room - len(rejected))]
    return chosen, rejected[: room - len(chosen)]
