"""How a tensor is divided among the ranks, and over which of them its gradient is summed. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

# A GPU's fast kernels need each row of a matrix to begin on a multiple of 16 bytes.
_ALIGNMENT = 8


def even_split(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` items; the first `total % parts` parts get one more."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


class Position(NamedTuple):
    """Where a rank stands along one axis of the layout."""

    ranks: int = 1
    rank: int = 0


Place = Mapping[str, Position]  # by axis; along an axis that is missing, the rank is alone


@dataclass(frozen=True)
class Units:
    """A stretch of a dimension, as `count` things of `width` elements that are never divided: heads, for example."""

    count: int
    width: int = 1
    users: int = 1  # the things that are spread evenly may be a unit's users; it then lives with the first of them
    aligned: bool = False  # whether to keep each rank's count a multiple of 8 where the whole count is one

    @property
    def size(self) -> int:
        return self.count * self.width

    def held_at(self, position: Position) -> range:
        """The numbers of the units that this rank holds."""
        if self.aligned and self.count % _ALIGNMENT == 0 and self.count >= position.ranks * _ALIGNMENT:
            blocks = even_split(self.count // _ALIGNMENT, *position)
            return range(blocks.start * _ALIGNMENT, blocks.stop * _ALIGNMENT)
        users = even_split(self.count * self.users, *position)
        return range(-(-users.start // self.users), -(-users.stop // self.users))


@dataclass(frozen=True)
class Cut:
    """One dimension, divided over one axis of the layout.

    A fused tensor has several sections, of which each is divided by itself. With no sections, the dimension is divided
    evenly, element by element.
    """

    dim: int
    sections: tuple[Units, ...] = ()
    axis: str = "tensor"

    def units(self, size: int) -> tuple[Units, ...]:
        return self.sections or (Units(size),)

    def held_at(self, size: int, position: Position) -> list[range]:
        """The elements that this rank holds of a dimension of this size: one range for each section."""
        held = []
        start = 0
        for section in self.units(size):
            units = section.held_at(position)
            held.append(range(start + units.start * section.width, start + units.stop * section.width))
            start += section.size
        return held


@dataclass(frozen=True)
class Placement:
    """Every gradient is summed over the replicas that hold the same values. `summed_over` names the further axes whose
    ranks each have a term.

    `sequence` is the tensor axis under sequence parallelism. `embedding` joins the first and the last pipeline stage
    if they hold one tied table.
    """

    cuts: tuple[Cut, ...] = ()
    summed_over: tuple[str, ...] = ()

    def is_cut_over(self, axis: str) -> bool:
        return any(cut.axis == axis for cut in self.cuts)

    def held_at(self, shape: tuple[int, ...], place: Place) -> list[list[range]]:
        """For each dimension, the ranges that this rank holds."""
        held = [[range(size)] for size in shape]
        for cut in self.cuts:
            held[cut.dim] = cut.held_at(shape[cut.dim], place.get(cut.axis, Position()))
        return held


WHOLE = Placement()  # every rank applies it to the same values
WHOLE_BETWEEN_LAYERS = Placement(summed_over=("sequence",))  # each rank may apply it to other tokens
WHOLE_WITHIN_LAYERS = Placement(summed_over=("tensor",))  # each rank applies it to its own heads, or part of the MLP
WHOLE_FOR_VOCABULARY = Placement(summed_over=("tensor", "embedding"))  # each rank uses the rows of its own tokens
VOCABULARY_ROWS = Placement((Cut(0),), summed_over=("embedding",))


def cut_along(dim: int, *sections: Units) -> Placement:
    """Over the tensor axis."""
    return Placement((Cut(dim, sections),))


def by_expert(within: Placement = WHOLE) -> Placement:
    """For one tensor of each expert, stacked along a new first dimension. `within` places each expert's own."""
    cuts = (replace(cut, dim=cut.dim + 1) for cut in within.cuts)
    return Placement((Cut(0, axis="expert"), *cuts), within.summed_over)
