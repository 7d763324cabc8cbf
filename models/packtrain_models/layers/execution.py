"""How a rank computes, and its parameters. Each is created empty, with its Sharding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.devices.fast_paths import PLAIN, FastPaths
from packtrain_models.four_bit import Blocks
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.deferral import Deferral
from packtrain_models.layers.dispatch import ExpertGroup
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.layers.four_bit import widened
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.offload import Offloader
from packtrain_models.parameters import ParameterTable
from packtrain_models.placement import Place, Placement, Position
from packtrain_models.sharding import Sharding, Slice, boxes_of


class _Sharded(Protocol):
    sharding: Sharding


def sharding_of(parameter: Tensor) -> Sharding:
    return cast(_Sharded, parameter).sharding


def _slices(specs: ParameterTable, place: Place) -> tuple[Slice, ...]:
    return tuple(Slice(name, box) for name, each in specs.items() for box in boxes_of(each, place))


@dataclass(frozen=True)
class Execution:
    """None of it changes the result."""

    group: TensorGroup = field(default_factory=TensorGroup)
    kernels: Kernels = field(default_factory=Kernels)
    dtype: torch.dtype = torch.float32
    recompute: str = "none"  # selective: the outputs of norms and activation functions; full: whole layers
    deferral: Deferral = field(default_factory=Deferral)
    experts: ExpertGroup = field(default_factory=ExpertGroup)
    context: ExchangeGroup = field(default_factory=ExchangeGroup)  # the ranks that share each sample's tokens
    has_tiles: bool = False  # whether any micro-batch comes in several
    fast_paths: FastPaths = PLAIN  # those that have passed their trials on this rank
    offloader: Offloader | None = None
    advanced: Callable[[], None] = lambda: None  # is called often within a long pass, which is so told from a hang

    @property
    def place(self) -> Place:
        return {"tensor": Position(self.group.size, self.group.rank), "expert": self.experts.position}

    def parameter(self, config: ModelConfig, *names: str, mirror: bool = False) -> nn.Parameter:
        """An empty one, for this rank's part of these tensors of the parameter table, stacked by rows."""
        specs = {name: config.parameters[name] for name in names}
        spec = specs[names[0]]
        shape = spec.shape_at(self.place)
        if len(names) > 1:
            shape = sum(self.rows(config, name) for name in names), *shape[1:]
        if spec.is_by_expert:
            shape = self.experts.room(spec.shape[0]), *shape[1:]
        slices = _slices(specs, self.place)
        blocks = Blocks.of(slices, specs, shape) if spec.quantized else None
        if blocks and spec.is_by_expert:  # the replicas' parameters must have one size; see `ExpertGroup.room`
            size = self.experts.size
            places = ({**self.place, "expert": Position(size, rank)} for rank in range(size))
            blocks = replace(blocks, room=max(Blocks.of(_slices(specs, each), specs, shape).count for each in places))
        values = torch.empty(blocks.size, dtype=torch.uint8) if blocks else torch.empty(shape, dtype=self.dtype)
        parameter = nn.Parameter(values, requires_grad=spec.trains)
        cast(_Sharded, parameter).sharding = Sharding(slices, spec, mirror, self._summed_over(spec.placement), blocks)
        return parameter

    def values(self, parameter: Tensor, part: slice = slice(None)) -> Tensor:
        """This part of its first dimension, in the training precision. If that must be widened, do not keep it."""
        blocks = sharding_of(parameter).blocks
        if blocks:
            return widened(parameter, blocks, self.dtype, part)
        return parameter if part == slice(None) else parameter[part]

    def rows(self, config: ModelConfig, name: str) -> int:
        """How many rows of a tensor this rank holds."""
        return config.parameters[name].shape_at(self.place)[0]

    def _summed_over(self, placement: Placement) -> tuple[str, ...]:
        """The placement's axes as the mesh has them, without the tensor axis where its ranks all have the same."""
        in_the_mesh = {
            "tensor": "tensor" if self.group.size > 1 else None,
            "sequence": "tensor" if self.group.sequence else None,
        }
        return tuple(filter(None, (in_the_mesh.get(axis, axis) for axis in placement.summed_over)))
