"""A rank's experts of one layer, with any LoRA beside them.

The router's weight multiplies an expert's activation and not its output, so the backward pass needs only the tokens
and the first product. It gathers the rows and computes the activation again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.grouped import Copies, ExpertRows, Rows, TokenRows, counts_of, dense
from packtrain_models.layers.dispatch import Journey
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gradient_buffers import main_grad
from packtrain_models.layers.kernels import Kernel
from packtrain_models.layers.routers import Routing
from packtrain_models.layers.weight import stacked
from packtrain_models.parameters import lora_names
from packtrain_models.placement import even_split
from packtrain_models.routing import Router

Buffers = Callable[[Tensor], tuple[Tensor, bool]]  # as `main_grad`, with one answer for a whole backward pass


class Activation(NamedTuple):
    """The function between an expert's two products."""

    values: Callable[[Tensor], Tensor]
    # From the output's gradient and the input to the input's gradient. Where it is None, autograd derives it.
    backward: Callable[[Tensor, Tensor], Tensor] | None = None


class _Projection:
    """One matrix of each expert. `factors`, where they are given, have multiplied the input, and so do the bias."""

    def __init__(self, owner: nn.Module, config: ModelConfig, execution: Execution, name: str) -> None:
        def held(tensor: str) -> nn.Parameter | None:
            if tensor not in config.parameters:
                return None
            parameter = execution.parameter(config, tensor)
            owner.register_parameter(tensor.removeprefix(name.rpartition(".")[0]).replace(".", "_"), parameter)
            return parameter

        self._stack = held(name)
        self._values = execution.values
        self._bias = held(f"{name}_bias")
        self._a, self._b = map(held, lora_names(name))
        self._is_transposed = config.architecture.projections[name]
        self._lora_scale = config.scale_of(name)
        self.trains = any(
            each is not None and each.requires_grad for each in (self._stack, self._bias, self._a, self._b)
        )

    def _matrices(self, span: ExpertRows) -> Tensor:
        """[the span's experts, inputs, outputs]."""
        assert self._stack is not None
        values = self._values(self._stack, span.experts)
        return values if self._is_transposed else values.mT

    def forward(self, span: ExpertRows, x: Rows, factors: Tensor | None = None) -> Tensor:
        out = span.multiply_by_own(x, self._matrices(span))
        if self._a is not None and self._b is not None:
            out.add_(span.multiply(span.multiply(x, self._a.mT), self._b.mT), alpha=self._lora_scale)
        if self._bias is not None:
            bias = span.for_each_row(self._bias)
            out = out.add_(bias) if factors is None else out.addcmul_(bias, factors.to(out.dtype))
        return out

    def input_gradient(self, span: ExpertRows, grad: Rows) -> Tensor:
        grad_x = span.multiply_by_own(grad, self._matrices(span).mT)
        if self._a is not None and self._b is not None:
            grad_x.add_(span.multiply(span.multiply(grad, self._b), self._a), alpha=self._lora_scale)
        return grad_x

    def factors_gradient(self, span: ExpertRows, grad: Rows) -> Tensor | float:
        """Return the bias's contribution to the gradient of the routing weights."""
        if self._bias is None:
            return 0.0
        return (dense(grad) * span.for_each_row(self._bias)).sum(1, dtype=torch.float32)

    def add_gradients(
        self, span: ExpertRows, buffers: Buffers, grad: Rows, x: Rows, factors: Tensor | None = None
    ) -> None:
        def add(parameter: Tensor | None, pair: Callable[[], tuple[Rows, Rows]], scale: float = 1.0) -> None:
            if parameter is not None and parameter.requires_grad:
                buffer, overwrite = buffers(parameter)
                span.add_product_(buffer if buffer.ndim == 3 else buffer[:, None], *pair(), scale, overwrite)

        add(self._stack, lambda: (x, grad) if self._is_transposed else (grad, x))
        if (bias := self._bias) is not None:
            add(bias, lambda: (bias.new_ones(len(grad), 1) if factors is None else factors.to(bias.dtype), grad))
        if (a := self._a) is not None and (b := self._b) is not None:
            add(a, lambda: (span.multiply(grad, b), x), self._lora_scale)
            add(b, lambda: (grad, span.multiply(x, a.mT)), self._lora_scale)


def _weighted_activation(product: Tensor, factors: Tensor, values: Callable[[Tensor], Tensor]) -> Tensor:
    return values(product).mul_(factors)


def _weighted_activation_backward(
    grad: Tensor,
    product: Tensor,
    factors: Tensor,
    values: Callable[[Tensor], Tensor],
    backward: Callable[[Tensor, Tensor], Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the product and of the factors, and the weighted activation itself once more."""
    activation, derived, *_ = (values(product), None) if backward else torch.func.vjp(values, product)
    grad_factors = (grad * activation).sum(1, dtype=torch.float32)
    grad = (grad * factors).to(grad.dtype) if torch.compiler.is_compiling() else grad.mul_(factors)
    grad_product = backward(grad, product) if backward else derived(grad)[0]  # type: ignore[misc]
    return grad_product, grad_factors, activation.mul_(factors)


WEIGHTED_ACTIVATION = Kernel(_weighted_activation)
WEIGHTED_ACTIVATION_BACKWARD = Kernel(_weighted_activation_backward)


class Experts(nn.Module):
    """Every parameter belongs to this module itself, so that ZeRO-3 gathers them together."""

    def __init__(self, config: ModelConfig, execution: Execution, router: Router, activation: Activation) -> None:
        super().__init__()
        self._router = router
        self._group = execution.experts
        self._held = even_split(router.experts, *execution.experts.position)
        self.kernels = execution.kernels
        self.fast_paths = execution.fast_paths
        self.activation = activation
        first = "gate_up_proj" if f"{router.name}.gate_up_proj" in config.parameters else "up_proj"
        self.first = _Projection(self, config, execution, f"{router.name}.{first}")
        self.second = _Projection(self, config, execution, f"{router.name}.down_proj")

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        chosen: Tensor,
        routing: Routing,
        meanwhile: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts, plus the result of `meanwhile`, which runs while tokens travel."""
        group = self._group
        if group.size == 1:
            out = self._compute(x, chosen, weights, chosen.numel())
            return out + meanwhile() if meanwhile else out
        count = backend_of(x).SIZES.expert_chunks
        by_rank = group.assignments_by_rank(self._router, chosen)
        lengths = [len(even_split(len(x), count, number)) for number in range(count)]
        chunks = [each.split(lengths) if count > 1 else (each,) for each in (by_rank, x, chosen, weights)]
        if self._router not in routing.sizes:
            routing.sizes[self._router] = group.agree_on_sizes(self._router, chunks[0])
        journeys = [Journey(group, *each) for each in zip(routing.sizes[self._router], *chunks, strict=True)]
        beside = meanwhile() if meanwhile else None
        returns = [each.start_back(self._compute(*each.arrive(), each.sizes.assignments)) for each in journeys]
        out = stacked([finish() for finish in returns])
        return out if beside is None else out + beside

    def _compute(self, x: Tensor, chosen: Tensor, weights: Tensor, assignments: int) -> Tensor:
        """The sum over those of each token's experts that this rank holds, of which there are `assignments` in all."""
        held = self._held
        is_here = (chosen >= held.start) & (chosen < held.stop)
        room = self._group.room(self._router.experts)
        experts = (chosen - held.start).where(is_here, room)
        slots = experts.flatten().argsort(stable=True)[:assignments].clone()
        ends = counts_of(experts, room + 1)[:-1].cumsum(0).int()
        copies = Copies.of(slots // chosen.shape[1], is_here.sum(1))
        return _Compute.apply(x, weights, slots, ends, copies, self, *self.parameters())


class _Compute(torch.autograd.Function):
    """`slots` has each row's place among the flattened `weights`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, slots: Tensor, ends: Tensor, copies: Copies, layer: Experts, *_: Tensor
    ) -> Tensor:
        factors = weights.flatten().index_select(0, slots)[:, None]
        total = None
        products = []
        for span in backend_of(x).expert_rows(copies, ends, layer.fast_paths):
            products.append(layer.first.forward(span, TokenRows(x, copies.tokens[span.rows])))
            activation = layer.kernels.run(
                WEIGHTED_ACTIVATION, products[-1], factors[span.rows], layer.activation.values
            )
            results = layer.second.forward(span, activation, factors[span.rows])
            del activation
            total = span.add_to_tokens(total, results)
        assert total is not None
        ctx.save_for_backward(x if layer.first.trains else None, factors, slots, ends, *copies, *products)
        ctx.layer = layer
        ctx.weights_shape = weights.shape
        return total.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: Experts = ctx.layer
        x, factors, slots, ends, tokens, by_token, starts, *products = ctx.saved_tensors
        spans = backend_of(grad).expert_rows(Copies(tokens, by_token, starts), ends, layer.fast_paths)
        buffers = functools.cache(main_grad)
        grad_x = None
        grad_factors = factors.new_empty(len(factors))
        for span, product in zip(spans, products, strict=True):
            own = factors[span.rows]
            grad_rows = TokenRows(grad, tokens[span.rows])
            grad_activation = layer.second.input_gradient(span, grad_rows)
            grad_product, through_the_matrix, activation = layer.kernels.run(
                WEIGHTED_ACTIVATION_BACKWARD, grad_activation, product.detach(), own, *layer.activation
            )
            del grad_activation
            grad_factors[span.rows] = through_the_matrix + layer.second.factors_gradient(span, grad_rows)
            layer.second.add_gradients(span, buffers, grad_rows, activation, own)
            del grad_rows, activation
            if x is not None:
                layer.first.add_gradients(span, buffers, grad_product, TokenRows(x, tokens[span.rows]))
            if ctx.needs_input_grad[0]:
                grad_x = span.add_to_tokens(grad_x, layer.first.input_gradient(span, grad_product))
        grad_weights = factors.new_zeros(ctx.weights_shape.numel()).index_copy_(0, slots, grad_factors)
        return (
            None if grad_x is None else grad_x.to(grad.dtype),
            grad_weights.view(ctx.weights_shape),
            *[None] * (len(ctx.needs_input_grad) - 2),
        )
