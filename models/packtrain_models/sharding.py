"""Which part of which whole tensors a rank's parameter holds. Pure arithmetic; imports no torch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from packtrain_models.blocks import Blocks
from packtrain_models.boxes import Box, Slice
from packtrain_models.parameters import TensorSpec, is_deferrable
from packtrain_models.placement import HolderAxes, Place


def boxes_of(spec: TensorSpec, place: Place) -> list[Box]:
    """Return what a rank holds of this tensor. Stacked by rows, the boxes give its part in row-major order."""
    shape = spec.shape
    held = spec.placement.held_at(shape, place)
    if len(shape) < 2:
        shape = (*shape, 1)
        held = [*held, [range(1)]]
    (columns,) = held[-1]  # a fused tensor's sections lie along an earlier dimension
    row_runs = [range(1)]
    for size, sections in zip(shape[:-1], held[:-1], strict=True):
        if sum(map(len, sections)) == size:
            row_runs = [range(rows.start * size, rows.stop * size) for rows in row_runs]
        else:
            starts = [row * size for rows in row_runs for row in rows]
            row_runs = [range(start + section.start, start + section.stop) for start in starts for section in sections]
    return [Box(rows.start, rows.stop, columns.start, columns.stop) for rows in row_runs]


class ParameterKind(NamedTuple):
    """All that decides when and where a parameter's gradient is summed, and how the parameter is updated.

    Parameters share a bucket only if their kinds are equal, and the engine knows nothing else of a bucket's members.
    """

    is_cut: bool  # False if every rank of the tensor-parallel group holds the same values
    holder_axes: HolderAxes
    summed_over: tuple[str, ...]
    mirror: bool
    deferrable: bool  # whether a pipeline stage may put its gradient off until after the backward pass
    is_a_vector: bool
    is_over_the_vocabulary: bool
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
    spec: TensorSpec  # of the first slice's tensor; the others agree with it in their `treatment`
    mirror: bool = False  # whether it is the last pipeline stage's copy of a tied embedding
    summed_over: tuple[str, ...] = ()  # the axes of the mesh, beside the holders', whose ranks each have a term
    blocks: Blocks | None = None  # None unless it is quantised

    @functools.cached_property
    def kind(self) -> ParameterKind:
        spec = self.spec
        return ParameterKind(
            is_cut=spec.placement.is_cut_over("tensor"),
            holder_axes=spec.placement.holder_axes,
            summed_over=self.summed_over,
            mirror=self.mirror,
            deferrable=is_deferrable(self.slices[0].name, spec),
            is_a_vector=len(spec.shape) <= 1,
            is_over_the_vocabulary=spec.is_over_the_vocabulary,
            trains=spec.trains,
            slots=spec.slots,
            by_matrix=spec.by_matrix,
            is_updated_whole=spec.whole_slots is not None,
        )

    @property
    def size(self) -> int:
        """The number of values in the parameter, counted after dequantising if it is quantised."""
        return sum(box.size for _, box in self.slices)

    def run(self, start: int, stop: int, limit: int) -> Iterator[Slice]:
        """Yield the flattened parameter's elements from `start` to `stop`, as slices of up to `limit` elements."""
        for name, box in self.slices:
            for part in box.run(max(start, 0), min(stop, box.size), limit):
                yield Slice(name, part)
            start = start - box.size
            stop = stop - box.size
