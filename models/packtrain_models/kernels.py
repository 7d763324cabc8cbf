"""The element-wise work as plain functions, which torch.compile can fuse, and their autograd wrappers.

Backward passes are written out so that each keeps only its input. Where a function has two forms, the uncompiled one
writes into its result to save a copy, which the compiler would not follow.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.fusing import FusedKernel
from packtrain_models.matmul import gradient_sum


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * _inverse_rms(wide, eps)).mul_(weight).to(x.dtype)


def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    inverse = _inverse_rms(x.float(), eps)
    unit = x * inverse
    product = grad * unit
    mean = (product * weight).mean(-1, keepdim=True)
    grad_x = (grad.float() * weight).addcmul_(unit, -mean).mul_(inverse)
    return grad_x.to(x.dtype), product.flatten(0, -2).sum(0)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    if torch.compiler.is_compiling():
        return torch.cat((torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate) * grad), -1)
    grad_gate, grad_up = (both := torch.empty_like(gate_up)).chunk(2, -1)
    torch.ops.aten.silu_backward(torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate)
    torch.ops.aten.silu(gate, out=grad_up).mul_(grad)
    return both


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # x: [tokens, heads, head_dim]; cos, sin: [tokens, 1, head_dim / 2] in fp32
    low, high = x.chunk(2, -1)
    if torch.compiler.is_compiling():
        return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(x.dtype)
    out_low, out_high = (out := x * torch.cat((cos, cos), -1)).chunk(2, -1)
    out_low.addcmul_(high, sin, value=-1)
    out_high.addcmul_(low, sin)
    return out.to(x.dtype)


def _softmax_parts(logits: Tensor, column: Tensor) -> Tensor:
    """[3, rows]: each row's maximum, its sum of exp(logit - maximum), and its logit in `column`."""
    wide = logits.float()
    top = wide.amax(-1, keepdim=True)
    return torch.stack((top[:, 0], (wide - top).exp_().sum(-1), wide.gather(1, column[:, None])[:, 0]))


def _logit_gradient_(logits: Tensor, log_total: Tensor, column: Tensor, here: Tensor) -> None:
    """Overwrite the logits with their softmax, less one in `column` for the rows whose target is `here`."""
    target = (torch.arange(logits.shape[1], device=logits.device) == column[:, None]) & here[:, None]
    logits.copy_((logits.float() - log_total[:, None]).exp() - target.float())


@dataclass(frozen=True)
class Kernels:
    norm: Callable[..., Tensor] = _norm
    norm_backward: Callable[..., tuple[Tensor, Tensor]] = _norm_backward
    swiglu: Callable[..., Tensor] = _swiglu
    swiglu_backward: Callable[..., Tensor] = _swiglu_backward
    rotate: Callable[..., Tensor] = _rotate
    softmax_parts: Callable[..., Tensor] = _softmax_parts
    logit_gradient_: Callable[..., None] = _logit_gradient_
    fused: bool = False

    @classmethod
    def compiled(cls, warn: Callable[[str], None] = warnings.warn, backend: Any = "inductor") -> Kernels:
        """Fused kernels. One that cannot be built (without a compiler, say) tells `warn` why and runs as written."""
        weight_position = {"norm": (1,), "norm_backward": (2,)}
        kernels: dict[str, Any] = {
            each.name: FusedKernel(each.default, weight_position.get(each.name, ()), warn, backend)
            for each in fields(cls)
            if callable(each.default)
        }
        return cls(fused=True, **kernels)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.eps, ctx.kernels = weight, eps, kernels  # ZeRO-3 swaps a weight's data before backward
        return kernels.norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight = ctx.kernels.norm_backward(grad.contiguous(), *ctx.saved_tensors, ctx.weight, ctx.eps)
        if ctx.weight.requires_grad:
            gradient_sum(ctx.weight).add_(grad_weight)
        return grad_x, None, None, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.kernels = kernels
        return kernels.swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.kernels.swiglu_backward(grad, *ctx.saved_tensors), None


class Rotate(torch.autograd.Function):
    """RoPE. Backward turns the gradient by the opposite angle."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.cos, ctx.sin, ctx.kernels = cos, sin, kernels
        return kernels.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.kernels.rotate(grad, ctx.cos, -ctx.sin), None, None, None
