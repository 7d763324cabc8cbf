"""Finding the recipe's optimiser, and adapting a user's class to the engine's `UpdateRule`."""

from __future__ import annotations

import functools
import pickle
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle

from packtrain.errors import InputError
from packtrain.plugins.imports import code_digest
from packtrain.plugins.muon import Muon
from packtrain.plugins.optimizers import AdamW, Partitioned, TensorState, UpdateSettings, Whole
from packtrain.plugins.user_code import Modules, loading, users_call
from packtrain.recipe.learning import Optim
from packtrain_models.parameters import ADAMW_SLOTS, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor


# A user's optimiser that names AdamW's two slots gets them in this order. That keeps its tensors out of the buckets
# of those that it leaves to AdamW. Checkpoints hold the order, so it cannot change.
_USERS_ADAMW_SLOTS = ADAMW_SLOTS[::-1]


class Optimizer(Protocol):
    """An optimiser updates the weights. It needs no knowledge of the layout, and keeps its state in its slots alone.

    Its class is called with the recipe's `optim.options`, on the driver and on each rank.
    """

    def slots(self, name: str, shape: tuple[int, ...]) -> Sequence[str] | Mapping[str, Sequence[int]] | None:
        """Name the fp32 tensors to keep for this weight, which start as zeros. None leaves the weight to AdamW.

        With names alone, the update must work element by element, and is given flat ranges that span several weights.
        With a shape for each name, it is given the whole weight, or one expert's.
        """

    def update(self, weight: Tensor, gradient: Tensor, slots: Mapping[str, Tensor], step: UpdateSettings) -> None:
        """Change `weight` and `slots` in place. The gradient is that of the mean loss, after clipping.

        `step` has the update's `number`, from 1, and the weight's `lr`, `weight_decay`, `betas` and `eps`.
        """


@dataclass(frozen=True)
class UserOptimizer(AdamW):
    """Adapts a user's `Optimizer` to the engine. The weights for which it names no slots are left to AdamW."""

    kind: str
    options: dict[str, Any]
    pickled: bytes
    modules: Modules

    def __reduce__(self) -> tuple[Any, ...]:
        return UserOptimizer, (self.kind, self.options, self.pickled, self.modules)

    @functools.cached_property
    def _instance(self) -> Optimizer:
        with self.modules.importable():
            return pickle.loads(self.pickled)(**self.options)

    def state_of(self, name: str, spec: TensorSpec) -> Partitioned | Whole:
        with loading("optim.kind", self.kind, None):
            slots = self._instance.slots(name, spec.shape[spec.is_by_expert :])
        if slots is None:
            return super().state_of(name, spec)
        if not isinstance(slots, Mapping | list | tuple) or not all(map(_is_a_slots_name, slots)):
            raise InputError(
                f"optim.kind {self.kind}: slots() gave {slots!r} for {name}; return a tuple of words other than "
                "weight, a mapping from such words to shapes, or None"
            )
        if not isinstance(slots, Mapping):
            names = tuple(dict.fromkeys(slots))
            return Partitioned(_USERS_ADAMW_SLOTS if names == ADAMW_SLOTS else names)
        if not all(map(_is_a_shape, slots.values())):
            raise InputError(f"optim.kind {self.kind}: slots() gave {slots!r} for {name}; a shape is a tuple of sizes")
        return Whole({slot: tuple(shape) for slot, shape in slots.items()})

    def update_partitions(self, states: Sequence[TensorState], step: UpdateSettings) -> None:
        if left_to_adamw := [state for state in states if _is_left_to_adamw(state)]:
            super().update_partitions(left_to_adamw, step)
        for state in states:
            if not _is_left_to_adamw(state):
                self._update(state, step)

    def update_whole(self, name: str, state: TensorState, step: UpdateSettings) -> None:
        self._update(state, step)

    def _update(self, state: TensorState, step: UpdateSettings) -> None:
        gradient = state.gradient.div_(step.divisor)
        with users_call("optimiser", self.modules):
            self._instance.update(state.weight, gradient, state.slots, step._replace(divisor=1.0))


def _is_left_to_adamw(state: TensorState) -> bool:
    return tuple(state.slots) == ADAMW_SLOTS


def _is_a_slots_name(name: object) -> bool:
    return isinstance(name, str) and name != "weight" and bool(re.fullmatch(r"\w+", name))


def _is_a_shape(shape: object) -> bool:
    return isinstance(shape, list | tuple) and all(isinstance(size, int) and size > 0 for size in shape)


def optimizer_digest(optim: Optim) -> str | None:
    """Hash the code of the user's own optimiser. A built-in one has none."""
    if ":" not in optim.kind:
        return None
    with loading("optim.kind", optim.kind, optim.path):
        return code_digest(optim.kind, optim.path, pkgutil.resolve_name(optim.kind))


def load_optimizer(optim: Optim) -> AdamW:
    """Return the recipe's optimiser. A user's class is imported and created once, so that its mistakes show early."""
    if optim.kind in ("adamw", "muon"):
        return Muon() if optim.kind == "muon" else AdamW()
    with loading("optim.kind", optim.kind, optim.path):
        optimizer_class = pkgutil.resolve_name(optim.kind)
    if missing := [name for name in ("slots", "update") if not callable(getattr(optimizer_class, name, None))]:
        raise InputError(
            f"optim.kind {optim.kind} has no method {missing[0]}; see packtrain.Optimizer. A class of torch.optim "
            "cannot serve, since its state would not follow a change of the layout"
        )
    with loading("optim.kind", optim.kind, optim.path):
        optimizer_class(**optim.options)
        pickled = cloudpickle.dumps(optimizer_class)
    return UserOptimizer(optim.kind, optim.options, pickled, Modules.around(optim.kind, optim.path))
