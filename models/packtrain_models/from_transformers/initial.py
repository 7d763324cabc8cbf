"""Initialising a Transformers model from the seed, on a rank that never holds all of it.

The model's own initialisation is watched on tensors without values. Most tensors turn out to be one plain draw, of
which any part can then be made by itself. The others, which are few and small, are made whole by that initialisation.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.skeleton import Skeleton, in_one_line, quietly

CUSTOM_INITIALISATION_LIMIT = 1 << 28  # the most elements that a rank initialises as whole tensors


class Initialisation(NamedTuple):
    """How a tensor is initialised, as in `TensorSpec.initial` and `TensorSpec.spread`."""

    kind: Literal["normal", "ones", "zeros", "uniform", "own"] = "own"
    spread: float | None = None


class _Recorder(TorchDispatchMode):
    """Notes how each of the watched tensors was last written to. Writing to a tensor without values is skipped."""

    def __init__(self, watched: Collection[Tensor] = (), padded: Collection[Tensor] = ()) -> None:
        super().__init__()
        self._sizes = {tensor.untyped_storage(): tensor.numel() for tensor in watched}
        self._padded = {tensor.untyped_storage() for tensor in padded}
        self.initialisations: dict[torch.UntypedStorage, Initialisation] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else None
        is_in_place = func._opname.endswith("_") and torch.Tag.inplace_view not in func.tags
        if not (is_in_place and isinstance(target, Tensor) and target.is_meta):
            return func(*args, **kwargs)
        storage = target.untyped_storage()
        if target.numel() == self._sizes.get(storage):
            self.initialisations[storage] = _initialisation_by(func._opname, *args[1:])
        elif not (storage in self._padded and func._opname == "zero_"):  # as natively, the padding's row is drawn too
            self.initialisations[storage] = Initialisation()
        return target


def _initialisation_by(operator: str, *values: Any) -> Initialisation:
    """Return the initialisation that this in-place operator performs with these arguments."""
    if any(isinstance(value, Tensor) for value in values):
        return Initialisation()
    call: tuple[Any, ...] = operator, *values
    match call:
        case ("zero_",) | ("fill_", 0):
            return Initialisation("zeros")
        case ("fill_", 1):
            return Initialisation("ones")
        case ("normal_",) | ("normal_", 0):
            return Initialisation("normal", 1.0)
        case ("normal_", 0, spread) if spread > 0:
            return Initialisation("normal", spread)
        case ("uniform_", low, high) if low == -high < 0:
            return Initialisation("uniform", high)
    return Initialisation()


def _initialise(skeleton: Skeleton, recorder: _Recorder) -> None:
    for item in (*skeleton.modules.values(), *skeleton.parameters.values(), *skeleton.buffers.values()):
        vars(item).pop("_is_hf_initialized", None)
    try:
        with quietly(), torch.device("cpu"), recorder:
            skeleton.model.initialize_weights()
    except Exception as error:
        raise ModelError(f"its _init_weights fails on a model without values ({in_one_line(error)})") from None


def recorded_initialisations(skeleton: Skeleton) -> dict[str, Initialisation]:
    """Return how the model initialises each of its parameters and stored buffers."""
    padded = [module.weight for module in skeleton.modules.values() if isinstance(module, nn.Embedding)]
    recorder = _Recorder(list(skeleton.parameters.values()), padded)
    with torch.random.fork_rng(devices=()):
        _initialise(skeleton, recorder)
    initialisations = {
        name: recorder.initialisations.get(parameter.untyped_storage(), Initialisation())
        for name, parameter in skeleton.parameters.items()
    }
    return initialisations | dict.fromkeys(skeleton.stored_buffers, Initialisation())


def initialised_in_full(skeleton: Skeleton, names: Collection[str], seed: int) -> dict[str, Tensor]:
    """Return these parameters and buffers as the model's initialisation makes them. What it leaves out is NaN."""
    places = {}
    with _disable_current_modes(), torch.random.fork_rng(devices=()):
        for name in names:
            empty = skeleton.parameters.get(name, skeleton.buffers.get(name))
            assert empty is not None
            is_float = empty.is_floating_point()
            values = torch.full(empty.shape, torch.nan if is_float else 0, dtype=empty.dtype, device="cpu")
            values = nn.Parameter(values, empty.requires_grad) if name in skeleton.parameters else values
            for alias in skeleton.aliases.get(name, [name]):
                owner, _, attribute = alias.rpartition(".")
                places[name] = skeleton.model.get_submodule(owner), attribute
                setattr(*places[name], values)
        torch.default_generator.manual_seed(seed)
        _initialise(skeleton, _Recorder())
        return {name: getattr(*place).detach() for name, place in places.items()}


def custom_initial_values(
    written: str, names: Sequence[str], constants: Mapping[str, float], seed: int
) -> dict[str, Tensor]:
    """Return the initial values of these tensors. `constants` has those that only the model's constructor fills."""
    values = initialised_in_full(Skeleton(json.loads(written)), names, seed)
    return values | {name: torch.full_like(values[name], value) for name, value in constants.items()}
