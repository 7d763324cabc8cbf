"""How a rank computes, and how it makes its parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from packtrain_models.blocks import Blocks
from packtrain_models.boxes import Slice
from packtrain_models.config import ModelConfig
from packtrain_models.devices.fast_paths import PLAIN, FastPaths
from packtrain_models.devices.segments import Scores
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.deferral import Deferral
from packtrain_models.layers.dispatch import ExpertGroup
from packtrain_models.layers.dropout import TokenKeys
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.offload import Offloader
from packtrain_models.parameters import ParameterTable, Shape
from packtrain_models.placement import AxisPosition, Place, Placement
from packtrain_models.quantization import Quantization
from packtrain_models.sharding import Sharding, boxes_of


class _Sharded(Protocol):
    sharding: Sharding


def sharding_of(parameter: Tensor) -> Sharding:
    """Return what a parameter that `Execution.parameter` has made holds of the parameter table's tensors."""
    return cast(_Sharded, parameter).sharding


def _slices(specs: ParameterTable, place: Place) -> tuple[Slice, ...]:
    return tuple(Slice(name, box) for name, spec in specs.items() for box in boxes_of(spec, place))


@dataclass(frozen=True)
class Execution:
    """Holds a rank's process groups, kernels and memory settings. None of them changes what the model computes."""

    tensor_group: TensorGroup = field(default_factory=TensorGroup)
    kernels: Kernels = field(default_factory=Kernels)
    dtype: torch.dtype = torch.float32
    recompute: str = "none"  # selective: the outputs of norms and activation functions; full: whole layers
    deferral: Deferral = field(default_factory=Deferral)
    expert_group: ExpertGroup = field(default_factory=ExpertGroup)
    context_group: ExchangeGroup = field(default_factory=ExchangeGroup)  # the ranks that share each sample's tokens
    has_tiles: bool = False  # whether any micro-batch is cut into several tiles
    fast_paths: FastPaths = PLAIN  # those that have passed their trials on this rank
    offloader: Offloader | None = None
    report_progress: Callable[[], None] = lambda: None  # is called often, so that a long pass is not taken for a hang
    # The memory estimate puts stand-ins for kernels here. Attention's last argument says whether there are sinks.
    attention: Callable[[Tensor, Tensor, Tensor, Scores, bool], Tensor] | None = None
    recurrent_kernels: Any = None
    token_keys: TokenKeys = field(default_factory=TokenKeys)  # for LoRA's dropout
    leaf: int = 0  # which of the rank's leaves this makes parameters for

    @property
    def leaves(self) -> list[Execution]:
        """This has an `Execution` for each of the rank's leaves. Only exact mode gives a rank more than one."""
        return [self, *(replace(self, leaf=leaf) for leaf in range(1, self.tensor_group.leaves_per_rank))]

    @property
    def place(self) -> Place:
        """This is the leaf's position on the axes that divide tensors."""
        group = self.tensor_group
        tensor = AxisPosition(group.size * group.leaves_per_rank, group.rank * group.leaves_per_rank + self.leaf)
        return {"tensor": tensor, "expert": self.expert_group.position}

    def register(
        self, owner: nn.Module, attribute: str, config: ModelConfig, *names: str, mirror: bool = False
    ) -> nn.Parameter:
        """Give `owner` this leaf's parameter for these tensors. A rank's leaves share a tensor that is not cut."""
        if self.leaf and not config.parameters[names[0]].placement.is_cut_over("tensor"):
            return owner.get_parameter(attribute)
        parameter = self.parameter(config, *names, mirror=mirror)
        owner.register_parameter(f"{attribute}_leaf{self.leaf}" if self.leaf else attribute, parameter)
        return parameter

    def parameter(self, config: ModelConfig, *names: str, mirror: bool = False) -> nn.Parameter:
        """Make an empty parameter for this rank's part of these tensors of the table, joined by rows."""
        specs = {name: config.parameters[name] for name in names}
        spec = specs[names[0]]
        shape = spec.shape_at(self.place)
        if len(names) > 1:
            shape = sum(self.rows(config, name) for name in names), *shape[1:]
        if spec.is_by_expert:
            shape = self.expert_group.capacity(spec.shape[0]), *shape[1:]
        blocks = self._blocks(spec.quantization, specs, shape) if spec.quantization else None
        values = torch.empty(blocks.bytes, dtype=torch.uint8) if blocks else torch.empty(shape, dtype=self.dtype)
        parameter = nn.Parameter(values, requires_grad=spec.trains)
        sharding = Sharding(_slices(specs, self.place), spec, mirror, self._summed_over(spec.placement), blocks)
        cast(_Sharded, parameter).sharding = sharding
        return parameter

    def rows(self, config: ModelConfig, name: str) -> int:
        """Return how many rows of a tensor this rank holds."""
        return config.parameters[name].shape_at(self.place)[0]

    def _blocks(self, quantization: Quantization, specs: ParameterTable, shape: Shape) -> Blocks:
        """Lay out the quantised blocks of a parameter that holds this rank's part of these tensors."""

        def blocks_at(place: Place) -> Blocks:
            return Blocks.of(quantization, _slices(specs, place), specs, shape)

        if not any(spec.is_by_expert for spec in specs.values()):
            return blocks_at(self.place)
        # The replicas' parameters must have one size; see `ExpertGroup.capacity`.
        ranks = self.expert_group.size
        counts = (blocks_at({**self.place, "expert": AxisPosition(ranks, rank)}).count for rank in range(ranks))
        return replace(blocks_at(self.place), capacity=max(counts))

    def _summed_over(self, placement: Placement) -> tuple[str, ...]:
        """Return the placement's axes as the mesh names them, without the tensor axis if its ranks compute the same."""
        in_the_mesh = {
            "tensor": "tensor" if self.tensor_group.size > 1 else None,
            "sequence": "tensor" if self.tensor_group.sequence else None,
        }
        return tuple(filter(None, (in_the_mesh.get(axis, axis) for axis in placement.summed_over)))
