"""A rank's experts of one layer, with any LoRA beside them.

The router's weight multiplies an expert's activation and not its output, so the backward pass needs only the tokens
and the first product. It gathers the rows and computes the activation again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.grouped import ExpertInput, ExpertRows, TokenCopies, TokenRows, counts_of, dense
from packtrain_models.layers.collectives import for_each_leaf, sum_of_leaves
from packtrain_models.layers.dispatch import Dispatch, DispatchSizes
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gradient_buffers import GradientBuffers
from packtrain_models.layers.kernels import Kernel
from packtrain_models.layers.lora import AdaptedWeight, register_pair
from packtrain_models.layers.routers import Routing
from packtrain_models.layers.weights import TransposedWeight, build_weight, joined, register_fused
from packtrain_models.parameters import lora_names
from packtrain_models.placement import even_split
from packtrain_models.routing import Router


class Activation(NamedTuple):
    """The function between an expert's two products."""

    values: Callable[[Tensor], Tensor]
    # It takes the output's gradient and the input, and returns the input's gradient. If None, autograd derives it.
    backward: Callable[[Tensor, Tensor], Tensor] | None = None


class _Projection:
    """One linear layer of each expert. Where its input has been multiplied by `routing_weights`, so is its bias."""

    def __init__(self, owner: nn.Module, config: ModelConfig, execution: Execution, name: str) -> None:
        kind = name.rpartition(".")[2]
        weight = build_weight(owner, kind, config, execution, [name])
        bias_names = {f"{name}_bias"} & config.parameters.keys()
        self._bias = next(iter(register_fused(owner, f"{kind}_bias", config, execution, list(bias_names))), None)
        pairs = register_pair(owner, f"_{kind}", config, execution, name, lora_names(name))
        self.weight = AdaptedWeight(
            TransposedWeight(weight) if config.architecture.projections[name] else weight, pairs
        )
        self.trains = any(
            parameter is not None and parameter.requires_grad for parameter in (*self.weight.parameters, self._bias)
        )

    def forward(self, span: ExpertRows, x: ExpertInput, routing_weights: Tensor | None = None) -> Tensor:
        out = self.weight.multiply(span, x, self.weight.project_down(span, x))
        if self._bias is None:
            return out
        bias = span.for_each_row(self._bias)
        return out.add_(bias) if routing_weights is None else out.addcmul_(bias, routing_weights.to(out.dtype))

    def routing_gradient(self, span: ExpertRows, grad: ExpertInput) -> Tensor | float:
        """Return the bias's contribution to the gradient of the routing weights."""
        if self._bias is None:
            return 0.0
        return (dense(grad) * span.for_each_row(self._bias)).sum(1, dtype=torch.float32)

    def add_gradients(
        self,
        span: ExpertRows,
        buffers: GradientBuffers,
        grad: ExpertInput,
        grad_down: Tensor | None,
        x: ExpertInput,
        routing_weights: Tensor | None = None,
    ) -> None:
        if not self.trains:
            return
        self.weight.add_gradients(span, buffers, grad, x, self.weight.project_down(span, x), grad_down)
        if (bias := self._bias) is not None and bias.requires_grad:
            factors = bias.new_ones(len(grad), 1) if routing_weights is None else routing_weights.to(bias.dtype)
            bias_gradient, overwrite = buffers.part_of(bias, span.part)
            span.add_outer_(bias_gradient[:, None], factors, grad, 1.0, overwrite)


def _weighted_activation(product: Tensor, routing_weights: Tensor, values: Callable[[Tensor], Tensor]) -> Tensor:
    return values(product).mul_(routing_weights)


def _weighted_activation_backward(
    grad: Tensor,
    product: Tensor,
    routing_weights: Tensor,
    values: Callable[[Tensor], Tensor],
    backward: Callable[[Tensor, Tensor], Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the product and of the routing weights, and the weighted activation itself once more."""
    activation, derived, *_ = (values(product), None) if backward else torch.func.vjp(values, product)
    grad_weights = (grad * activation).sum(1, dtype=torch.float32)
    grad = (grad * routing_weights).to(grad.dtype) if torch.compiler.is_compiling() else grad.mul_(routing_weights)
    grad_product = backward(grad, product) if backward else derived(grad)[0]  # type: ignore[misc]
    return grad_product, grad_weights, activation.mul_(routing_weights)


WEIGHTED_ACTIVATION = Kernel(_weighted_activation)
WEIGHTED_ACTIVATION_BACKWARD = Kernel(_weighted_activation_backward)


class _SortedRows(NamedTuple):
    """A row is one token for one expert, and the rows are sorted by expert."""

    weight_indices: Tensor  # each row's index in the flattened routing weights
    ends: Tensor  # the end of each expert's rows
    copies: TokenCopies


class Experts(nn.Module):
    """This rank's experts of one layer.

    Every parameter belongs to this module itself, so that ZeRO-3 gathers them together.
    """

    def __init__(self, config: ModelConfig, execution: Execution, router: Router, activation: Activation) -> None:
        super().__init__()
        self._router = router
        self._group = execution.expert_group
        self._held = even_split(router.experts, *self._group.position)
        self.kernels = execution.kernels
        self.fast_paths = execution.fast_paths
        self.activation = activation
        first = "gate_up_proj" if f"{router.name}.gate_up_proj" in config.parameters else "up_proj"
        names = f"{router.name}.{first}", f"{router.name}.down_proj"
        self.leaves = [[_Projection(self, config, leaf, name) for name in names] for leaf in execution.leaves]

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        chosen: Tensor,
        routing: Routing,
        shared_expert: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Return the weighted sum of each token's `chosen` experts.

        The result of any `shared_expert` is added. It runs while the tokens travel to other ranks.
        """
        group = self._group
        if group.size == 1:
            out = self._compute(x, chosen, weights, DispatchSizes([len(x)], [len(x)], chosen.numel()))
            return out + shared_expert() if shared_expert else out
        count = self._chunks(x)
        by_rank = group.assignments_by_rank(self._router, chosen)
        lengths = [len(even_split(len(x), count, number)) for number in range(count)]
        chunks = [values.split(lengths) if count > 1 else (values,) for values in (by_rank, x, chosen, weights)]
        if self._router not in routing.sizes:
            routing.sizes[self._router] = group.agree_on_sizes(self._router, chunks[0])
        dispatches = [Dispatch(group, *chunk) for chunk in zip(routing.sizes[self._router], *chunks, strict=True)]
        shared = shared_expert() if shared_expert else None
        returns = [dispatch.start_back(self._compute(*dispatch.arrive(), dispatch.sizes)) for dispatch in dispatches]
        out = joined([finish() for finish in returns])
        return out if shared is None else out + shared

    def _chunks(self, x: Tensor) -> int:
        return backend_of(x).SIZES.expert_chunks

    def _compute(self, x: Tensor, chosen: Tensor, weights: Tensor, sizes: DispatchSizes) -> Tensor:
        """Sum over those of each token's experts that this rank holds."""
        return self._through_a_leaf(0, x, weights, self._sorted_rows(chosen, sizes.assignments))

    def _through_a_leaf(self, leaf: int, x: Tensor, weights: Tensor, rows: _SortedRows) -> Tensor:
        return _ExpertMlp.apply(x, weights, *rows, self, leaf, *self.parameters())

    def _sorted_rows(self, chosen: Tensor, assignments: int) -> _SortedRows:
        """Sort the `assignments` pairs of a token and one of this rank's experts by expert."""
        held = self._held
        is_here = (chosen >= held.start) & (chosen < held.stop)
        capacity = self._group.capacity(self._router.experts)
        experts = (chosen - held.start).where(is_here, capacity)
        weight_indices = experts.flatten().argsort(stable=True)[:assignments].clone()
        ends = counts_of(experts, capacity + 1)[:-1].cumsum(0).int()
        copies = TokenCopies.of(weight_indices // chosen.shape[1], is_here.sum(1))
        return _SortedRows(weight_indices, ends, copies)


class FixedOrderExperts(Experts):
    """Exact mode's experts, whose results have the same bits at every expert size and tensor size.

    A token travels once for each of its experts, and its own rank adds their results up. Each sender's rows are
    multiplied by themselves, as they would be at an expert size of 1. The result is already summed over the
    tensor-parallel group, since that sum must come before the one over a token's experts.
    """

    def __init__(self, config: ModelConfig, execution: Execution, router: Router, activation: Activation) -> None:
        super().__init__(config, execution, router._replace(chosen=1), activation)
        self._tensor_group = replace(execution.tensor_group, sequence=False)

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        chosen: Tensor,
        routing: Routing,
        shared_expert: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        copies = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
        results = super().forward(copies, weights.reshape(-1, 1), chosen.reshape(-1, 1), routing)
        out = results.unflatten(0, chosen.shape).sum(1)
        return out + shared_expert() if shared_expert else out

    def _chunks(self, x: Tensor) -> int:
        return 1

    def _compute(self, x: Tensor, chosen: Tensor, weights: Tensor, sizes: DispatchSizes) -> Tensor:
        group = self._tensor_group
        rows = [self._sorted_rows(of_sender, len(of_sender)) for of_sender in chosen.split(sizes.incoming)]

        def term(leaf: int, x: Tensor, weights: Tensor) -> Tensor:
            by_sender = zip(x.split(sizes.incoming), weights.split(sizes.incoming), rows, strict=True)
            return joined([self._through_a_leaf(leaf, *of_sender) for of_sender in by_sender])

        terms = map(term, range(len(self.leaves)), for_each_leaf(x, group), for_each_leaf(weights, group))
        return sum_of_leaves(list(terms), group)


def build_experts(config: ModelConfig, execution: Execution, router: Router, activation: Activation) -> Experts:
    kind = FixedOrderExperts if execution.tensor_group.has_fixed_order else Experts
    return kind(config, execution, router, activation)


class _ExpertMlp(torch.autograd.Function):
    """Both projections of one leaf of all of a rank's experts, with the activation between them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        weight_indices: Tensor,
        ends: Tensor,
        copies: TokenCopies,
        layer: Experts,
        leaf: int,
        *_: Tensor,
    ) -> Tensor:
        row_weights = weights.flatten().index_select(0, weight_indices)[:, None]
        first, second = layer.leaves[leaf]
        out = None
        products = []
        for span in backend_of(x).expert_rows(copies, ends, layer.fast_paths):
            span_weights = row_weights[span.rows]
            products.append(first.forward(span, TokenRows(x, copies.tokens[span.rows])))
            activation = layer.kernels.run(WEIGHTED_ACTIVATION, products[-1], span_weights, layer.activation.values)
            results = second.forward(span, activation, span_weights)
            del activation
            out = span.add_to_tokens(out, results)
        assert out is not None
        ctx.save_for_backward(x if first.trains else None, row_weights, weight_indices, ends, *copies, *products)
        ctx.layer = layer
        ctx.leaf = leaf
        ctx.weights_shape = weights.shape
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: Experts = ctx.layer
        first, second = layer.leaves[ctx.leaf]
        x, row_weights, weight_indices, ends, tokens, by_token, starts, *products = ctx.saved_tensors
        spans = backend_of(grad).expert_rows(TokenCopies(tokens, by_token, starts), ends, layer.fast_paths)
        buffers = GradientBuffers()
        grad_x = None
        grad_row_weights = row_weights.new_empty(len(row_weights))
        for span, product in zip(spans, products, strict=True):
            span_weights = row_weights[span.rows]
            grad_rows = TokenRows(grad, tokens[span.rows])
            grad_activation, grad_down = second.weight.input_gradient(span, grad_rows)
            grad_product, grad_without_bias, activation = layer.kernels.run(
                WEIGHTED_ACTIVATION_BACKWARD, grad_activation, product.detach(), span_weights, *layer.activation
            )
            del grad_activation
            grad_row_weights[span.rows] = grad_without_bias + second.routing_gradient(span, grad_rows)
            second.add_gradients(span, buffers, grad_rows, grad_down, activation, span_weights)
            del grad_rows, activation
            if ctx.needs_input_grad[0]:
                term, grad_down = first.weight.input_gradient(span, grad_product)
                grad_x = span.add_to_tokens(grad_x, term)
                del term
            else:
                grad_down = first.weight.add_input_gradient_(span, None, grad_product)
            first.add_gradients(span, buffers, grad_product, grad_down, TokenRows(x, tokens[span.rows]))
        grad_weights = row_weights.new_zeros(ctx.weights_shape.numel()).index_copy_(0, weight_indices, grad_row_weights)
        return (
            None if grad_x is None else grad_x.to(grad.dtype),
            grad_weights.view(ctx.weights_shape),
            *[None] * (len(ctx.needs_input_grad) - 2),
        )
