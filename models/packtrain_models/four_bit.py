"""Where the four-bit blocks of a rank's matrices lie. Pure arithmetic; imports no torch.

A block is 64 consecutive values of the flattened whole tensor, so none depends on the layout. A rank keeps each block
that it has any value of. Its parameter is a vector of bytes: the codes of all its blocks, two to a byte, and then each
one's scale in fp32.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from packtrain_models.parameters import ParameterTable, Shape
    from packtrain_models.sharding import Slice

BLOCK = 64
CODE_BYTES = BLOCK // 2
SCALE_BYTES = 4
BYTES_FOR_A_VALUE = (CODE_BYTES + SCALE_BYTES) / BLOCK
MISSING_LIBRARY = "four-bit weights need bitsandbytes; on every node, run `pip install 'bitsandbytes>=0.51'`"


class Runs(NamedTuple):
    """Stretches of a flattened whole tensor, at even steps."""

    name: str
    start: int
    length: int
    count: int  # type: ignore[assignment]
    step: int

    @property
    def are_alike(self) -> bool:
        """Whether each begins at the same place within its first block."""
        return self.count == 1 or self.step % BLOCK == 0

    @property
    def blocks_each(self) -> int:
        offset = self.start % BLOCK if self.are_alike else BLOCK - 1
        return -(-(offset + self.length) // BLOCK)

    @property
    def blocks(self) -> int:
        return self.count * self.blocks_each

    def numbers(self, first: int, last: int) -> np.ndarray:
        """Of these of its blocks, within the whole tensor. The very last may lie past that one's end."""
        run, within = np.divmod(np.arange(first, last), self.blocks_each)
        return (self.start + run * self.step) // BLOCK + within


@dataclass(frozen=True)
class Blocks:
    shape: Shape  # of the widened parameter
    runs: tuple[Runs, ...]
    room: int = 0  # the most blocks that any replica has of this parameter; what is to spare follows the scales

    @classmethod
    def of(cls, slices: Sequence[Slice], table: ParameterTable, shape: Shape) -> Blocks:
        runs = []
        for name, box in (each for each in slices if each.box.size):
            width = table[name].shape[-1]
            rows, columns = box.shape
            is_one_run = columns == width and width % BLOCK
            length, count = (box.size, 1) if is_one_run else (columns, rows)
            runs.append(Runs(name, box.top * width + box.left, length, count, width))
        return cls(shape, tuple(runs))

    @functools.cached_property
    def count(self) -> int:
        return sum(each.blocks for each in self.runs)

    @property
    def size(self) -> int:
        """In bytes."""
        return max(self.count, self.room) * (CODE_BYTES + SCALE_BYTES)

    @functools.cached_property
    def rows_are_alike(self) -> bool:
        """Then the widened blocks are a matrix with a row for each of the parameter's, as in most real models."""
        return bool(self.runs) and all(each.step % BLOCK == 0 for each in self.runs)
