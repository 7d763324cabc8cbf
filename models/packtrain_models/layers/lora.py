"""LoRA beside any `Weight`, for any `Products`. Its forward and its backward pass are written here and nowhere else.

With the matrices A and B of a pair, a layer's output is `x @ W.T + scale * (x @ A.T) @ B.T`. `x @ A.T` is called
`down`. The steps are separate methods, since a tensor-parallel layer puts its collectives between them. Each term is
linear, so a rank's part of it joins the sum that the layer needs anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.devices.products import ALL, Products
from packtrain_models.layers.dropout import Dropout
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gradient_buffers import GradientBuffers, gradient_sum
from packtrain_models.layers.weights import Weight, joined, register_fused


class LoraPair(NamedTuple):
    """The matrices of one target. For experts, each has a further first dimension."""

    a: Tensor  # [rank, inputs]
    b: Tensor | None  # [outputs, rank]; None on a rank that has none of the outputs
    rank: int
    scale: float
    columns: slice = ALL  # of a fused layer's output
    dropout: Dropout | None = None


def register_pair(
    owner: nn.Module, suffix: str, config: ModelConfig, execution: Execution, module: str, names: tuple[str, str]
) -> list[LoraPair]:
    """Give `owner` the parameters of this module's pair, which has these `names`. The list is empty if it has none."""
    if names[0] not in config.parameters:
        return []
    (a,) = register_fused(owner, f"a{suffix}", config, execution, names[:1])
    b = register_fused(owner, f"b{suffix}", config, execution, names[1:])
    return [LoraPair(a, b[0] if b else None, config.parameters[names[0]].shape[-2], config.scale_of(module))]


class AdaptedWeight:
    """A weight with the LoRA pairs of its fused projections, of which there may be none."""

    def __init__(self, base: Weight, pairs: Sequence[LoraPair] = ()) -> None:
        self.base = base
        self._pairs = pairs
        self._ranks = [pair.rank for pair in pairs]
        matrices = (matrix for pair in pairs for matrix in (pair.a, pair.b) if matrix is not None)
        self.parameters = [*base.parameters, *matrices]

    def with_dropout(self, token_keys: Tensor | None) -> AdaptedWeight:
        """Return the weight for a pass over the tokens with these keys. Without keys, nothing is dropped."""
        if token_keys is None or not any(pair.dropout for pair in self._pairs):
            return self
        return _WithDropout(self.base, self._pairs, token_keys)

    def multiply(self, products: Products, x: Any, down: Tensor | None) -> Tensor:
        """Return the layer's output. `down` is `project_down(x)`."""
        out = products.multiply(x, self.base.matrix(products.part).mT)
        self.add_update_(products, out, down)
        return out

    def project_down(self, products: Products, x: Any) -> Tensor | None:
        """Return `x` times every pair's A, as [tokens, the sum of the ranks], or None without LoRA."""
        return products.multiply(x, self._all_a(products).mT) if self._pairs else None

    def add_update_(self, products: Products, out: Tensor, down: Tensor | None) -> None:
        """Add the pairs' terms to the base weight's output."""
        for pair, part in self._by_pair(down):
            if pair.b is not None:
                products.multiply_add_(_columns(out, pair), part, pair.b[products.part].mT, pair.scale)

    def input_gradient(self, products: Products, grad: Any) -> tuple[Tensor, Tensor | None]:
        """Return the gradient of the layer's input, and the result of `add_input_gradient_`."""
        grad_x = products.multiply(grad, self.base.matrix(products.part))
        return grad_x, self.add_input_gradient_(products, grad_x, grad)

    def add_input_gradient_(
        self, products: Products, grad_x: Tensor | None, grad: Any, scale: float = 1.0
    ) -> Tensor | None:
        """Add the pairs' terms to the input's gradient, if that is wanted.

        Returns the gradient of `down` divided by the first pair's scale, which `add_gradients` needs.
        """
        if not self._pairs:
            return None
        first_scale = self._pairs[0].scale
        parts = []
        for pair in self._pairs:
            b = pair.a.new_empty(0, pair.rank) if pair.b is None else pair.b[products.part]
            part = products.multiply(_columns(grad, pair), b)
            parts.append(part if pair.scale == first_scale else part.mul_(pair.scale / first_scale))
        grad_down = joined(parts, 1)
        if grad_x is not None:
            self._add_through_a_(products, grad_x, grad_down, scale * first_scale)
        return grad_down

    def _add_through_a_(self, products: Products, grad_x: Tensor, grad_down: Tensor, scale: float) -> None:
        products.multiply_add_(grad_x, grad_down, self._all_a(products), scale)

    def add_gradients(
        self,
        products: Products,
        buffers: GradientBuffers,
        grad: Any,
        x: Any,
        down: Tensor | None,
        grad_down: Tensor | None,
        scale: float = 1.0,
    ) -> None:
        """Add to the gradients of all that trains. `x` may be None if neither the base nor any A does."""
        for pair, part in self._by_pair(down):
            if pair.b is not None and pair.b.requires_grad:
                accumulator, overwrite = buffers.part_of(pair.b, products.part)
                products.add_outer_(accumulator, _columns(grad, pair), part, scale * pair.scale, overwrite)
        if x is None:
            return
        self.base.add_gradient(products, buffers, grad, x, scale)
        if grad_down is not None and any(pair.a.requires_grad for pair in self._pairs):
            self._add_to_a(products, buffers, grad_down, x, scale * self._pairs[0].scale)

    def _add_to_a(self, products: Products, buffers: GradientBuffers, grad_down: Tensor, x: Any, scale: float) -> None:
        if len(self._pairs) == 1:
            a = self._pairs[0].a
            accumulator, overwrite = buffers.part_of(a, _part_of_a(products, a))
            products.add_outer_(accumulator, grad_down, x, scale, overwrite)
            return
        # One product for all pairs reads the input only once.
        accumulator = x.new_empty(grad_down.shape[1], x.shape[1], dtype=torch.float32)
        products.add_outer_(accumulator, grad_down, x, scale, True)
        for pair, part in zip(self._pairs, accumulator.split(self._ranks), strict=True):
            if pair.a.requires_grad:
                gradient_sum(pair.a).add_(part)

    def _all_a(self, products: Products) -> Tensor:
        return joined([pair.a[_part_of_a(products, pair.a)] for pair in self._pairs])

    def _by_pair(self, down: Tensor | None) -> list[tuple[LoraPair, Tensor]]:
        return [] if down is None else list(zip(self._pairs, down.split(self._ranks, 1), strict=True))


class _WithDropout(AdaptedWeight):
    """An `AdaptedWeight` in which each pair sees the input through a mask of its own, as in PEFT."""

    def __init__(self, base: Weight, pairs: Sequence[LoraPair], token_keys: Tensor) -> None:
        dropouts = [pair.dropout for pair in pairs if pair.dropout]
        scaled = [pair._replace(scale=pair.scale * each.factor) for pair, each in zip(pairs, dropouts, strict=True)]
        super().__init__(base, scaled)
        self._dropped = [functools.partial(dropout, token_keys=token_keys) for dropout in dropouts]

    def project_down(self, products: Products, x: Any) -> Tensor:
        by_pair = zip(self._pairs, self._dropped, strict=True)
        return joined([products.multiply(dropped(x), pair.a.mT) for pair, dropped in by_pair], 1)

    def _add_through_a_(self, products: Products, grad_x: Tensor, grad_down: Tensor, scale: float) -> None:
        for (pair, part), dropped in zip(self._by_pair(grad_down), self._dropped, strict=True):
            grad_x.add_(dropped(products.multiply(part, pair.a)), alpha=scale)

    def _add_to_a(self, products: Products, buffers: GradientBuffers, grad_down: Tensor, x: Any, scale: float) -> None:
        for (pair, part), dropped in zip(self._by_pair(grad_down), self._dropped, strict=True):
            if pair.a.requires_grad:
                accumulator, overwrite = buffers.part_of(pair.a, ALL)
                products.add_outer_(accumulator, part, dropped(x), scale, overwrite)


def _part_of_a(products: Products, a: Tensor) -> slice:
    """Each expert has an A of its own, while all parts of the vocabulary share one."""
    return products.part if a.ndim == 3 else ALL


def _columns(rows: Any, pair: LoraPair) -> Any:
    return rows if pair.columns == ALL else rows[:, pair.columns]
