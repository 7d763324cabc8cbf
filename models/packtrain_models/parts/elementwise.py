"""Norms and activation functions. A linear layer can compute one again in the backward pass, and not keep its input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from packtrain_models.parameters import TensorSpec
from packtrain_models.placement import WHOLE_BETWEEN_LAYERS, Placement

if TYPE_CHECKING:
    from torch import nn

    from packtrain_models.config import ModelConfig
    from packtrain_models.layers.execution import Execution
    from packtrain_models.layers.linear import Operation


class Elementwise(Protocol):
    def tensors(self) -> dict[str, TensorSpec]: ...

    def build(self, owner: nn.Module, config: ModelConfig, execution: Execution) -> Operation:
        """Its parameters become those of `owner`, so that ZeRO-3 gathers them together with the owner's."""


@dataclass(frozen=True)
class Norm:
    """RMSNorm over the last dimension."""

    name: str
    size: int
    eps: float
    zero_centred: bool = False  # it multiplies by one plus its weight

    def tensors(self, placement: Placement = WHOLE_BETWEEN_LAYERS) -> dict[str, TensorSpec]:
        spec = TensorSpec((self.size,), placement, initial="zeros" if self.zero_centred else "ones")
        return {f"{self.name}.weight": spec}

    def build(self, owner: nn.Module, config: ModelConfig, execution: Execution) -> Operation:
        from packtrain_models.layers.norm import RmsNorm

        return RmsNorm(self, owner, config, execution)


@dataclass(frozen=True)
class Gate:
    """The function of the first half of the columns, times the second half. With `silu` this is SwiGLU."""

    function: str = "silu"  # under Transformers' name

    def tensors(self) -> dict[str, TensorSpec]:
        return {}

    def build(self, owner: nn.Module, config: ModelConfig, execution: Execution) -> Operation:
        from packtrain_models.layers.gates import GatedActivation

        return GatedActivation(self.function, execution.kernels)
