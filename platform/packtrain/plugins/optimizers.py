"""The interface of an optimiser: the state that it keeps for each tensor, and its update.

This module imports torch only when an update runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ADAMW_SLOTS, Shape, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor


class Partitioned(NamedTuple):
    """The tensor is updated element by element, where ZeRO has put each. The slots have the tensor's own shape."""

    slots: tuple[str, ...]
    by_matrix: bool = False  # whether a part of the update needs each whole matrix, as Muon's does


class Whole(NamedTuple):
    """The engine gathers the tensor on one rank for its update. That rank keeps the slots, which may have any shape.

    Each expert counts as a tensor by itself, so `slots` has the shapes of one expert's slots.
    """

    slots: Mapping[str, Shape]


class UpdateSettings(NamedTuple):
    """Holds the hyperparameters of one update, for tensors of one parameter group."""

    number: int  # counts the updates from 1, without the skipped iterations
    lr: float  # with the scale of the tensor's group
    weight_decay: float  # that of its group, or else 0 for norms and biases
    betas: tuple[float, float]
    eps: float
    divisor: float  # the gradients must be divided by this, for the loss's weight, its scale and the clipping


class TensorState(NamedTuple):
    """Holds the fp32 tensors of an update. It changes the weight and slots in place, and may overwrite the gradient."""

    weight: Tensor
    gradient: Tensor
    slots: Mapping[str, Tensor]  # they start as zeros


# A stretch is a contiguous range of a rank's partition whose elements share their hyperparameters.
Stretches = Sequence[tuple[TensorState, UpdateSettings]]
# Replaces the gradients of the tensors that are updated `by_matrix`, on all ranks, with this function of them. It is
# given [matrices, rows, columns] on one rank's device, in bf16 if that is the run's precision and otherwise in fp32.
ByMatrix = Callable[[Callable[["Tensor"], "Tensor"]], None]


class UpdateRule(Protocol):
    """The engine calls an optimiser through this interface.

    An optimiser keeps nothing from one call to the next, so a checkpoint of the slots is all of its state.
    """

    def state_of(self, name: str, spec: TensorSpec) -> Partitioned | Whole:
        """Say which slots the optimiser keeps for this tensor, and whether it must see the tensor whole."""

    def update_partitions(self, states: Sequence[TensorState], step: UpdateSettings) -> None:
        """Update flat ranges of this rank's partitions, element by element.

        A range may span several tensors, with padding between them whose gradient is zero.
        """

    def update_matrices(self, stretches: Stretches, by_matrix: ByMatrix) -> None:
        """Update the flat ranges of the tensors that are `by_matrix`. Every rank calls this, even one that has none."""
        return None

    def update_whole(self, name: str, state: TensorState, step: UpdateSettings) -> None:
        """Update one tensor whose state is `Whole`, on the rank that has gathered it."""
        return None


class AdamW(UpdateRule):
    """Updates every tensor with AdamW, within ZeRO's partitions."""

    def state_of(self, name: str, spec: TensorSpec) -> Partitioned | Whole:
        return Partitioned(ADAMW_SLOTS)

    def update_partitions(self, states: Sequence[TensorState], step: UpdateSettings) -> None:
        """Run torch's fused kernel, which divides the gradients as it reads them."""
        from torch.optim.adamw import adamw

        weight = states[0].weight
        adamw(
            params=[state.weight for state in states],
            grads=[state.gradient for state in states],
            exp_avgs=[state.slots["exp_avg"] for state in states],
            exp_avg_sqs=[state.slots["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=list(weight.new_full((len(states),), step.number - 1).unbind()),
            fused=True,
            grad_scale=weight.new_full((), step.divisor),
            amsgrad=False,
            beta1=step.betas[0],
            beta2=step.betas[1],
            lr=step.lr,
            weight_decay=step.weight_decay,
            eps=step.eps,
            maximize=False,
        )


def with_slots_of(optimizer: UpdateRule, config: ModelConfig) -> ModelConfig:
    """Return the config with the optimiser's slots in its parameter table, for saving, loading and the estimates."""
    changes = {}
    for name, spec in config.parameters.items():
        if not spec.trains:
            continue
        state = optimizer.state_of(name, spec)
        if isinstance(state, Whole):
            experts = spec.shape[: spec.is_by_expert]
            shapes = tuple((slot, (*experts, *shape)) for slot, shape in state.slots.items())
            changed = replace(spec, slots=(), whole_slots=shapes, by_matrix=False)
        else:
            changed = replace(spec, slots=state.slots, whole_slots=None, by_matrix=state.by_matrix)
        if changed != spec:
            changes[name] = changed
    return config.with_changes(changes)
