"""What attention and the MLP have in common: each is a branch of the residual stream, with a norm before or after."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from packtrain_models.architecture import AttentionWork, Setting
from packtrain_models.parameters import ParameterTable, TensorSpec, trains
from packtrain_models.parts.elementwise import Elementwise, Norm
from packtrain_models.parts.linear import LinearUse
from packtrain_models.parts.rope import Rope
from packtrain_models.placement import Position
from packtrain_models.routing import Router


class Moment(NamedTuple):
    """What a sublayer holds at one point of its backward pass, in bytes for each token."""

    activations: float
    deferred: float = 0  # the factors of its weights' gradients that wait by then, if the schedule defers them


class SublayerActivations(NamedTuple):
    """Bytes for each token, without the norm after the sublayer."""

    output_has_gradient: bool
    saved: float  # for its backward pass
    saved_early: float  # the part of that which exists when its forward pass is fullest
    forward: float  # what that moment holds beside the earlier sublayers' tensors, `saved_early` and its input
    backward: Sequence[Moment]  # in the order of the backward pass, each with what is still saved
    deferred: float  # the factors of all its weights' gradients
    last_weight_trains: bool
    mask: float = 0  # in bytes, whatever the tokens
    keys: float = 0  # and values, which a block keeps of all of its tiles
    in_products: Mapping[str, float] = MappingProxyType({})  # as `LayerActivations.in_products`, for its own tensors


def any_trains(table: ParameterTable, *parts: Elementwise | None) -> bool:
    return any(trains(table, name) for part in parts if part for name in part.tensors())


@dataclass(frozen=True)
class Sublayer(abc.ABC):
    name: str  # its module's, in Transformers
    hidden_size: int
    _: KW_ONLY
    before: Norm | None = None
    after: Norm | None = None
    # Whether it can be given any part of a sample's tokens, and adds to its matrices' gradients by itself.
    takes_tiles: ClassVar[bool] = False

    @abc.abstractmethod
    def own_tensors(self) -> dict[str, TensorSpec]:
        """All but those of the norms before and after it."""

    @abc.abstractmethod
    def linear_layers(self) -> Sequence[Sequence[str]]:
        """The modules of each, in their order of use. Those of one layer have one input, and are fused."""

    @abc.abstractmethod
    def activations(self, table: ParameterTable, input_has_gradient: bool, on: Setting) -> SublayerActivations:
        """`input_has_gradient` is also true if only the norm before the sublayer trains."""

    @abc.abstractmethod
    def elementwise_values(self, on: Setting) -> float:
        """As `Layer.elementwise_values`, without the norms and the residual stream."""

    @property
    @abc.abstractmethod
    def tensor_limits(self) -> Mapping[str, int]:
        """As `Architecture.tensor_limits`."""

    @property
    def attention(self) -> Sequence[AttentionWork]:
        return ()

    @property
    def ropes(self) -> Sequence[Rope]:
        return ()

    @property
    def routers(self) -> Sequence[Router]:
        return ()

    def matrices(self) -> Sequence[Sequence[str]]:
        """As `Layer.matrices`."""
        return [[f"{module}.weight" for module in fused] for fused in self.linear_layers()]

    def projections(self) -> Sequence[str]:
        """The names that LoRA can go on."""
        return [module for fused in self.linear_layers() for module in fused]

    def share_at(self, tensor: Position) -> Hashable:
        """As `Layer.share_at`."""
        return None

    def tensors(self) -> dict[str, TensorSpec]:
        before, after = (norm.tensors() if norm else {} for norm in (self.before, self.after))
        return before | self.own_tensors() | after

    def saved_inputs(self, first: LinearUse, input_has_gradient: bool, on: Setting) -> float:
        """The bytes that the norm before the sublayer and its `first` linear layer keep of their inputs."""
        residual = on.between_layers(self.hidden_size)
        if self.before is None:
            return residual * first.reads_input
        return residual * (input_has_gradient or first.recomputes_input) + residual * first.keeps_input
