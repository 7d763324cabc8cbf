"""Gradients that go straight into a weight's fp32 buffer, without passing through autograd."""

from __future__ import annotations

from typing import Protocol, cast

import torch
from torch import Tensor

from packtrain_models.devices.backend import add_product_


class MainGrad(Protocol):
    """Gives the fp32 buffer that a weight's gradient is summed in, and whether the caller must overwrite it."""

    def __call__(self) -> tuple[Tensor, bool]: ...


class _WithBuffer(Protocol):
    main_grad: MainGrad


def set_main_grad(weight: Tensor, main_grad: MainGrad) -> None:
    cast(_WithBuffer, weight).main_grad = main_grad


def main_grad(weight: Tensor) -> tuple[Tensor, bool]:
    """As `MainGrad`. Where no engine has set one, the buffer is `weight.grad`."""
    if hasattr(weight, "main_grad"):
        return weight.main_grad()
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad, False


def gradient_sum(weight: Tensor) -> Tensor:
    """The weight's gradient so far, to add to in place."""
    buffer, overwrite = main_grad(weight)
    return buffer.zero_() if overwrite else buffer


def add_weight_gradient(weight: Tensor, grad: Tensor, x: Tensor, scale: float = 1.0) -> None:
    """For the product `scale * x @ weight.T`, whose own gradient is `grad`."""
    buffer, overwrite = main_grad(weight)
    add_product_(buffer, grad.T, x, scale, overwrite)
