"""The logits of a chunk of tokens over a rank's part of the vocabulary, and the way back from their gradient."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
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


class HeadLeaf(NamedTuple):
    """One leaf's rows of the output layer."""

    weight: AdaptedWeight
    held_tokens: range
    bias: Tensor | None


class OutputHead(NamedTuple):
    """A rank's part of the output layer, with all that is needed to compute logits from it."""

    leaves: Sequence[HeadLeaf]
    rule: LogitRule
    group: TensorGroup
    kernels: Kernels

    @property
    def parameters(self) -> list[Tensor]:
        held = (parameter for leaf in self.leaves for parameter in (*leaf.weight.parameters, leaf.bias))
        return [parameter for parameter in held if parameter is not None]


def chunks_of(batch: TokenBatch) -> Iterator[slice]:
    """Cut the batch's trained tokens into the chunks whose logits exist at one time."""
    step = backend_of(batch.trained).SIZES.logit_rows
    return (slice(start, start + step) for start in range(0, len(batch.trained), step))


class InputGradient:
    """Collects the gradient of the output layer's input `x`, as each leaf's term, from the chunks of a batch."""

    def __init__(self, x: Tensor, batch: TokenBatch, head: OutputHead) -> None:
        self._terms = [torch.zeros_like(x) for _ in head.leaves]
        self._trained = batch.trained
        self._may_repeat = batch.prefixes is not None  # several documents may train one shared token
        self._group = head.group

    def put(self, chunk: slice, by_leaf: Sequence[Tensor]) -> None:
        for term, rows in zip(self._terms, by_leaf, strict=True):
            if self._may_repeat:
                backend_of(term).add_rows_(term, self._trained[chunk], rows)
            else:
                term[self._trained[chunk]] = rows

    def start_combine(self) -> Callable[[], Tensor]:
        """Start summing the terms over the group, and return the call that waits for the gradient."""
        return self._group.start_combine_leaves(self._terms)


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
        self.head = head
        sizes = backend_of(hidden).SIZES
        cut = sizes.narrow_logit_blocks if narrow and not head.kernels.fused else sizes.logit_blocks
        self._leaves = [_LeafLogits(hidden, leaf, head.rule, cut(len(leaf.held_tokens))) for leaf in head.leaves]
        self._hidden = hidden

    def blocks(self) -> Iterator[LogitBlock]:
        return (leaf.block(products) for leaf in self._leaves for products in leaf.products)

    def blocks_by_leaf(self) -> list[slice]:
        """Return where each leaf's blocks lie among `blocks`."""
        bounds = itertools.accumulate((len(leaf.products) for leaf in self._leaves), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    def backward(self, gradients: Iterator[Tensor], scale: float, token_weights: Tensor | None = None) -> list[Tensor]:
        """Take each block's gradient in turn, times `scale` and any `token_weights`, which is [tokens, 1].

        This adds to the output layer's gradients, and returns each leaf's term of the hidden states' gradient.
        """
        hidden = backend_of(self._hidden).as_repeated_factor(_weighted(self._hidden, token_weights))
        return [leaf.backward(gradients, hidden, scale, token_weights) for leaf in self._leaves]


def _weighted(values: Tensor, token_weights: Tensor | None) -> Tensor:
    """Apply the tokens' weights to one factor of a gradient, which is far narrower than the logits."""
    return values if token_weights is None else (values * token_weights).to(values.dtype)


class _LeafLogits:
    """The part of `Logits` that concerns one leaf's rows of the vocabulary."""

    def __init__(self, hidden: Tensor, leaf: HeadLeaf, rule: LogitRule, blocks: Sequence[slice]) -> None:
        self.products = [DenseProducts(rows) for rows in blocks]
        self._leaf = leaf
        self._rule = rule
        self._hidden = hidden
        self._down = leaf.weight.project_down(DENSE, hidden)
        self._cap_slopes: list[Tensor] = []  # for each block

    def block(self, products: DenseProducts) -> LogitBlock:
        weight, held_tokens, bias = self._leaf
        logits = weight.multiply(products, self._hidden, self._down)
        if bias is not None:
            logits += bias[products.part]
        scale, cap = self._rule
        if cap:
            logits.mul_(scale / cap).tanh_()
            self._cap_slopes.append(logits.square().neg_().add_(1))
            logits.mul_(cap)
        elif scale != 1:
            logits.mul_(scale)
        return LogitBlock(held_tokens[products.part.start], logits)

    def backward(
        self, gradients: Iterator[Tensor], weighted_hidden: Tensor, scale: float, token_weights: Tensor | None
    ) -> Tensor:
        weight, _, bias = self._leaf
        grad_hidden = torch.zeros_like(self._hidden, dtype=torch.float32)
        down = None if self._down is None else _weighted(self._down, token_weights)
        scale *= self._rule.scale
        buffers = GradientBuffers()
        for block in self.products:
            grad = next(gradients)
            if self._cap_slopes:
                grad *= self._cap_slopes.pop(0)
            if bias is not None and bias.requires_grad:
                ones = _weighted(grad.new_ones(len(grad), 1), token_weights)
                block.add_outer_(gradient_sum(bias)[block.part, None], grad, ones, scale, False)
            block.multiply_add_(grad_hidden, grad, weight.base.matrix(block.part), scale)
            grad_down = weight.add_input_gradient_(block, grad_hidden, grad, scale)
            weight.add_gradients(block, buffers, grad, weighted_hidden, down, grad_down, scale)
        return (grad_hidden if token_weights is None else grad_hidden.mul_(token_weights)).to(self._hidden.dtype)
