"""Rectangular parts of whole tensors. Pure arithmetic; imports no torch.

Every tensor is addressed as a matrix whose columns are its last dimension. A vector of n elements is n rows of one
column.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple


class Box(NamedTuple):
    """The rows from `top` and the columns from `left` of a whole tensor. `bottom` and `right` are excluded."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Box:
        """Return the box that covers all of a tensor of this shape."""
        if len(shape) < 2:
            return cls(0, math.prod(shape), 0, 1)
        return cls(0, math.prod(shape[:-1]), 0, shape[-1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def size(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: Box) -> Box | None:
        top = max(self.top, other.top)
        bottom = min(self.bottom, other.bottom)
        left = max(self.left, other.left)
        right = min(self.right, other.right)
        return Box(top, bottom, left, right) if top < bottom and left < right else None

    def within(self, outer: Box) -> tuple[slice, slice]:
        """Return the index of this box in an array that holds `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)

    def run(self, start: int, stop: int, limit: int) -> Iterator[Box]:
        """Yield the elements from `start` to `stop`, row by row, as boxes of one row or up to `limit` elements."""
        width = self.right - self.left
        while start < stop:
            row, column = divmod(start, width)
            if column or stop - start < width:
                end = min(width, column + stop - start)
                box = Box(self.top + row, self.top + row + 1, self.left + column, self.left + end)
            else:
                rows = min((stop - start) // width, max(limit // width, 1))
                box = Box(self.top + row, self.top + row + rows, self.left, self.right)
            yield box
            start += box.size


class Slice(NamedTuple):
    """A box of the whole tensor with this Hugging Face name."""

    name: str
    box: Box
