"""A CPU computes one expert at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain_models.devices.cpu.products import add_product_, matmul
from packtrain_models.devices.fast_paths import FastPaths
from packtrain_models.devices.grouped import ExpertInput, ExpertRows, TokenCopies, dense


class _OneExpert(NamedTuple):
    """The `ExpertRows` of a single expert."""

    expert: int
    rows: slice
    copies: TokenCopies

    @property
    def part(self) -> slice:
        return slice(self.expert, self.expert + 1)

    def multiply(self, x: ExpertInput, matrices: Tensor) -> Tensor:
        return matmul(dense(x), matrices[0], None)

    def multiply_add_(self, out: Tensor, x: ExpertInput, matrices: Tensor, alpha: float) -> None:
        out.add_(self.multiply(x, matrices), alpha=alpha)

    def add_outer_(self, accumulators: Tensor, a: ExpertInput, b: ExpertInput, alpha: float, overwrite: bool) -> None:
        if len(a) or overwrite:
            add_product_(accumulators[0], dense(a).T, dense(b), alpha, overwrite)

    def for_each_row(self, vectors: Tensor) -> Tensor:
        return vectors[self.expert]

    def add_to_tokens(self, accumulator: Tensor | None, values: Tensor) -> Tensor:
        if accumulator is None:
            accumulator = values.new_zeros(len(self.copies.starts), values.shape[1], dtype=torch.float32)
        return accumulator.index_add_(0, self.copies.tokens[self.rows], values.float())


def expert_rows(copies: TokenCopies, ends: Tensor, fast_paths: FastPaths) -> Sequence[ExpertRows]:
    bounds = itertools.pairwise([0, *ends.tolist()])
    return [_OneExpert(expert, slice(start, stop), copies) for expert, (start, stop) in enumerate(bounds)]
