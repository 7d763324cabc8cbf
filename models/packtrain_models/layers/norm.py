"""RMSNorm over columns that a rank holds whole, with its backward pass written out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gradient_buffers import gradient_sum
from packtrain_models.layers.kernels import Kernel
from packtrain_models.layers.weights import joined
from packtrain_models.parts.elementwise import Norm


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x_fp32 = x.float()
    return (x_fp32 * _inverse_rms(x_fp32, eps)).mul_(weight).to(x.dtype)


def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    inverse_rms = _inverse_rms(x.float(), eps)
    normalised = x * inverse_rms
    product = grad * normalised
    mean = (product * weight).mean(-1, keepdim=True)
    grad_x = (grad.float() * weight).addcmul_(normalised, -mean).mul_(inverse_rms)
    return grad_x.to(x.dtype), product.flatten(0, -2).sum(0)


NORM = Kernel(_norm, fixed=(1,))
NORM_BACKWARD = Kernel(_norm_backward, fixed=(2,))


class RmsNorm:
    """An RMSNorm as an `Operation`. Its weight is registered on `owner`."""

    def __init__(self, part: Norm, owner: nn.Module, config: ModelConfig, execution: Execution) -> None:
        self._part = part
        self._kernels = execution.kernels
        name = f"{part.name}.weight"
        self._weight = execution.register(owner, part.name.rpartition(".")[2], config, name)
        is_between_layers = "sequence" in config.parameters[name].placement.summed_over
        self._token_leaves = (execution.tensor_group if is_between_layers else TensorGroup()).token_leaves

    def __call__(self, x: Tensor) -> Tensor:
        return _Normalise.apply(x, self._weight, self)

    def _factor(self) -> Tensor:
        return self._weight.float() + 1 if self._part.zero_centred else self._weight

    def values(self, x: Tensor) -> Tensor:
        factor = self._factor()
        return joined([self._kernels.run(NORM, rows, factor, self._part.eps) for rows in self._token_leaves(x)])

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        """Add to the weight's gradient, and return the input's gradient."""
        return joined(list(map(self._backward_of_rows, self._token_leaves(grad.contiguous()), self._token_leaves(x))))

    def _backward_of_rows(self, grad: Tensor, x: Tensor) -> Tensor:
        grad_x, grad_weight = self._kernels.run(NORM_BACKWARD, grad, x, self._factor(), self._part.eps)
        if self._weight.requires_grad:
            gradient_sum(self._weight).add_(grad_weight)
        return grad_x


class _Normalise(torch.autograd.Function):
    """RMSNorm that saves only its input, since ZeRO-3 swaps a weight's data between the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: RmsNorm) -> Tensor:
        ctx.save_for_backward(x)
        ctx.norm = norm
        return norm.values(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.norm.backward(grad, *ctx.saved_tensors), None, None
