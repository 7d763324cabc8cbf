"""Column-, row- and vocabulary-parallel layers. Each parameter is created empty, with its Sharding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.collectives import TensorGroup
from packtrain_models.config import ModelConfig, ModelError
from packtrain_models.kernels import Kernels, RmsNorm, SwiGlu
from packtrain_models.matmul import add_weight_gradient, gradient_sum, matmul
from packtrain_models.parameters import EMBEDDING, Split
from packtrain_models.sharding import Sharding, Slice, box_of


@dataclass(frozen=True)
class Execution:
    """How a rank computes. None of it changes the result."""

    group: TensorGroup = field(default_factory=TensorGroup)
    kernels: Kernels = field(default_factory=Kernels)
    dtype: torch.dtype = torch.float32
    recompute: str = "none"  # selective: norm and SwiGLU outputs; full: whole layers

    def parameter(self, config: ModelConfig, *names: str, mirror: bool = False) -> nn.Parameter:
        """Empty, for this rank's part of these tensors of the parameter table, stacked by rows."""
        specs, group = [config.parameters[name] for name in names], self.group
        spec = specs[0]
        if any(each.trains != spec.trains for each in specs):
            raise ModelError(f"{', '.join(names)} are fused into one weight, so all or none of them must be frozen")
        boxes = [box_of(each, config, group.size, group.rank) for each in specs]
        rows = sum(box.shape[0] for box in boxes)
        shape = (rows, boxes[0].shape[1]) if len(spec.shape) > 1 else (rows,)
        partial = {Split.WHOLE_BETWEEN_LAYERS: group.sequence, Split.WHOLE_FOR_HEADS: group.size > 1}
        parameter = nn.Parameter(torch.empty(shape, dtype=self.dtype), requires_grad=spec.trains)
        slices = tuple(map(Slice, names, boxes))
        vars(parameter)["sharding"] = Sharding(slices, spec, mirror, partial.get(spec.split, False))
        return parameter

    def bias(self, config: ModelConfig, *projections: str) -> nn.Parameter | None:
        names = [f"{projection}.bias" for projection in projections]
        return self.parameter(config, *names) if names[0] in config.parameters else None

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return RmsNorm.apply(x, weight, eps, self.kernels)


def sharding_of(parameter: Tensor) -> Sharding:
    return vars(parameter)["sharding"]


def _keep(ctx: Any, x: Tensor, weight: Tensor, group: TensorGroup, remake: Callable[[], Tensor] | None) -> None:
    if remake is None:
        ctx.save_for_backward(x)
    ctx.weight, ctx.group, ctx.remake = weight, group, remake


def _recall(ctx: Any) -> Tensor:
    remake, ctx.remake = ctx.remake, None
    return remake() if remake else ctx.saved_tensors[0]


class _Column(torch.autograd.Function):
    """Forward: all tokens times this rank's rows. Backward: the input's gradient is summed over the group.

    Each of the backward pass's two collectives runs beside the product that does not need it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: TensorGroup, remake: Callable[[], Tensor] | None) -> Tensor:
        _keep(ctx, x, weight, group, remake)
        return group.gather_and_multiply(x, weight.T)[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        all_tokens = ctx.group.start_all_tokens(_recall(ctx)) if ctx.weight.requires_grad else None
        grad_x = ctx.group.start_combine(matmul(grad, ctx.weight))
        if all_tokens:
            add_weight_gradient(ctx.weight, grad, all_tokens())
        return grad_x(), None, None, None


class _Row(torch.autograd.Function):
    """Forward: this rank's columns, summed over the group. Backward: local, given all tokens' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: TensorGroup, remake: Callable[[], Tensor] | None) -> Tensor:
        _keep(ctx, x, weight, group, remake)
        return group.multiply_and_combine(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, grad_x = ctx.group.gather_and_multiply(grad, ctx.weight)
        if ctx.weight.requires_grad:
            add_weight_gradient(ctx.weight, grad, _recall(ctx))
        return grad_x, None, None, None


class _Lookup(torch.autograd.Function):
    """Forward: the rows that this rank holds, summed over the group. Backward: adds to those rows only."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, first: int, pad: int | None, group: TensorGroup) -> Tensor:
        # Other ranks' tokens add zeros. They are spread over the rows, since CUDA adds to one row in sequence.
        rows = (tokens - first) % len(weight)
        here = rows + first == tokens
        ctx.weight, ctx.rows, ctx.group = weight, rows, group
        ctx.learns = here if pad is None else here & (tokens != pad)
        return group.start_combine(weight[rows].where(here[:, None], 0))()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient_sum(ctx.weight)
        grad = ctx.group.start_all_tokens(grad)().where(ctx.learns[:, None], 0).to(total.dtype)
        # On each device, the call that sums a repeated token's rows in a fixed order.
        if grad.is_cpu:
            total.index_add_(0, ctx.rows, grad)
        else:
            total.index_put_((ctx.rows,), grad, accumulate=True)
        return None, None, None, None, None


class ColumnLinear(nn.Module):
    """RMSNorm, then several projections fused into one, of which this rank computes some rows."""

    def __init__(self, config: ModelConfig, execution: Execution, norm: str, projections: Sequence[str]) -> None:
        super().__init__()
        self.execution, self.eps = execution, config.rms_norm_eps
        self.norm = execution.parameter(config, f"{norm}.weight")
        self.weight = execution.parameter(config, *(f"{name}.weight" for name in projections))
        self.bias = execution.bias(config, *projections)

    def forward(self, x: Tensor) -> Tensor:
        execution = self.execution
        remake = (
            (lambda: execution.kernels.norm(x, self.norm, self.eps)) if execution.recompute == "selective" else None
        )
        out = _Column.apply(execution.norm(x, self.norm, self.eps), self.weight, execution.group, remake)
        return out if self.bias is None else out + self.bias


class RowLinear(nn.Module):
    """A projection back to the hidden size, from the input columns that this rank has. `gated`: SwiGLU first."""

    def __init__(self, config: ModelConfig, execution: Execution, name: str, gated: bool) -> None:
        super().__init__()
        self.execution, self.gated = execution, gated
        self.weight = execution.parameter(config, f"{name}.weight")
        self.bias = execution.bias(config, name)

    def forward(self, x: Tensor) -> Tensor:
        execution = self.execution
        remake = (lambda: execution.kernels.swiglu(x)) if self.gated and execution.recompute == "selective" else None
        out = _Row.apply(SwiGlu.apply(x, execution.kernels) if self.gated else x, self.weight, execution.group, remake)
        return out if self.bias is None else out + self.bias


class VocabEmbedding(nn.Module):
    def __init__(self, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.execution, self.pad = execution, config.pad_token_id
        self.weight = execution.parameter(config, EMBEDDING)

    def forward(self, tokens: Tensor) -> Tensor:
        first = sharding_of(self.weight).slices[0].box.top
        return _Lookup.apply(self.weight, tokens, first, self.pad, self.execution.group)
