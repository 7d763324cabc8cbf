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
    """The base class for the description of an attention or MLP sublayer. `before` and `after` are its norms."""

    name: str  # the name of its module in Transformers
    hidden_size: int
    _: KW_ONLY
    before: Norm | None = None
    after: Norm | None = None
    # Whether it can be given any part of a sample's tokens, and adds to its matrices' gradients by itself.
    takes_tiles: ClassVar[bool] = False

    @abc.abstractmethod
    def own_tensors(self) -> dict[str, TensorSpec]:
        """Return the sublayer's tensors, without those of the norms before and after it."""

    @abc.abstractmethod
    def linear_layers(self) -> Sequence[Sequence[str]]:
        """Return the module names of each linear layer, in order of use. Modules that share an input are fused."""

    @abc.abstractmethod
    def elementwise_values(self, setting: MemorySetting) -> float:
        """Count the values that element-wise kernels read and write for each token, forward and backward.

        The norms and the residual stream are not included.
        """

    @property
    @abc.abstractmethod
    def tensor_limits(self) -> Mapping[str, int]:
        """Maps config keys to the sizes that the tensor-parallel size must not exceed."""

    @property
    def takes_leaves(self) -> bool:
        """Whether the sublayer's module computes all of `Execution.leaves`, and not only the first."""
        return False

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
        """Return the names of the matrices in order of use. Those that are fused into one parameter are grouped."""
        return [[f"{module}.weight" for module in fused] for fused in self.linear_layers()]

    def projections(self) -> Sequence[str]:
        """Return the names of the modules that LoRA can adapt."""
        return [module for fused in self.linear_layers() for module in fused]

    def share_at(self, tensor: AxisPosition) -> Hashable:
        """Return a key for this tensor-parallel rank's share. Of ranks with equal keys, the first needs most memory."""
        return None

    def tensors(self) -> dict[str, TensorSpec]:
        """Return the sublayer's tensors, including those of its norms."""
        before, after = (norm.tensors() if norm else {} for norm in (self.before, self.after))
        return before | self.own_tensors() | after
