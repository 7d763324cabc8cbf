"""A sparse layer of a native family: the router, the experts, and any shared expert."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import backend_of, matmul
from packtrain_models.layers.collectives import TensorGroup, repeated_by_the_group, summed_over_the_group
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.experts import Activation, build_experts
from packtrain_models.layers.gates import gate_functions
from packtrain_models.layers.gradient_buffers import GradientBuffers
from packtrain_models.layers.linear import ColumnLinear, RowLinear
from packtrain_models.layers.norm import RmsNorm
from packtrain_models.layers.passes import TilePass
from packtrain_models.layers.products import DENSE
from packtrain_models.layers.routers import Routing
from packtrain_models.layers.weights import Weight, build_weight
from packtrain_models.parts.experts import SparseMlp


class _RouterProduct(torch.autograd.Function):
    """Forward: multiply by the weight, into fp32. Backward: as a linear layer, in the training precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, parameter: Tensor) -> Tensor:
        ctx.save_for_backward(x if parameter.requires_grad else None)
        ctx.weight = weight
        ctx.dtype = x.dtype
        return backend_of(x).fp32_product(x, weight.matrix().T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (x,) = ctx.saved_tensors
        grad = grad.to(ctx.dtype)
        ctx.weight.add_gradient(DENSE, GradientBuffers(), grad, x)
        return matmul(grad, ctx.weight.matrix()) if ctx.needs_input_grad[0] else None, None, None


def _scores(x: Tensor, weight: Weight) -> Tensor:
    return _RouterProduct.apply(x, weight, *weight.parameters)


class SparseMlpLayer(nn.Module):
    """A mixture-of-experts MLP.

    The ranks of a tensor-parallel group all route every token alike, and each has a term of every output. In exact mode
    the experts add up those terms themselves, so each rank has the whole output and the router's whole gradient.
    """

    def __init__(self, part: SparseMlp, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self._part = part
        self._group = group = execution.tensor_group
        is_whole = group.has_fixed_order
        self._over_the_group = repeated_by_the_group if is_whole else summed_over_the_group
        for_gates = replace(execution, tensor_group=TensorGroup()) if is_whole else execution
        self._before = RmsNorm(part.before, self, config, execution) if part.before else None
        self._after = RmsNorm(part.after, self, config, execution) if part.after else None
        self._router = build_weight(self, "router", config, for_gates, [part.router_weight])
        activation = Activation(*gate_functions(part.activation.function))
        self.experts = build_experts(config, execution, part.router, activation)
        if part.shared:
            inputs, output = part.shared.linear_layers()
            self._shared_gate = build_weight(self, "shared_gate", config, for_gates, [part.shared_gate])
            on_all_tokens = replace(execution, tensor_group=replace(group, sequence=False))
            self.shared_gate_up = ColumnLinear(config, on_all_tokens, inputs, communicates=is_whole)
            self.shared_down = RowLinear(config, on_all_tokens, output, part.shared.activation, communicates=is_whole)

    def forward(self, x: Tensor, current: TilePass) -> Tensor:
        assert current.routing is not None
        x = self._before(x) if self._before else x
        out = self._over_the_group(functools.partial(self._route_and_compute, current.routing), x, self._group)
        return self._after(out) if self._after else out

    def _route_and_compute(self, routing: Routing, x: Tensor) -> Tensor:
        router = self._part.router
        probabilities = _scores(x, self._router).softmax(1)
        bias = routing.bias(router)
        ranked = probabilities.detach() if bias is None else probabilities.detach() + bias
        # A tie goes to the expert with the lower number. `topk` would leave that to the kernel and the batch's shape.
        chosen = ranked.argsort(dim=1, descending=True, stable=True)[:, : router.chosen].clone()
        weights = probabilities.gather(1, chosen)
        if self._part.normalises:
            weights = weights / weights.sum(1, keepdim=True)
        chosen, weights = routing.mask_padding_and_add_balance_loss(router, chosen, weights, lambda: probabilities)
        shared = functools.partial(self._shared_expert, x) if self._part.shared else None
        return self.experts(x, weights, chosen, routing, shared)

    def _shared_expert(self, x: Tensor) -> Tensor:
        gate = _scores(x, self._shared_gate).sigmoid().to(x.dtype)
        return self.shared_down(*self.shared_gate_up(x)) * gate
