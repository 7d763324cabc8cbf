"""The built-in source `builtin:corners`: pictures of one coloured shape, and the question of which corner it is in."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

QUESTION = "In which corner is the shape?"
CORNERS = ("Top left.", "Top right.", "Bottom left.", "Bottom right.")
_SIDE = 64


def corner_records(count: int = 512, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Yield records whose images are PPM files, which have the same bytes with any version of any library."""
    draw = random.Random(seed).random
    rows, columns = np.mgrid[:_SIDE, :_SIDE]
    for number in range(count):
        corner = number % len(CORNERS)
        top, left = (_SIDE // 2 * half + 10 + int(12 * draw()) for half in divmod(corner, 2))
        down, across, radius = abs(rows - top), abs(columns - left), 5 + int(5 * draw())
        distance = (np.hypot(down, across), np.maximum(down, across), down + across)[int(3 * draw())]
        ink, paper = ([int(least + span * draw()) for _ in "rgb"] for least, span in ((0, 160), (200, 56)))
        pixels = np.where(distance[..., None] <= radius, ink, paper).astype(np.uint8)
        image = b"P6 %d %d 255\n" % (_SIDE, _SIDE) + pixels.tobytes()
        turns = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": CORNERS[corner]}]
        yield {"messages": turns, "images": [image]}
