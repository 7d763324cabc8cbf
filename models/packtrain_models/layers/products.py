"""The `Products` of ordinary rows, and those of token ids that are looked up. The devices have those of experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain_models.devices.backend import add_product_, backend_of, matmul
from packtrain_models.devices.products import ALL


@dataclass(frozen=True)
class DenseProducts:
    """The `Products` of a dense layer, in which every row is multiplied by the same matrix."""

    part: slice

    def multiply(self, x: Any, matrices: Tensor) -> Tensor:
        return matmul(x, matrices)

    def multiply_add_(self, out: Tensor, x: Any, matrices: Tensor, alpha: float) -> None:
        add_product_(out, x, matrices, alpha)

    def add_outer_(self, accumulator: Tensor, a: Any, b: Any, alpha: float, overwrite: bool) -> None:
        add_product_(accumulator, a.T, b, alpha, overwrite)


DENSE = DenseProducts(ALL)


class OneHot(NamedTuple):
    """Token ids as the one-hot rows that make an embedding a linear layer. The rows themselves are never made."""

    columns: Tensor  # [tokens], each token's row in this rank's part of the table
    is_here: Tensor  # [tokens], False for a token of another rank, whose row is all zeros
    learns: Tensor  # [tokens], False also for the padding token, whose embedding gets no gradient

    def some_columns(self, columns: slice, dtype: torch.dtype) -> Tensor:
        """Return these few columns as they count for a gradient."""
        numbers = torch.arange(columns.start, columns.stop, device=self.columns.device)
        return ((self.columns[:, None] == numbers) & self.learns[:, None]).to(dtype)


class LookupProducts(DenseProducts):
    """The `Products` of an embedding. Any factor may be `OneHot`, and a product with one picks rows or adds to them."""

    def multiply(self, x: Any, matrices: Tensor) -> Tensor:
        if isinstance(x, OneHot):
            return matrices[x.columns].masked_fill_(~x.is_here[:, None], 0)
        return super().multiply(x, matrices)

    def add_outer_(self, accumulator: Tensor, a: Any, b: Any, alpha: float, overwrite: bool) -> None:
        if not isinstance(a, OneHot) and not isinstance(b, OneHot):
            return super().add_outer_(accumulator, a, b, alpha, overwrite)
        if overwrite:
            accumulator.zero_()
        if isinstance(a, OneHot):
            assert alpha == 1
            _add_to_rows_(accumulator, a, b)
        else:
            by_token = accumulator.new_zeros(accumulator.shape[::-1], dtype=torch.float32)
            _add_to_rows_(by_token, b, a)
            accumulator.add_(by_token.T, alpha=alpha)


def _add_to_rows_(accumulator: Tensor, tokens: OneHot, values: Tensor) -> None:
    values = values.to(accumulator.dtype, copy=True).masked_fill_(~tokens.learns[:, None], 0)
    backend_of(values).add_rows_(accumulator, tokens.columns, values)


LOOKUPS = LookupProducts(ALL)
