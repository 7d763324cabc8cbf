"""Where the quantised blocks of a rank's matrices lie in the whole tensors. Pure arithmetic; imports no torch.

A rank keeps every block that it has any value of. Its parameter is a vector of bytes, which holds the codes of all its
blocks and then their scales.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packtrain_models.boxes import Slice
from packtrain_models.parameters import ParameterTable, Shape
from packtrain_models.quantization import Quantization


class Runs(NamedTuple):
    """Evenly spaced runs of values in a flattened whole tensor, such as a rank's columns of each row."""

    name: str
    start: int
    length: int
    count: int  # type: ignore[assignment]
    step: int
    block_size: int

    @property
    def have_one_offset(self) -> bool:
        """Whether every run begins at the same offset within its first block."""
        return self.count == 1 or self.step % self.block_size == 0

    @property
    def blocks_per_run(self) -> int:
        offset = self.start % self.block_size if self.have_one_offset else self.block_size - 1
        return -(-(offset + self.length) // self.block_size)

    @property
    def blocks(self) -> int:
        return self.count * self.blocks_per_run

    def block_numbers(self, first: int, last: int) -> np.ndarray:
        """Return the numbers in the whole tensor of these runs' blocks from `first` to `last`.

        The last number may lie past the tensor's end.
        """
        run, within = np.divmod(np.arange(first, last), self.blocks_per_run)
        return (self.start + run * self.step) // self.block_size + within


@dataclass(frozen=True)
class Blocks:
    """The blocks of one of a rank's parameters."""

    quantization: Quantization
    shape: Shape  # of the dequantised parameter
    runs: tuple[Runs, ...]
    capacity: int = 0  # the most blocks that any replica has of this parameter; the spare bytes follow the scales

    @classmethod
    def of(cls, quantization: Quantization, slices: Sequence[Slice], table: ParameterTable, shape: Shape) -> Blocks:
        """Find the blocks of a parameter that is made of these slices of whole tensors."""
        runs = []
        for name, box in slices:
            if not box.size:
                continue
            width = table[name].shape[-1]
            rows, columns = box.shape
            is_one_run = columns == width and width % quantization.block_size
            length, count = (box.size, 1) if is_one_run else (columns, rows)
            runs.append(Runs(name, box.top * width + box.left, length, count, width, quantization.block_size))
        return cls(quantization, shape, tuple(runs))

    @functools.cached_property
    def count(self) -> int:
        return sum(runs.blocks for runs in self.runs)

    @property
    def bytes(self) -> int:
        """The length of the parameter, which is a vector of bytes."""
        return max(self.count, self.capacity) * self.quantization.block_bytes

    @functools.cached_property
    def rows_have_one_offset(self) -> bool:
        """Whether every row of the parameter has as many blocks, at the same offset. That is so in most real models."""
        return bool(self.runs) and all(runs.step % runs.block_size == 0 for runs in self.runs)
