"""Norms and activation functions. A linear layer can compute one again in the backward pass, and not keep its input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from packtrain_models.parameters import TensorSpec
from packtrain_models.placement import WHOLE_BETWEEN_LAYERS, Placement


class Elementwise(Protocol):
    def tensors(self) -> dict[str, TensorSpec]: ...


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


@dataclass(frozen=True)
class Gate:
    """The function of the first half of the columns, times the second half. With `silu` this is SwiGLU."""

    function: str = "silu"  # under Transformers' name

    def tensors(self) -> dict[str, TensorSpec]:
        return {}
