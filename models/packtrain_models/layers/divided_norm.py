"""RMSNorm over columns that are divided among the ranks of a tensor-parallel group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gradient_buffers import gradient_sum
from packtrain_models.layers.kernels import Kernel
from packtrain_models.layers.weights import register_fused
from packtrain_models.parts.elementwise import Norm


def _squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()


def _scaled(x: Tensor, inverse_rms: Tensor, weight: Tensor) -> Tensor:
    return (x * inverse_rms).mul_(weight).to(x.dtype)


def _gradient_sums(grad: Tensor, x: Tensor, inverse_rms: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    product = (x * inverse_rms).mul_(grad)
    return (product * weight).sum(-1, keepdim=True), product.sum(0)


def _input_gradient(grad: Tensor, x: Tensor, inverse_rms: Tensor, mean: Tensor, weight: Tensor) -> Tensor:
    return (grad.float() * weight).addcmul_(x, -mean * inverse_rms).mul_(inverse_rms).to(x.dtype)


SQUARES = Kernel(_squares)
SCALED = Kernel(_scaled, fixed=(2,))
GRADIENT_SUMS = Kernel(_gradient_sums, fixed=(3,))
INPUT_GRADIENT = Kernel(_input_gradient, fixed=(4,))


class DividedRmsNorm:
    """An RMSNorm of which each leaf holds some columns. A leaf that holds none only joins the all-reduces."""

    def __init__(self, part: Norm, owner: nn.Module, config: ModelConfig, execution: Execution) -> None:
        name = f"{part.name}.weight"
        self.part = part
        self.execution = execution
        self._trains = config.parameters[name].trains
        attribute = part.name.rpartition(".")[2]
        self._held = [register_fused(owner, attribute, config, leaf, [name]) for leaf in execution.leaves]

    def __call__(self, by_leaf: Sequence[Tensor]) -> Sequence[Tensor]:
        weights = [held[0] if held else by_leaf[0].new_empty(0).requires_grad_(self._trains) for held in self._held]
        return _Normalise.apply(self, *by_leaf, *weights)


class _Normalise(torch.autograd.Function):
    """RMSNorm whose forward and backward pass each sum one number for each token over the tensor-parallel group."""

    @staticmethod
    def forward(ctx: Any, norm: DividedRmsNorm, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, weights = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        run = norm.execution.kernels.run
        squares = norm.execution.tensor_group.sum_leaves(run(SQUARES, x) for x in inputs)
        inverse_rms = torch.rsqrt(squares / norm.part.size + norm.part.eps)
        ctx.save_for_backward(*inputs, inverse_rms)
        ctx.weights = weights  # not saved, since ZeRO-3 swaps their data between the passes
        ctx.norm = norm
        return tuple(run(SCALED, x, inverse_rms, weight) for x, weight in zip(inputs, weights, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, inverse_rms = ctx.saved_tensors
        run = ctx.norm.execution.kernels.run
        by_leaf = list(zip((grad.contiguous() for grad in grads), inputs, ctx.weights, strict=True))
        row_sums = []
        for grad, x, weight in by_leaf:
            of_leaf, grad_weight = run(GRADIENT_SUMS, grad, x, inverse_rms, weight)
            row_sums.append(of_leaf)
            if weight.requires_grad:
                gradient_sum(weight).add_(grad_weight)
        mean = ctx.norm.execution.tensor_group.sum_leaves(row_sums) / ctx.norm.part.size
        grad_inputs = [run(INPUT_GRADIENT, grad, x, inverse_rms, mean, weight) for grad, x, weight in by_leaf]
        return None, *grad_inputs, *[None] * len(inputs)
