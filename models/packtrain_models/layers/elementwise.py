"""Building the norms and the activation functions that `parts/elementwise.py` describes."""

from __future__ import annotations

import functools
from typing import Protocol

from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gates import GatedActivation
from packtrain_models.layers.norm import RmsNorm
from packtrain_models.parts.elementwise import Elementwise, Gate, Norm


class Operation(Protocol):
    """A function of each token's values alone, which a backward pass can compute again and need not keep."""

    def __call__(self, x: Tensor, /) -> Tensor: ...

    def values(self, x: Tensor, /) -> Tensor:
        """Return the same result outside autograd."""


@functools.singledispatch
def build_elementwise(part: Elementwise, owner: nn.Module, config: ModelConfig, execution: Execution) -> Operation:
    """Build the norm or activation function that `part` describes.

    Any parameters are registered on `owner`, so that ZeRO-3 gathers them together with the owner's.
    """
    raise NotImplementedError(f"register a layer for {type(part).__name__} with build_elementwise.register")


build_elementwise.register(Norm, RmsNorm)
build_elementwise.register(Gate, lambda part, _, __, execution: GatedActivation(part.function, execution.kernels))
