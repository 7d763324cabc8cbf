"""The logits of a chunk of tokens over a rank's part of the vocabulary, and the way back from their gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain_models.architecture import LogitRule
from packtrain_models.batch import TokenBatch
from packtrain_models.devices.backend import backend_of
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.gradient_buffers import GradientBuffers, gradient_sum
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.lora import AdaptedWeight
from packtrain_models.layers.products import DENSE, DenseProducts


class OutputHead(NamedTuple):
    """A rank's part of the output layer, with all that is needed to compute logits from it."""

    weight: AdaptedWeight
    held_tokens: range
    bias: Tensor | None
    rule: LogitRule
    group: TensorGroup
    kernels: Kernels

    @property
    def parameters(self) -> list[Tensor]:
        return self.weight.parameters + ([] if self.bias is None else [self.bias])


def chunks_of(batch: TokenBatch) -> Iterator[slice]:
    """Cut the batch's trained tokens into the chunks whose logits exist at one time."""
    step = backend_of(batch.trained).SIZES.logit_rows
    return (slice(start, start + step) for start in range(0, len(batch.trained), step))


class LogitBlock(NamedTuple):
    """A chunk's logits for some consecutive tokens of the vocabulary."""

    first_token: int
    logits: Tensor  # [tokens, some of the vocabulary]

    def columns_of(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return a column for each id, and whether the id lies in this block. If not, the column is arbitrary."""
        columns = (ids - self.first_token).clamp(0, self.logits.shape[1] - 1)
        return columns, columns + self.first_token == ids

    def at(self, ids: Tensor) -> Tensor:
        """Return the logits of `ids`, which is [tokens, any], in fp32. They are 0 for the ids of other blocks."""
        columns, is_here = self.columns_of(ids)
        return self.logits.gather(1, columns).float().where(is_here, 0)

    def add_at_(self, ids: Tensor, values: Tensor) -> None:
        """Add `values` to the logits of `ids`, and ignore the ids of other blocks. Both are [tokens, any]."""
        columns, is_here = self.columns_of(ids)
        self.logits.scatter_add_(1, columns, values.where(is_here, 0).to(self.logits.dtype))


class Logits:
    """The output layer's pass over one chunk of hidden states, a block of the vocabulary at a time."""

    def __init__(self, hidden: Tensor, head: OutputHead, narrow: bool = False) -> None:
        """Prepare the pass over these hidden states.

        `narrow` asks for smaller blocks, for work that makes several fp32 copies of one unless it is compiled.
        """
        self._head = head
        self._hidden = hidden
        self._down = head.weight.project_down(DENSE, hidden)
        self._cap_slopes: list[Tensor] = []  # for each block
        sizes = backend_of(hidden).SIZES
        cut = sizes.narrow_logit_blocks if narrow and not head.kernels.fused else sizes.logit_blocks
        self._blocks = [DenseProducts(rows) for rows in cut(len(head.held_tokens))]

    def blocks(self) -> Iterator[LogitBlock]:
        return (LogitBlock(self._head.held_tokens[block.part.start], self._logits(block)) for block in self._blocks)

    def _logits(self, block: DenseProducts) -> Tensor:
        head = self._head
        logits = head.weight.multiply(block, self._hidden, self._down)
        if head.bias is not None:
            logits += head.bias[block.part]
        scale, cap = head.rule
        if cap:
            logits.mul_(scale / cap).tanh_()
            self._cap_slopes.append(logits.square().neg_().add_(1))
            return logits.mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)

    def backward(self, gradients: Iterator[Tensor], scale: float, token_weights: Tensor | None = None) -> Tensor:
        """Take each block's gradient in turn, times `scale` and any `token_weights`, which is [tokens, 1].

        This adds to the output layer's gradients, and returns this rank's term of the hidden states' gradient.
        """
        weight, _, bias, rule, *_ = self._head

        def weighted(values: Tensor) -> Tensor:  # these factors are far narrower than the logits
            return values if token_weights is None else (values * token_weights).to(values.dtype)

        grad_hidden = torch.zeros_like(self._hidden, dtype=torch.float32)
        hidden = backend_of(self._hidden).as_repeated_factor(weighted(self._hidden))
        down = None if self._down is None else weighted(self._down)
        scale *= rule.scale
        buffers = GradientBuffers()
        for block in self._blocks:
            grad = next(gradients)
            if self._cap_slopes:
                grad *= self._cap_slopes.pop(0)
            if bias is not None and bias.requires_grad:
                ones = weighted(grad.new_ones(len(grad), 1))
                block.add_outer_(gradient_sum(bias)[block.part, None], grad, ones, scale, False)
            block.multiply_add_(grad_hidden, grad, weight.base.matrix(block.part), scale)
            grad_down = weight.add_input_gradient_(block, grad_hidden, grad, scale)
            weight.add_gradients(block, buffers, grad, hidden, down, grad_down, scale)
        return (grad_hidden if token_weights is None else grad_hidden.mul_(token_weights)).to(hidden.dtype)
