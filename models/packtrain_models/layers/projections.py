"""The products of the column- and row-parallel layers, with any LoRA beside them, and their backward passes.

A LoRA term is linear, so each rank's part of it joins the sum that the layer needs anyway. It adds no collective.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain_models.devices.backend import add_product_, matmul
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.gradient_buffers import add_weight_gradient, gradient_sum
from packtrain_models.layers.weight import Weight, stacked


class LowRank(NamedTuple):
    """One target's pair of matrices."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    columns: slice  # of the fused layer's output
    factor: float = 1.0  # its own scale as a multiple of the layer's


@dataclass
class Projection:
    """What one call works with. ZeRO-3 swaps a weight's data between the passes, so this keeps the parameters."""

    weight: Weight
    pairs: Sequence[LowRank]
    scale: float
    group: TensorGroup
    remake: Callable[[Tensor], Tensor] | None  # computes the input again from its source, so that it need not be kept
    needs_its_input: bool  # in the backward pass, for a matrix that trains

    @property
    def parameters(self) -> list[Tensor]:
        return [*self.weight.parameters, *(matrix for pair in self.pairs for matrix in pair[:2])]

    @property
    def down(self) -> Tensor:
        return stacked([pair.a for pair in self.pairs])

    @property
    def ranks(self) -> list[int]:
        return [len(pair.a) for pair in self.pairs]

    def reduced(self, x: Tensor) -> Tensor | None:
        """[tokens, pairs x rank]: the input times every A."""
        return matmul(x, self.down.T) if self.pairs else None

    def add_low_rank_(self, out: Tensor, reduced: Tensor | None) -> None:
        if reduced is not None:
            for pair, part in zip(self.pairs, reduced.split(self.ranks, 1), strict=True):
                add_product_(out[:, pair.columns], part, pair.b.T, self.scale * pair.factor)

    def low_rank_backward_(self, grad: Tensor, reduced: Tensor | None, grad_x: Tensor | None) -> Tensor | None:
        """Adds to `grad_x` and to each B's gradient. Returns the gradient of `reduced`, less the scale."""
        if reduced is None:
            return None
        parts = ((matmul(grad[:, pair.columns], pair.b), pair.factor) for pair in self.pairs)
        grad_reduced = stacked([part if factor == 1 else part.mul_(factor) for part, factor in parts], 1)
        if grad_x is not None:
            add_product_(grad_x, grad_reduced, self.down, self.scale)
        for pair, part in zip(self.pairs, reduced.split(self.ranks, 1), strict=True):
            if pair.b.requires_grad:
                add_weight_gradient(pair.b, grad[:, pair.columns], part, self.scale * pair.factor)
        return grad_reduced

    def add_input_products(self, grad: Tensor, grad_reduced: Tensor | None, x: Tensor) -> None:
        """Adds to the gradients of the matrices that multiply the input."""
        self.weight.add_gradient(grad, x)
        if grad_reduced is not None and len(self.pairs) == 1 and self.pairs[0].a.requires_grad:
            add_weight_gradient(self.pairs[0].a, grad_reduced, x, self.scale)
        elif grad_reduced is not None:  # in one product, which reads the input once
            grads = x.new_empty(grad_reduced.shape[1], x.shape[1], dtype=torch.float32)
            add_product_(grads, grad_reduced.T, x, self.scale, overwrite=True)
            for pair, part in zip(self.pairs, grads.split(self.ranks), strict=True):
                if pair.a.requires_grad:
                    gradient_sum(pair.a).add_(part)


def _keep(ctx: Any, source: Tensor, reduced: Tensor | None, layer: Projection) -> None:
    """Every activation must go through `save_for_backward`, since full recomputation can drop only those."""
    ctx.save_for_backward(source if layer.needs_its_input else None, reduced)
    ctx.layer = layer


def _recall(ctx: Any) -> tuple[Projection, Callable[[], Tensor], Tensor | None]:
    source, reduced = ctx.saved_tensors
    layer = ctx.layer
    ctx.layer = None
    return layer, lambda: layer.remake(source) if layer.remake else source, reduced


class Column(torch.autograd.Function):
    """Forward: all tokens times this rank's rows. Backward: the input's gradient is summed over the group.

    Each of the backward pass's two collectives runs beside the product that does not need it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, layer: Projection, *parameters: Tensor) -> Tensor:
        whole, out = layer.group.gather_and_multiply(x, layer.weight.forward())
        reduced = layer.reduced(whole)
        layer.add_low_rank_(out, reduced)
        _keep(ctx, source, reduced, layer)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, x, reduced = _recall(ctx)
        all_tokens = layer.group.start_all_tokens(x()) if layer.needs_its_input else None
        partial = layer.weight.backward().run(grad, None) if ctx.needs_input_grad[0] else None
        grad_reduced = layer.low_rank_backward_(grad, reduced, partial)
        grad_x = None if partial is None else layer.group.start_combine(partial)
        del partial
        if all_tokens:
            layer.add_input_products(grad, grad_reduced, all_tokens())
        return grad_x() if grad_x else None, *[None] * (len(ctx.needs_input_grad) - 1)


class Row(torch.autograd.Function):
    """Forward: this rank's columns, summed over the group. Backward: local, given all tokens' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, layer: Projection, *parameters: Tensor) -> Tensor:
        reduced = layer.reduced(x)
        _keep(ctx, source, reduced, layer)

        def add(rows: slice, partial: Tensor) -> None:
            layer.add_low_rank_(partial, None if reduced is None else reduced[rows])

        return layer.group.multiply_and_combine(x, layer.weight.forward(), add)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, x, reduced = _recall(ctx)
        grad, grad_x = layer.group.gather_and_multiply(grad, layer.weight.backward())
        grad_reduced = layer.low_rank_backward_(grad, reduced, grad_x)
        if layer.needs_its_input:
            layer.add_input_products(grad, grad_reduced, x())
        return grad_x, *[None] * (len(ctx.needs_input_grad) - 1)
