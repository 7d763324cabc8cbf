"""Who holds what: ranks, rank groups, replicas, and their rows of the global batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packtrain.errors import InputError
from packtrain.recipe.layout import Parallel
from packtrain.recipe.recipe import Recipe
from packtrain_models.architecture import TrainingNeeds
from packtrain_models.config import ModelConfig
from packtrain_models.placement import AxisPosition, even_split

# The sizes that a recipe states. `expert` adds no ranks: it divides the replicas into groups of that many.
AXES = ("tensor", "pipeline", "data", "expert", "context")
# The first of these varies fastest with the rank. A rank group, which lies on one node, is the ranks along the
# tensor axis. Those that exchange keys or tokens come next. Those along `expert_data` hold the same experts.
_ORDER = ("tensor", "context", "expert", "pipeline", "expert_data")
_MADE_OF = {"data": ("expert", "expert_data")}


@dataclass(frozen=True)
class Layout(Mapping[str, int]):
    """Holds the size of each axis, in the order of `AXES`. Ranks' positions are worked out here and nowhere else."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    expert: int = 1
    context: int = 1

    @classmethod
    def of(cls, parallel: Parallel, replicas: int) -> Layout:
        """Return the layout of the recipe's `parallel` section with this many replicas."""
        return cls(parallel.tensor, parallel.pipeline, replicas, parallel.expert, parallel.context)

    @classmethod
    def of_groups(cls, parallel: Parallel, groups: int) -> Layout:
        """Return the layout with as many replicas as this many rank groups make."""
        return cls.of(parallel, groups // cls.of(parallel, 1).groups)

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> Layout:
        """Read the layout from a metrics record or a layout event."""
        return cls(record["tp"], record["pp"], record["dp"], record.get("ep", 1), record.get("cp", 1))

    def as_fields(self) -> dict[str, int]:
        """Return the sizes as fields of a metrics record or an event. `ep` and `cp` appear only above 1."""
        further = {key: size for key, size in (("ep", self.expert), ("cp", self.context)) if size > 1}
        return {"tp": self.tensor, "pp": self.pipeline, "dp": self.data} | further

    def __getitem__(self, axis: str) -> int:
        if axis not in AXES:
            raise KeyError(axis)
        return getattr(self, axis)

    def __iter__(self) -> Iterator[str]:
        return iter(AXES)

    def __len__(self) -> int:
        return len(AXES)

    def __str__(self) -> str:
        context = f" x CP{self.context}" * (self.context > 1)
        expert = f" (EP{self.expert})" * (self.expert > 1)
        return f"TP{self.tensor}{context} x PP{self.pipeline} x DP{self.data}{expert}"

    @functools.cached_property
    def world_size(self) -> int:
        return self.tensor * self.context * self.pipeline * self.data

    @property
    def expert_data(self) -> int:
        """This many replicas hold each expert."""
        return self.data // self.expert

    @property
    def holders(self) -> int:
        """This many ranks hold the same dense weights. Their gradients are summed, and ZeRO partitions over them."""
        return self.data * self.context

    @property
    def expert_holders(self) -> int:
        """This many ranks hold the same experts' weights."""
        return self.expert_data * self.context

    @property
    def replica_size(self) -> int:
        """One replica has this many ranks."""
        return self.world_size // self.data

    @property
    def group_size(self) -> int:
        """One rank group has this many ranks."""
        return self.tensor

    @property
    def groups(self) -> int:
        """The layout has this many rank groups."""
        return self.world_size // self.group_size

    def group_of(self, rank: int) -> int:
        """Return the number of the rank group that this rank is in."""
        return rank // self.group_size

    def ranks_of_group(self, group: int) -> range:
        return range(group * self.group_size, (group + 1) * self.group_size)

    def rank(self, **place: int) -> int:
        """Return the rank with these indices along the axes. The index is 0 along any axis that is not named."""
        return sum(self._offsets(axis)[index] for axis, index in place.items())

    def place_of(self, rank: int) -> dict[str, AxisPosition]:
        """Return the rank's position along each axis."""
        place = {}
        for axis, size in self.items():
            index = 0
            for part in reversed(_MADE_OF.get(axis, (axis,))):
                index = index * getattr(self, part) + rank // self._stride(part) % getattr(self, part)
            place[axis] = AxisPosition(size, index)
        return place

    def ranks_along(self, axis: str, first: int) -> list[int]:
        """Return the ranks that differ from `first` along this axis only. `first` must have index 0 on the axis."""
        return [first + offset for offset in self._offsets(axis)]

    def groups_along(self, *axes: str) -> list[list[int]]:
        """Return all sets of ranks that differ along these axes only."""
        parts = [part for part in _ORDER if any(part in _MADE_OF.get(axis, (axis,)) for axis in axes)]
        offsets = self._spanned_by(parts)
        firsts = self._spanned_by([part for part in _ORDER if part not in parts])
        return [[first + offset for offset in offsets] for first in firsts]

    def _offsets(self, axis: str) -> list[int]:
        return self._spanned_by(_MADE_OF.get(axis, (axis,)))

    def _spanned_by(self, parts: Sequence[str]) -> list[int]:
        """Return, in order, the ranks whose index is 0 along all other parts of `_ORDER`."""
        ranks = [0]
        for part in parts:
            stride = self._stride(part)
            ranks = [index * stride + rank for index in range(getattr(self, part)) for rank in ranks]
        return ranks

    def _stride(self, part: str) -> int:
        return math.prod(getattr(self, earlier) for earlier in _ORDER[: _ORDER.index(part)])


def accumulation(global_size: int, replicas: int, micro_size: int) -> int:
    """Return the gradient accumulation: the number of micro-batches in an iteration on the busiest replica."""
    return -(-len(even_split(global_size, replicas, 0)) // micro_size)


def micro_batches(global_size: int, replicas: int, replica: int, micro_size: int) -> list[range]:
    """Return the replica's rows of the global batch, by micro-batch. All get equally many; the last may be empty."""
    rows = even_split(global_size, replicas, replica)
    count = accumulation(global_size, replicas, micro_size)
    return [rows[index * micro_size : (index + 1) * micro_size] for index in range(count)]


def dealt_micro_batches(global_size: int, replicas: int, replica: int, micro_size: int) -> list[range]:
    """Cut the global batch into micro-batches first, and then return the replica's, padded with empty ones.

    Unlike those of `micro_batches`, they are the same at any replica count.
    """
    count = -(-global_size // micro_size)
    local = [range(global_size)[n * micro_size : (n + 1) * micro_size] for n in even_split(count, replicas, replica)]
    return local + [range(0)] * (accumulation(global_size, replicas, micro_size) - len(local))


def describe_batch(global_size: int, replicas: int, micro_size: int) -> str:
    """Return the log's line on how the global batch is divided."""
    count = accumulation(global_size, replicas, micro_size)
    text = f"global batch {global_size} = micro {micro_size} x accumulation {count} x replicas {replicas}"
    spare = micro_size * count * replicas - global_size
    return f"{text}, less {spare} left empty" if spare else text


def size_problem(recipe: Recipe, size: object) -> str | None:
    """Return why a run cannot be resized to `size`, which counts devices with `parallel.devices` and else replicas."""
    parallel = recipe.parallel
    count = size if isinstance(size, int) and not isinstance(size, bool) else 0
    if parallel.devices:
        step = Layout.of(parallel, parallel.expert).world_size
        if count < 1:
            return f"{size!r} is no number of devices; use {step} or more"
        if count % step:
            return f"the recipe's parallel sizes need a multiple of {step} devices; use {count + -count % step}"
        return None
    if not 1 <= count <= (most := recipe.most_useful_replicas):
        return f"{size!r} replicas cannot share a global batch of {recipe.largest_batch}; use 1 to {most}"
    if count % parallel.expert:
        nearest = parallel.in_whole_steps(count)
        return f"parallel.expert is {parallel.expert}, so the replicas come in multiples of that; use {nearest}"
    return None


def check_layouts(recipe: Recipe, config: ModelConfig) -> None:
    """Raise an `InputError` if the model cannot be trained at the layout of any one of the recipe's phases."""
    for start in (1, *recipe.restarts):
        try:
            check_layout(recipe.at(start).parallel, config)
        except InputError as error:
            raise InputError(f"in the phase from iteration {start}, {error}" if start > 1 else str(error)) from None


def check_layout(parallel: Parallel, config: ModelConfig) -> None:
    """Raise an `InputError` if the model cannot be split as `parallel` asks."""
    if refusal := layout_refusal(Layout.of(parallel, parallel.expert), config):
        raise InputError(refusal)


def layout_refusal(layout: Layout, config: ModelConfig) -> str | None:
    """Return why the model cannot be split in this way, or None if it can."""
    needs = TrainingNeeds(layout.tensor, layout.pipeline, expert=layout.expert, context=layout.context)
    if refusal := config.architecture.refusal(needs):
        return refusal
    if layout.context > 1 and config.looks_ahead:
        return (
            f"parallel.context is {layout.context}, but this model's image tokens see later ones, which is not "
            "implemented across ranks; remove it"
        )
    for key, size in config.tensor_limits.items():
        if layout.tensor > size:
            return f"parallel.tensor is {layout.tensor} but the model's {key} is {size}; use {size} or less"
    layers = config.num_hidden_layers
    if layout.pipeline > layers:
        return f"parallel.pipeline is {layout.pipeline} but the model has {layers} layers; use {layers}"
    if layout.expert > (experts := most_expert_ranks(config)):
        found = (
            f"a layer has {experts} experts; use that many or fewer" if config.routers else "the model has no experts"
        )
        return f"parallel.expert is {layout.expert} but {found}" + "; remove it" * (not config.routers)
    return None


def most_expert_ranks(config: ModelConfig) -> int:
    """Return the largest expert-parallel size that the model allows, which is the fewest experts in any layer."""
    return min((router.experts for router in config.routers), default=1)
