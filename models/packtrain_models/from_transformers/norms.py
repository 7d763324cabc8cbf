"""Compiling a Transformers model's own RMSNorms, which uncompiled make about twenty passes over their input in fp32."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.layers.kernels import Kernel, Kernels


def _normalise(x: Tensor, weight: Tensor, module: nn.Module) -> Tensor:
    return torch.func.functional_call(module, {"weight": weight}, x)


def _normalise_backward(grad: Tensor, x: Tensor, weight: Tensor, module: nn.Module) -> tuple[Tensor, Tensor]:
    return torch.func.vjp(lambda *inputs: _normalise(*inputs, module), x, weight)[1](grad)  # type: ignore[call-arg]


NORMALISE = Kernel(_normalise, fixed=(1,))
NORMALISE_BACKWARD = Kernel(_normalise_backward, fixed=(2,))


def is_a_plain_norm(module: nn.Module) -> bool:
    """Whether the module is an RMSNorm whose only tensor is a weight for each column."""
    shapes = {name: len(parameter.shape) for name, parameter in module.named_parameters()}
    return type(module).__name__.endswith("RMSNorm") and shapes == {"weight": 1} and not list(module.buffers())


class FusedNorm:
    """Wraps the forward pass of a plain RMSNorm module in a compiled kernel.

    Make it before the module gets its parameter, hooks or other wrappers.
    """

    def __init__(self, module: nn.Module, kernels: Kernels) -> None:
        self._module = module
        self.bare = copy.deepcopy(module)  # the compiler must not follow the hooks that the engine adds to `module`
        self.kernels = kernels

    def __call__(self, forward: Callable[..., Any], x: Tensor, *others: Any, **options: Any) -> Any:
        weight = self._module.get_parameter("weight")
        if others or options or x.shape[-1:] != weight.shape:  # a gated norm has a second input
            return forward(x, *others, **options)
        return _Normalise.apply(x.reshape(-1, x.shape[-1]), weight, self).view(x.shape)


class _Normalise(torch.autograd.Function):
    """The module's RMSNorm, saving only its input, since ZeRO-3 swaps a weight's data between the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: FusedNorm) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        ctx.norm = norm
        return norm.kernels.run(NORMALISE, x, weight.detach(), norm.bare)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        arguments = grad.contiguous(), x.detach(), ctx.weight.detach(), ctx.norm.bare
        return *ctx.norm.kernels.run(NORMALISE_BACKWARD, *arguments), None
