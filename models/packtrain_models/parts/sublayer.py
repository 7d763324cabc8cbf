"""What attention and the MLP have in common: each is a branch of the residual stream, with a norm before or after."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from packtrain_models.architecture import AttentionWork, MemorySetting
from packtrain_models.parameters import TensorSpec
from packtrain_models.parts.elementwise import Norm
from packtrain_models.parts.rope import Rope
from packtrain_models.placement import AxisPosition
from packtrain_models.routing import Router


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
    def elementwise_values(self, on: MemorySetting) -> float:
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

    def share_at(self, tensor: AxisPosition) -> Hashable:
        """As `Layer.share_at`."""
        return None

    def tensors(self) -> dict[str, TensorSpec]:
        before, after = (norm.tensors() if norm else {} for norm in (self.before, self.after))
        return before | self.own_tensors() | after
