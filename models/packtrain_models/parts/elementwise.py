"""Norms and activation functions. A linear layer can compute one again in the backward pass, and not keep its input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from packtrain_models.parameters import TensorSpec
from packtrain_models.placement import WHOLE_BETWEEN_LAYERS, Placement


class Elementwise(Protocol):
    """Describes a function that is applied to each token by itself, and may have tensors of its own."""

    def tensors(self) -> dict[str, TensorSpec]: ...


@dataclass(frozen=True)
class Norm:
    """Describes an RMSNorm over the last dimension."""

    name: str
    size: int
    eps: float
    zero_centred: bool = False  # it multiplies by one plus its weight

    def tensors(self, placement: Placement = WHOLE_BETWEEN_LAYERS) -> dict[str, TensorSpec]:
        spec = TensorSpec((self.size,), placement, initial="zeros" if self.zero_centred else "ones")
        return {f"{self.name}.weight": spec}


@dataclass(frozen=True)
class Gate:
    """Applies `function` to the first half of the columns and multiplies by the second. With `silu` this is SwiGLU."""

    function: str = "silu"  # under Transformers' name

    def tensors(self) -> dict[str, TensorSpec]:
        return {}
