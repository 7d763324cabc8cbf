"""The whole tensors that an optimiser asks for, in the units that one rank takes at a time. Pure arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from packtrain.layout.ranks import Layout
from packtrain.layout.stages import stage_tensors
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ParameterTable, Shape
from packtrain_models.placement import AxisPosition

EXPERTS_AT_ONCE = 1 << 24  # elements; one small expert at a time would leave a GPU idle


class Unit(NamedTuple):
    """A tensor, or some consecutive experts of one."""

    name: str
    shape: Shape
    experts: range | None = None
    earlier: int = 0  # the experts that the rank holds before these

    @property
    def cost(self) -> int:
        """In proportion to the work of orthogonalising it."""
        return math.prod(self.shape) * min(self.shape[-2:], default=1)


def units_of(table: ParameterTable, names: Sequence[str], expert: AxisPosition) -> list[Unit]:
    """The costliest first, for a rank at this place among those that share the experts."""
    units = []
    for name in names:
        spec = table[name]
        if not spec.is_by_expert:
            units.append(Unit(name, spec.shape))
            continue
        (held,) = spec.placement.held_at(spec.shape, {"expert": expert})[0]
        step = max(EXPERTS_AT_ONCE // math.prod(spec.shape[1:]), 1)
        for earlier in range(0, len(held), step):
            experts = held[earlier : earlier + step]
            units.append(Unit(name, (len(experts), *spec.shape[1:]), experts, earlier))
    return sorted(units, key=lambda unit: -unit.cost)


@functools.lru_cache(maxsize=1024)
def units_of_a_rank(config: ModelConfig, layout: Layout, seq_len: int, stage: int) -> list[Unit]:
    """Those of the stage's first rank, which owns the costliest of every round."""
    table = config.parameters
    names = _gathered(config, layout.pipeline, seq_len)[stage]
    units = []
    for by_expert, holders in ((False, layout.holders), (True, layout.expert_holders)):
        alike = [name for name in names if table[name].is_by_expert == by_expert]
        units += units_of(table, alike, AxisPosition(layout.expert, 0))[:: holders * layout.tensor]
    return units


@functools.lru_cache(maxsize=256)
def _gathered(config: ModelConfig, stages: int, seq_len: int) -> list[list[str]]:
    by_stage = stage_tensors(config, stages, seq_len)
    return [[name for name in names if config.parameters[name].is_gathered] for names in by_stage]


def whole_slot_values(table: ParameterTable, units: Sequence[Unit]) -> int:
    """That the owner of these units keeps."""
    return sum(
        math.prod(shape) * math.prod(unit.shape) // table[unit.name].size
        for unit in units
        for _, shape in table[unit.name].whole_slots or ()
    )


def update_bytes(table: ParameterTable, units: Sequence[Unit], width: int) -> int:
    """The most that the owner of these units has on its device for one of them, beside a user's own temporaries."""

    def of(unit: Unit) -> int:
        size = math.prod(unit.shape)
        if not table[unit.name].by_matrix:
            return 4 * 4 * size  # the weight and its gradient, and a message to and from each group
        grams = 2 * size * min(unit.shape[-2:]) // max(unit.shape[-2:])
        return width * max(3 * size + grams, 4 * size)

    return max(map(of, units), default=0)
