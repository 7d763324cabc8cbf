"""The seam for an optimiser: the state that it keeps for each tensor, and its update. Costs no torch until it steps."""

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

    Each expert counts as a tensor by itself, and these are the shapes of its own slots.
    """

    slots: Mapping[str, Shape]


class Step(NamedTuple):
    number: int  # counts the updates from 1, without the skipped iterations
    lr: float  # with the scale of the tensor's group
    weight_decay: float  # that of its group, or else 0 for norms and biases
    betas: tuple[float, float]
    eps: float
    divisor: float  # of the gradients, for the loss's weight, its scale and the clipping


class TensorState(NamedTuple):
    """In fp32. An update changes the weight and the slots in place, and may overwrite the gradient."""

    weight: Tensor
    gradient: Tensor
    slots: Mapping[str, Tensor]  # they start as zeros


Stretches = Sequence[tuple[TensorState, Step]]
# Replaces the gradients of the tensors that are updated `by_matrix`, on all ranks, with this function of them. It is
# given [matrices, rows, columns] on one rank's device, in bf16 if that is the run's precision and otherwise in fp32.
ByMatrix = Callable[[Callable[["Tensor"], "Tensor"]], None]


class UpdateRule(Protocol):
    """It keeps nothing from one call to the next, so a checkpoint of the slots is all of its state."""

    def state_of(self, name: str, spec: TensorSpec) -> Partitioned | Whole: ...

    def update_partitions(self, states: Sequence[TensorState], step: Step) -> None:
        """Each is a flat stretch of several tensors, with padding between them whose gradient is zero."""

    def update_matrices(self, stretches: Stretches, by_matrix: ByMatrix) -> None:
        """The same for the tensors that are updated `by_matrix`. Every rank calls it, even one that has none."""
        return None

    def update_whole(self, name: str, state: TensorState, step: Step) -> None:
        """For a tensor whose state is `Whole`."""
        return None


class AdamW(UpdateRule):
    def state_of(self, name: str, spec: TensorSpec) -> Partitioned | Whole:
        return Partitioned(ADAMW_SLOTS)

    def update_partitions(self, states: Sequence[TensorState], step: Step) -> None:
        """Runs torch's fused kernel, which divides the gradients as it reads them."""
        from torch.optim.adamw import adamw

        weight = states[0].weight
        adamw(
            params=[each.weight for each in states],
            grads=[each.gradient for each in states],
            exp_avgs=[each.slots["exp_avg"] for each in states],
            exp_avg_sqs=[each.slots["exp_avg_sq"] for each in states],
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
    """The parameter table then tells saving, loading and the estimates what the optimiser keeps."""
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
