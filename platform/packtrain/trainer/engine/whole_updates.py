"""The parts of an optimiser's step that need whole tensors. One rank computes each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from packtrain.layout.stages import stage_tensors
from packtrain.layout.updates import UpdateUnit
from packtrain.node.launch import RunSpec
from packtrain.plugins.optimizers import TensorState
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.gathering import Gathering, Round
from packtrain_models.placement import HolderAxes


class WholeUpdates:
    """Gathers each tensor that the optimiser needs whole on its owner, updates it there, and scatters the result."""

    def __init__(self, run: RunSpec, mesh: Mesh, states: Mapping[Bucket, TensorState], leaves_per_rank: int) -> None:
        table = self._table = run.config.parameters
        self._states = states
        self._is_exact = run.recipe.train.exact
        self._device = torch.device("cpu") if run.recipe.memory.offload else mesh.device
        self._matrix_dtype = torch.bfloat16 if run.precision == "bf16" else torch.float32
        on_this_stage = stage_tensors(run.config, mesh.pipeline.size, run.longest_sample)[mesh.pipeline.index]
        kinds: dict[tuple[bool, HolderAxes], list[str]] = {}
        for name in (name for name in on_this_stage if table[name].is_gathered):
            kinds.setdefault((table[name].by_matrix, table[name].placement.holder_axes), []).append(name)
        self._gatherings = [
            (by_matrix, Gathering(table, names, list(states), mesh, run.recipe.parallel.zero > 0, leaves_per_rank))
            for (by_matrix, _), names in kinds.items()
        ]
        self.slots: dict[UpdateUnit, dict[str, Tensor]] = {}  # of the units that this rank owns
        for gathering, round_ in self._rounds(by_matrix=False):
            if unit := gathering.owned(round_):
                self.slots[unit] = {
                    slot: torch.zeros((len(unit.experts), *shape[1:]) if unit.experts else shape, device=self._device)
                    for slot, shape in table[unit.name].whole_slots or ()
                }

    def _rounds(self, by_matrix: bool) -> Iterator[tuple[Gathering, Round]]:
        return (
            (gathering, round_)
            for is_by_matrix, gathering in self._gatherings
            if is_by_matrix == by_matrix
            for round_ in gathering.rounds
        )

    def _weight(self, bucket: Bucket) -> Tensor:
        return self._states[bucket].weight

    def _gradient(self, bucket: Bucket) -> Tensor:
        return self._states[bucket].gradient

    def by_matrix(self, change: Callable[[Tensor], Tensor]) -> None:
        """Replace the gradient of each `by_matrix` tensor with `change` of it, given as [matrices, rows, columns]."""
        dtype = self._matrix_dtype
        for gathering, round_ in self._rounds(by_matrix=True):
            values = gathering.gather(round_, self._gradient, dtype)
            if (unit := gathering.owned(round_)) and values is not None:
                matrices = values.view(-1, *self._table[unit.name].unstacked_shape[-2:])
                if self._is_exact and unit.experts:  # which experts are in one unit depends on the expert size
                    for matrix in matrices.split(1):
                        matrix.copy_(change(matrix.clone()))
                else:
                    values = change(matrices).reshape(values.shape)
            gathering.scatter(round_, values, self._gradient, dtype)

    def run(self, update: Callable[[str, TensorState], None]) -> None:
        """Call `update` for each tensor, or each expert, whose optimiser state is `Whole`, on the rank that owns it."""
        for gathering, round_ in self._rounds(by_matrix=False):
            weight = gathering.gather(round_, self._weight, torch.float32)
            gradient = gathering.gather(round_, self._gradient, torch.float32)
            if (unit := gathering.owned(round_)) and weight is not None and gradient is not None:
                weight = weight.to(self._device)
                for state in _by_expert(unit, TensorState(weight, gradient.to(self._device), self.slots[unit])):
                    update(unit.name, state)
            gathering.scatter(round_, weight, self._weight, torch.float32)


def _by_expert(unit: UpdateUnit, state: TensorState) -> list[TensorState]:
    if not unit.experts:
        return [state]
    return [
        TensorState(state.weight[n], state.gradient[n], {slot: values[n] for slot, values in state.slots.items()})
        for n in range(len(unit.experts))
    ]
