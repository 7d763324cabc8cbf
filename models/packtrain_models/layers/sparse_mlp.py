"""A sparse layer of a native family: the router, the experts, and any shared expert."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import backend_of, matmul
from packtrain_models.layers.collectives import summed_over_the_group
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.experts import Activation, Experts
from packtrain_models.layers.gates import gate_functions
from packtrain_models.layers.gradient_buffers import add_weight_gradient
from packtrain_models.layers.linear import ColumnLinear, RowLinear
from packtrain_models.layers.rope import Angles
from packtrain_models.layers.routers import Routing
from packtrain_models.parts.experts import SparseMlp


class _Scores(torch.autograd.Function):
    """Forward: x @ weight.T in fp32. Backward: in the training precision, as a linear layer's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        return backend_of(x).wide_product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        (x,) = ctx.saved_tensors
        grad = grad.to(ctx.weight.dtype)
        if x is not None:
            add_weight_gradient(ctx.weight, grad, x)
        return matmul(grad, ctx.weight) if ctx.needs_input_grad[0] else None, None


class SparseMlpLayer(nn.Module):
    """The ranks of a tensor-parallel group all route every token alike, and each has a term of every output."""

    def __init__(self, part: SparseMlp, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self._part = part
        self._group = execution.group
        self._before = part.before.build(self, config, execution) if part.before else None
        self._after = part.after.build(self, config, execution) if part.after else None
        self.router = execution.parameter(config, part.router_weight)
        activation = Activation(*gate_functions(part.activation.function))
        self.experts = Experts(config, execution, part.router, activation)
        if part.shared:
            inputs, output = part.shared.linear_layers()
            self.shared_gate = execution.parameter(config, part.shared_gate)
            self.shared_gate_up = ColumnLinear(config, execution, inputs, communicates=False)
            self.shared_down = RowLinear(config, execution, output, part.shared.activation, communicates=False)

    def forward(self, x: Tensor, batch: TokenBatch, angles: Angles) -> Tensor:
        assert batch.routing is not None
        x = self._before(x) if self._before else x
        out = summed_over_the_group(functools.partial(self._own_term, batch.routing), x, self._group)
        return self._after(out) if self._after else out

    def _own_term(self, routing: Routing, x: Tensor) -> Tensor:
        router = self._part.router
        probabilities = _Scores.apply(x, self.router).softmax(1)
        bias = routing.bias(router)
        ranked = probabilities.detach() if bias is None else probabilities.detach() + bias
        # A tie goes to the expert with the lower number. `topk` would leave that to the kernel and the batch's shape.
        chosen = ranked.argsort(dim=1, descending=True, stable=True)[:, : router.chosen].clone()
        weights = probabilities.gather(1, chosen)
        if self._part.normalises:
            weights = weights / weights.sum(1, keepdim=True)
        chosen, weights = routing.settled(router, chosen, weights, lambda: probabilities)
        shared = functools.partial(self._shared_expert, x) if self._part.shared else None
        return self.experts(x, weights, chosen, routing, shared)

    def _shared_expert(self, x: Tensor) -> Tensor:
        gate = _Scores.apply(x, self.shared_gate).sigmoid().to(x.dtype)
        return self.shared_down(self.shared_gate_up(x)) * gate
