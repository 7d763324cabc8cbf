"""Gated activation functions, whose input is the gate's columns and then the up projection's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.layers.kernels import Kernel, Kernels


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    if torch.compiler.is_compiling():
        return torch.cat((torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate) * grad), -1)
    both = torch.empty_like(gate_up)
    grad_gate, grad_up = both.chunk(2, -1)
    torch.ops.aten.silu_backward(torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate)
    torch.ops.aten.silu(gate, out=grad_up).mul_(grad)
    return both


def _geglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.gelu(gate, approximate="tanh").mul_(up)


def _geglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    if torch.compiler.is_compiling():
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
        return torch.cat((grad_gate, F.gelu(gate, approximate="tanh") * grad), -1)
    both = torch.empty_like(gate_up)
    grad_gate, grad_up = both.chunk(2, -1)
    torch.ops.aten.gelu_backward(torch.mul(grad, up, out=grad_gate), gate, approximate="tanh", grad_input=grad_gate)
    torch.ops.aten.gelu(gate, approximate="tanh", out=grad_up).mul_(grad)
    return both


# By Transformers' name for the gate's function, the kernels of the forward and the backward pass.
_KERNELS = {
    "silu": (Kernel(_swiglu), Kernel(_swiglu_backward)),
    "gelu_pytorch_tanh": (Kernel(_geglu), Kernel(_geglu_backward)),
}


def gate_functions(name: str) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]:
    """Return the forward and the backward function, for a kernel that has further work to fuse with them."""
    forward, backward = _KERNELS[name]
    return forward.function, backward.function


class GatedActivation:
    """SwiGLU or GeGLU as an `Operation`. Its backward pass needs only its input."""

    def __init__(self, function: str, kernels: Kernels) -> None:
        self._forward, self._backward = _KERNELS[function]
        self._kernels = kernels

    def __call__(self, gate_up: Tensor) -> Tensor:
        return _Activate.apply(gate_up, self)

    def values(self, gate_up: Tensor) -> Tensor:
        return self._kernels.run(self._forward, gate_up)

    def backward(self, grad: Tensor, gate_up: Tensor) -> Tensor:
        return self._kernels.run(self._backward, grad, gate_up)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: GatedActivation) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return activation.values(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.activation.backward(grad, *ctx.saved_tensors), None
