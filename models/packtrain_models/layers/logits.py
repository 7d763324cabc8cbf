"""The logits of a chunk of tokens over a rank's part of the vocabulary, and the way back from their gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.devices.backend import add_product_, backend_of, matmul
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.deferral import Deferral
from packtrain_models.layers.gradient_buffers import gradient_sum, main_grad
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.vocabulary import Table
from packtrain_models.parts.logits import UNCHANGED, LogitRule


class Vocabulary(NamedTuple):
    """A rank's part of the output layer, and how it computes."""

    table: Table
    group: TensorGroup
    kernels: Kernels
    deferral: Deferral
    bias: Tensor | None = None
    rule: LogitRule = UNCHANGED

    @property
    def parameters(self) -> list[Tensor]:
        return self.table.parameters + ([] if self.bias is None else [self.bias])


def chunks_of(batch: TokenBatch) -> Iterator[slice]:
    """Of its trained tokens."""
    step = backend_of(batch.trained).SIZES.logit_rows
    return (slice(start, start + step) for start in range(0, len(batch.trained), step))


class Block(NamedTuple):
    first_token: int
    logits: Tensor  # [tokens, some of the vocabulary]

    def columns_of(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """A column for each id, and whether that really is its own."""
        columns = (ids - self.first_token).clamp(0, self.logits.shape[1] - 1)
        return columns, columns + self.first_token == ids

    def at(self, ids: Tensor) -> Tensor:
        """The logits of these ids, [tokens, any], in fp32. They are 0 for those of other blocks."""
        columns, here = self.columns_of(ids)
        return self.logits.gather(1, columns).float().where(here, 0)

    def add_at_(self, ids: Tensor, values: Tensor) -> None:
        columns, here = self.columns_of(ids)
        self.logits.scatter_add_(1, columns, values.where(here, 0).to(self.logits.dtype))


class Logits:
    """`narrow` is for work that makes several fp32 copies of a block, unless its kernels are fused."""

    def __init__(self, hidden: Tensor, vocabulary: Vocabulary, narrow: bool = False) -> None:
        table, _, kernels, self._deferral, self._bias, self._rule = vocabulary
        self._slopes: list[Tensor] = []  # of the cap, for each block
        self._hidden = hidden
        self._table = table
        self._weight = table.current()
        self._reduced = matmul(hidden, table.lora.a.T) if table.lora else None
        sizes = backend_of(hidden).SIZES
        cut = sizes.narrow_logit_blocks if narrow and not kernels.fused else sizes.logit_blocks
        self._rows = cut(len(self._weight))

    def blocks(self) -> Iterator[Block]:
        return (Block(self._table.first_token + rows.start, self._logits(rows)) for rows in self._rows)

    def _logits(self, rows: slice) -> Tensor:
        logits = matmul(self._hidden, self._weight[rows].T)
        if self._table.lora and self._reduced is not None:
            add_product_(logits, self._reduced, self._table.lora.b[rows].T, self._table.lora.scale)
        scale, cap = self._rule
        if self._bias is not None:
            logits += self._bias[rows]
        if cap:
            logits.mul_(scale / cap).tanh_()
            self._slopes.append(logits.square().neg_().add_(1))
            return logits.mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)

    def backward(self, gradients: Iterator[Tensor], scale: float, per_token: Tensor | None = None) -> Tensor:
        """From each block's gradient in turn, adds to the weight's. Returns this rank's term of the hidden states'."""
        total = functools.cache(functools.partial(main_grad, self._weight))  # asked for once, when the first block adds
        hidden = self._hidden if per_token is None else (self._hidden * per_token).to(self._hidden.dtype)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        hidden = backend_of(hidden).as_repeated_factor(hidden)
        scale *= self._rule.scale
        for rows in self._rows:
            grad_logits = next(gradients)
            if self._slopes:
                grad_logits *= self._slopes.pop(0)
            if self._bias is not None and self._bias.requires_grad:
                weights = grad_logits.new_ones(len(grad_logits), 1) if per_token is None else per_token
                add_product_(gradient_sum(self._bias)[rows, None], grad_logits.T, weights.to(grad_logits.dtype), scale)
            add_product_(grad_hidden, grad_logits, self._weight[rows], scale)
            self._table.add_to_new_rows(grad_logits, rows.start, hidden, scale)
            self._lora_backward_(grad_hidden, grad_logits, rows, hidden, scale, per_token)
            if self._weight.requires_grad:
                product = functools.partial(_add_to_rows, total, rows, grad_logits, hidden, scale)
                self._deferral.add(self._weight, product)
        return (grad_hidden if per_token is None else grad_hidden.mul_(per_token)).to(hidden.dtype)

    def _lora_backward_(
        self,
        grad_hidden: Tensor,
        grad_logits: Tensor,
        rows: slice,
        hidden: Tensor,
        scale: float,
        weights: Tensor | None,
    ) -> None:
        """`hidden` has been multiplied by the tokens' `weights`, and `grad_hidden` will be."""
        if self._table.lora is None or self._reduced is None:
            return
        a, b, lora_scale = self._table.lora
        scale *= lora_scale
        grad_reduced = matmul(grad_logits, b[rows])
        add_product_(grad_hidden, grad_reduced, a, scale)
        if a.requires_grad:
            add_product_(gradient_sum(a), grad_reduced.T.to(hidden.dtype), hidden, scale)
        if b.requires_grad:
            reduced = self._reduced if weights is None else (self._reduced * weights).to(self._reduced.dtype)
            add_product_(gradient_sum(b)[rows], grad_logits.T, reduced, scale)


def _add_to_rows(
    total: Callable[[], tuple[Tensor, bool]], rows: slice, grad_logits: Tensor, hidden: Tensor, scale: float
) -> None:
    buffer, overwrite = total()
    add_product_(buffer[rows], grad_logits.T, hidden, scale, overwrite)
