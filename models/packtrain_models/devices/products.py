"""The interface for multiplying rows of activations by a layer's matrices. Weights and LoRA are written against it."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor

ALL = slice(None)


class Products(Protocol):
    """The matrix products of some rows with one part of a weight. What counts as rows depends on the implementation."""

    @property
    def part(self) -> slice:
        """The range of the weight's first dimension that is used: some experts, or some tokens of the vocabulary."""

    def multiply(self, x: Any, matrices: Tensor) -> Tensor:
        """Return `x @ matrices`. Here and below, the tensors have been narrowed to `part` already."""

    def multiply_add_(self, out: Tensor, x: Any, matrices: Tensor, alpha: float) -> None:
        """Add `alpha * x @ matrices` to `out`."""

    def add_outer_(self, accumulator: Tensor, a: Any, b: Any, alpha: float, overwrite: bool) -> None:
        """Add `alpha * a.T @ b` to `accumulator`, which may be in fp32. With `overwrite`, its content is ignored."""
