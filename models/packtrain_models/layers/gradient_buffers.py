"""Gradients that go straight into a weight's fp32 buffer, without passing through autograd."""

from __future__ import annotations

from typing import Protocol, cast

import torch
from torch import Tensor


class MainGrad(Protocol):
    """Returns the fp32 buffer that a weight's gradient is summed in, and whether the caller must overwrite it.

    Each call begins a new term of the gradient, and ends the caller's use of any buffer from an earlier call. Exact
    mode rounds each term by itself, so a term must not span several leaves or micro-batches.
    """

    def __call__(self) -> tuple[Tensor, bool]: ...


class _WithBuffer(Protocol):
    main_grad: MainGrad


def set_main_grad(weight: Tensor, main_grad: MainGrad) -> None:
    """Tell the layers where to sum this weight's gradient, as Megatron's attribute `main_grad` does."""
    cast(_WithBuffer, weight).main_grad = main_grad


def main_grad(weight: Tensor) -> tuple[Tensor, bool]:
    """Call the weight's `MainGrad`. Where no engine has set one, the buffer is `weight.grad`."""
    if hasattr(weight, "main_grad"):
        return weight.main_grad()
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad, False


def gradient_sum(weight: Tensor) -> Tensor:
    """Return the weight's gradient so far, to add to in place."""
    buffer, overwrite = main_grad(weight)
    return buffer.zero_() if overwrite else buffer


class GradientBuffers:
    """Hands out the buffers for one backward pass through one leaf of a layer.

    The pass may write a gradient in several parts, and must write every part of a gradient of which it writes any.
    """

    def __init__(self) -> None:
        self._buffers: dict[Tensor, tuple[Tensor, bool]] = {}
        self._written: set[tuple[int, int | None]] = set()

    def part_of(self, weight: Tensor, part: slice) -> tuple[Tensor, bool]:
        """Return this range of the first dimension of the weight's buffer, and whether the caller must overwrite it."""
        if weight not in self._buffers:
            self._buffers[weight] = main_grad(weight)
        buffer, is_stale = self._buffers[weight]
        is_first = (id(weight), part.start) not in self._written
        self._written.add((id(weight), part.start))
        return buffer[part], is_stale and is_first
