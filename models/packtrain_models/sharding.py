"""Which part of which whole tensor a rank holds. Pure arithmetic; imports no torch.

Every tensor is addressed as a matrix whose columns are its last dimension. A vector of n elements is n rows of one
column.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from packtrain_models.four_bit import Blocks
from packtrain_models.parameters import TensorSpec, is_deferrable
from packtrain_models.placement import Place


class Box(NamedTuple):
    """Rows top..bottom and columns left..right of a whole tensor, ends excluded."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Box:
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
        """The index of this box in an array that holds `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)

    def run(self, start: int, stop: int, limit: int) -> Iterator[Box]:
        """Elements start..stop in row-major order, as boxes of at most `limit` elements (or one row)."""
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


def boxes_of(spec: TensorSpec, place: Place) -> list[Box]:
    """What a rank holds of this tensor. Stacked by rows, the boxes give its part in row-major order."""
    shape = spec.shape
    held = spec.placement.held_at(shape, place)
    if len(shape) < 2:
        shape = (*shape, 1)
        held = [*held, [range(1)]]
    (columns,) = held[-1]  # a fused tensor's sections lie along an earlier dimension
    rows = [range(1)]
    for size, ranges in zip(shape[:-1], held[:-1], strict=True):
        if sum(map(len, ranges)) == size:
            rows = [range(each.start * size, each.stop * size) for each in rows]
        else:
            starts = [index * size for each in rows for index in each]
            rows = [range(start + each.start, start + each.stop) for start in starts for each in ranges]
    return [Box(each.start, each.stop, columns.start, columns.stop) for each in rows]


class ParameterKind(NamedTuple):
    """All that decides when and where a parameter's gradient is summed, and how the parameter is updated.

    Parameters share a bucket only if their kinds are equal, and the engine knows nothing else of a bucket's members.
    """

    is_cut: bool  # False if every rank of the tensor-parallel group holds the same values
    is_by_expert: bool
    summed_over: tuple[str, ...]
    mirror: bool
    deferrable: bool  # whether a pipeline stage may put its gradient off until after the backward pass
    is_a_vector: bool
    trains: bool
    slots: tuple[str, ...]
    by_matrix: bool
    is_updated_whole: bool

    def counts_on(self, tensor_rank: int) -> bool:
        """Whether this rank's copy is the one to save, and to count in the gradient's norm."""
        return (self.is_cut or tensor_rank == 0) and not self.mirror


@dataclass(frozen=True)
class Sharding:
    """What a rank's parameter holds of the parameter table's tensors."""

    slices: tuple[Slice, ...]  # stacked by rows, they make the parameter
    spec: TensorSpec  # of the first slice's tensor; the others agree with it in how they train
    mirror: bool = False  # the last pipeline stage's copy of a tied embedding
    summed_over: tuple[str, ...] = ()  # the axes of the mesh, beside the replicas', whose ranks each have a term
    blocks: Blocks | None = None  # where the parameter holds the slices in four bits

    @functools.cached_property
    def kind(self) -> ParameterKind:
        spec = self.spec
        return ParameterKind(
            is_cut=spec.placement.is_cut_over("tensor"),
            is_by_expert=spec.is_by_expert,
            summed_over=self.summed_over,
            mirror=self.mirror,
            deferrable=is_deferrable(self.slices[0].name, spec),
            is_a_vector=len(spec.shape) <= 1,
            trains=spec.trains,
            slots=spec.slots,
            by_matrix=spec.by_matrix,
            is_updated_whole=spec.whole_slots is not None,
        )

    @property
    def size(self) -> int:
        return sum(box.size for _, box in self.slices)

    def run(self, start: int, stop: int, limit: int) -> Iterator[Slice]:
        """Elements start..stop of the flattened parameter, in order, as slices of whole tensors."""
        for name, box in self.slices:
            for part in box.run(max(start, 0), min(stop, box.size), limit):
                yield Slice(name, part)
            start = start - box.size
            stop = stop - box.size
