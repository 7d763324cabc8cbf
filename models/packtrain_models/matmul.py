"""Matrix products, and weight gradients that go straight into the gradient buffer."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


@functools.cache
def cpu_is_fast_at(dtype: torch.dtype) -> bool:
    """Whether the CPU has instructions for this type. Without them torch's product is some 70 times slower."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return dtype != torch.float16


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cpu and not cpu_is_fast_at(a.dtype):
        return (a.float() @ b.float()).to(a.dtype)
    return a @ b


def add_product_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """total += a @ b, where `total` may be wider than the factors."""
    if total.dtype == a.dtype == torch.float32 or (total.dtype == a.dtype and not a.is_cpu):
        return total.addmm_(a, b)
    return total.add_(matmul(a, b))


def weight_gradient(weight: Tensor, grad: Tensor, x: Tensor) -> Tensor | None:
    """The gradient of `x @ weight.T`, or None once it has been added to a gradient that the weight has."""
    if weight.grad is None:
        return matmul(grad.T, x)
    add_product_(weight.grad, grad.T, x)
    return None
