"""How a tensor is divided among the ranks, and over which of them its gradient is summed. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

# A GPU's fast kernels need each row of a matrix to begin on a multiple of 16 bytes.
_ALIGNMENT = 8

# The axes along which ranks hold the same values of a tensor. `expert_data` has the replicas with the same experts.
HolderAxes = tuple[str, ...]
DENSE_HOLDERS: HolderAxes = ("data", "context")
EXPERT_HOLDERS: HolderAxes = ("expert_data", "context")


def even_split(total: int, parts: int, index: int) -> range:
    """Return part number `index` of `total` items. The first `total % parts` parts get one item more."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


class AxisPosition(NamedTuple):
    """Where a rank stands along one axis of the layout."""

    ranks: int = 1
    rank: int = 0


Place = Mapping[str, AxisPosition]  # by axis; along an axis that is missing, the rank is alone


@dataclass(frozen=True)
class Units:
    """A section of a dimension, as `count` things of `width` elements that are never divided, such as heads."""

    count: int
    width: int = 1
    users: int = 1  # as a KV head has query heads. A unit's users are spread evenly, and it lives with the first.
    aligned: bool = False  # whether to keep each rank's count a multiple of 8 where the whole count is one

    @property
    def size(self) -> int:
        return self.count * self.width

    def held_at(self, position: AxisPosition) -> range:
        """Return the numbers of the units that this rank holds."""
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

    def held_at(self, size: int, position: AxisPosition) -> list[range]:
        """Return the elements that this rank holds of a dimension of this size, as one range for each section."""
        held = []
        start = 0
        for section in self.sections or (Units(size),):
            units = section.held_at(position)
            held.append(range(start + units.start * section.width, start + units.stop * section.width))
            start += section.size
        return held


@dataclass(frozen=True)
class Placement:
    """Which ranks hold which part of a tensor, and which of them contribute to its gradient.

    Every gradient is summed along `holder_axes`. `summed_over` names any further axes whose ranks each have a term of
    it. There, `sequence` is the tensor axis under sequence parallelism, and `embedding` joins the first and the last
    pipeline stage if they hold one tied table.
    """

    cuts: tuple[Cut, ...] = ()
    summed_over: tuple[str, ...] = ()

    def is_cut_over(self, axis: str) -> bool:
        return any(cut.axis == axis for cut in self.cuts)

    @property
    def holder_axes(self) -> HolderAxes:
        """The axes along which ranks hold the same values of the tensor. ZeRO partitions it over those ranks."""
        return EXPERT_HOLDERS if self.is_cut_over("expert") else DENSE_HOLDERS

    def held_at(self, shape: tuple[int, ...], place: Place) -> list[list[range]]:
        """Return, for each dimension, the ranges that this rank holds."""
        held = [[range(size)] for size in shape]
        for cut in self.cuts:
            held[cut.dim] = cut.held_at(shape[cut.dim], place.get(cut.axis, AxisPosition()))
        return held


WHOLE = Placement()  # every rank applies it to the same values
WHOLE_BETWEEN_LAYERS = Placement(summed_over=("sequence",))  # each rank may apply it to other tokens
WHOLE_WITHIN_LAYERS = Placement(summed_over=("tensor",))  # each rank applies it to its own heads, or part of the MLP
WHOLE_FOR_VOCABULARY = Placement(summed_over=("tensor", "embedding"))  # each rank uses the rows of its own tokens
VOCABULARY_ROWS = Placement((Cut(0),), summed_over=("embedding",))


def cut_along(dim: int, *sections: Units) -> Placement:
    """Place a tensor whose dimension `dim` is divided among the ranks of a tensor-parallel group."""
    return Placement((Cut(dim, sections),))


def by_expert(within: Placement = WHOLE) -> Placement:
    """Place a stack with one tensor for each expert along its first dimension. `within` places each of those."""
    cuts = (replace(cut, dim=cut.dim + 1) for cut in within.cuts)
    return Placement((Cut(0, axis="expert"), *cuts), within.summed_over)
