"""Tokens sorted by expert, and the grouped products over them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.devices.products import Products


class TokenCopies(NamedTuple):
    """Rows that are copies of some tokens: none, one or several of each."""

    tokens: Tensor  # [rows], the token that each row copies
    by_token: Tensor  # [rows], the rows' numbers, sorted by token
    starts: Tensor  # [tokens], where each token's rows begin in `by_token`

    @classmethod
    def of(cls, tokens: Tensor, counts: Tensor) -> TokenCopies:
        """Describe the rows that copy these `tokens`. `counts` has the number of each token's copies."""
        return cls(tokens, tokens.argsort(stable=True), counts.cumsum(0) - counts)

    def made_of(self, x: Tensor) -> Tensor:
        """Return the rows, given the tokens' values `x`."""
        return x.index_select(0, self.tokens)

    def summed(self, rows: Tensor) -> Tensor:
        """Return the sum of each token's rows. It adds in a fixed order, which a GPU's `index_add_` does not."""
        if not len(rows):
            return rows.new_zeros(len(self.starts), rows.shape[1])
        return F.embedding_bag(self.by_token, rows.detach(), self.starts, mode="sum")


class TokenRows:
    """The rows `values[tokens]`. They are copied only for a product whose kernel cannot gather them as it reads."""

    def __init__(self, values: Tensor, tokens: Tensor) -> None:
        self.values = values
        self.tokens = tokens

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def gathered(self) -> Tensor:
        return self.values.index_select(0, self.tokens)

    @property
    def is_gathered(self) -> bool:
        return "gathered" in vars(self)


ExpertInput = Tensor | TokenRows


def dense(rows: ExpertInput) -> Tensor:
    """Return the rows as a tensor, gathering them if that has not been done."""
    return rows.gathered if isinstance(rows, TokenRows) else rows


class ExpertRows(Products, Protocol):
    """The rows of the experts in `part`, which a device works on at once. Each row meets its own expert's matrix."""

    @property
    def rows(self) -> slice:
        """Where these experts' rows lie among all rows, which are sorted by expert."""

    def for_each_row(self, vectors: Tensor) -> Tensor:
        """Return the vector of each row's expert, in a shape that broadcasts over the rows."""

    def add_to_tokens(self, accumulator: Tensor | None, values: Tensor) -> Tensor:
        """Add each row of `values` to its token's sum, and return the sums, which may be in fp32.

        `accumulator` is the result of the call for the experts before, or None.
        """


def counts_of(values: Tensor, size: int) -> Tensor:
    """Count how often each number below `size` occurs. `torch.bincount` would make the host wait for a GPU."""
    flat = values.flatten()
    return flat.new_zeros(size).scatter_add_(0, flat, torch.ones_like(flat))


def empty_grouped_product(a: Tensor, b: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """Return an empty result of `torch._grouped_mm` for tensors without values.

    torch's own rule for those takes only bf16.
    """
    if a.ndim != b.ndim:
        return a.new_empty(a.shape[-2], b.shape[-1])
    return a.new_empty(len(a if offsets is None else offsets), a.shape[-2], b.shape[-1])
