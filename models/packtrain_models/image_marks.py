"""How token ids stand for an image. This is host arithmetic, and imports no torch.

Each position that an image's features will fill holds a marked id in place of the tokenizer's placeholder. Together
the marked ids spell the image's key, which is a hash of its content. So whatever hashes, sorts, stores or compares
tokens tells two images apart, and needs no second list beside the tokens.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

IMAGE = 1 << 29  # is set on every id of an image. The token cache uses the two bits above it.
_FIRST = 1 << 28
_LAST = 1 << 27
_BITS = 27  # of the key in each id
FEWEST_TOKENS = 3  # that can spell a key
KEY_DIGITS = 20


class ImageSpan(NamedTuple):
    """One use of an image among some tokens. A processor may put ordinary tokens between its rows or its tiles."""

    key: str
    start: int
    stop: int
    tokens: int  # the marked ids from `start` to `stop`


def marked_ids(key: str, count: int) -> np.ndarray:
    """Return the `count` ids that stand for the image with this key."""
    pieces = [int(key, 16) >> (_BITS * place) & (_LAST - 1) for place in range(FEWEST_TOKENS)]
    ids = np.resize(np.array(pieces, np.uint32), count) | np.uint32(IMAGE)
    ids[0] |= _FIRST
    ids[-1] |= _LAST
    return ids


def is_image(ids: np.ndarray) -> np.ndarray:
    return ids.astype(np.int64, copy=False) & IMAGE != 0


def _ends(ids: np.ndarray, end: int) -> np.ndarray:
    return np.flatnonzero(ids.astype(np.int64, copy=False) & (IMAGE | end) == IMAGE | end)


def images_in(ids: np.ndarray) -> list[ImageSpan]:
    """Find the images among these ids, which must hold each of them whole."""
    spans = []
    for first, last in zip(_ends(ids, _FIRST).tolist(), _ends(ids, _LAST).tolist(), strict=True):
        marked = ids[first : last + 1][is_image(ids[first : last + 1])]
        pieces = enumerate(marked[:FEWEST_TOKENS].tolist())
        key = sum((piece & (_LAST - 1)) << (_BITS * place) for place, piece in pieces)
        spans.append(ImageSpan(f"{key:0{KEY_DIGITS}x}", first, last + 1, len(marked)))
    return spans


def length_with_whole_images(ids: np.ndarray) -> int:
    """Return the number of ids before an image that the end of `ids` cuts in two, or of all ids if it cuts none."""
    firsts = _ends(ids, _FIRST)
    return int(firsts[-1]) if len(firsts) > len(_ends(ids, _LAST)) else len(ids)
