"""Divides the tensors that an optimiser needs whole into units, each of which one rank updates. Pure arithmetic."""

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

NEWTON_SCHULZ_STEPS = 5  # of the Newton-Schulz iteration
EXPERTS_AT_ONCE = 1 << 24  # elements; one small expert at a time would leave a GPU idle
# The fp32 tensors of its weight's size that a user's optimiser is taken to make. The gathering's messages need fewer.
_USERS_TEMPORARIES = 3


class UpdateUnit(NamedTuple):
    """Names a tensor, or some consecutive experts of one, that is gathered on one rank, its owner, for an update."""

    name: str
    shape: Shape
    experts: range | None = None
    expert_offset: int = 0  # how many experts the rank holds before these

    @property
    def cost(self) -> int:
        """The cost is proportional to the work of orthogonalising the unit."""
        return math.prod(self.shape) * min(self.shape[-2:], default=1)


def units_of(table: ParameterTable, names: Sequence[str], expert: AxisPosition) -> list[UpdateUnit]:
    """Return these tensors' units, the costliest first, for a rank at this position in its expert-parallel group."""
    units = []
    for name in names:
        spec = table[name]
        if not spec.is_by_expert:
            units.append(UpdateUnit(name, spec.shape))
            continue
        (held,) = spec.placement.held_at(spec.shape, {"expert": expert})[0]
        experts_at_once = max(EXPERTS_AT_ONCE // math.prod(spec.shape[1:]), 1)
        for offset in range(0, len(held), experts_at_once):
            experts = held[offset : offset + experts_at_once]
            units.append(UpdateUnit(name, (len(experts), *spec.shape[1:]), experts, offset))
    return sorted(units, key=lambda unit: -unit.cost)


@functools.lru_cache(maxsize=1024)
def units_of_a_rank(config: ModelConfig, layout: Layout, seq_len: int, stage: int) -> list[UpdateUnit]:
    """Return the units that the stage's first rank owns. It gets the costliest of every round."""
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


def whole_slot_values(table: ParameterTable, units: Sequence[UpdateUnit]) -> int:
    """Count the values in the optimiser slots that the owner of these units keeps for them."""
    return sum(
        math.prod(shape) * math.prod(unit.shape) // table[unit.name].size
        for unit in units
        for _, shape in table[unit.name].whole_slots or ()
    )


def update_bytes(table: ParameterTable, units: Sequence[UpdateUnit], width: int) -> int:
    """Return the most device memory that updating one of these units takes."""

    def bytes_for(unit: UpdateUnit) -> int:
        size = math.prod(unit.shape)
        if not table[unit.name].by_matrix:
            return 4 * (2 + _USERS_TEMPORARIES) * size  # beside the weight and its gradient
        grams = 2 * size * min(unit.shape[-2:]) // max(unit.shape[-2:])
        return width * max(3 * size + grams, 4 * size)

    return max(map(bytes_for, units), default=0)


def orthogonalising_flops(shape: Shape) -> int:
    """Return the FLOPs of the Newton-Schulz iteration for a matrix, or a stack of matrices, of this shape."""
    short, long = sorted(shape[-2:])
    return math.prod(shape[:-2]) * NEWTON_SCHULZ_STEPS * 2 * short**2 * (2 * long + short)
