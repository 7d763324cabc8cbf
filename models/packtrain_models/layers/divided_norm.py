"""RMSNorm over columns that are divided among the ranks of a tensor-parallel group."""

from __future__ import annotations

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
    """An RMSNorm of which each rank holds some columns. A rank that holds none only joins the all-reduces."""

    def __init__(self, part: Norm, owner: nn.Module, config: ModelConfig, execution: Execution) -> None:
        name = f"{part.name}.weight"
        self.part = part
        self.execution = execution
        self._trains = config.parameters[name].trains
        self._held = register_fused(owner, part.name.rpartition(".")[2], config, execution, [name])

    def __call__(self, x: Tensor) -> Tensor:
        weight = self._held[0] if self._held else x.new_empty(0).requires_grad_(self._trains)
        return _Normalise.apply(x, weight, self)


class _Normalise(torch.autograd.Function):
    """RMSNorm whose forward and backward pass each sum one number for each token over the tensor-parallel group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: DividedRmsNorm) -> Tensor:
        run = norm.execution.kernels.run
        inverse_rms = torch.rsqrt(norm.execution.tensor_group.sum_(run(SQUARES, x)) / norm.part.size + norm.part.eps)
        ctx.save_for_backward(x, inverse_rms)
        ctx.weight = weight  # not saved, since ZeRO-3 swaps its data between the passes
        ctx.norm = norm
        return run(SCALED, x, inverse_rms, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, inverse_rms = ctx.saved_tensors
        execution = ctx.norm.execution
        grad = grad.contiguous()
        row_sums, grad_weight = execution.kernels.run(GRADIENT_SUMS, grad, x, inverse_rms, ctx.weight)
        if ctx.weight.requires_grad:
            gradient_sum(ctx.weight).add_(grad_weight)
        mean = execution.tensor_group.sum_(row_sums) / ctx.norm.part.size
        return execution.kernels.run(INPUT_GRADIENT, grad, x, inverse_rms, mean, ctx.weight), None, None
