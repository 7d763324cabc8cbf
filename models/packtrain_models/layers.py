"""Column-, row- and vocabulary-parallel layers. Each parameter is created empty, with its Sharding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.batch import TokenBatch
from packtrain_models.collectives import TensorGroup
from packtrain_models.config import ModelConfig
from packtrain_models.kernels import Kernels, RmsNorm, SwiGlu
from packtrain_models.loss import ChunkedLoss
from packtrain_models.matmul import add_weight_gradient, gradient_sum, matmul
from packtrain_models.sharding import Box, Sharding, Slice, even_split


@dataclass(frozen=True)
class Execution:
    """How a rank computes. None of it changes the result."""

    group: TensorGroup = field(default_factory=TensorGroup)
    kernels: Kernels = field(default_factory=Kernels)
    dtype: torch.dtype = torch.float32
    recompute: str = "none"  # selective: norm and SwiGLU outputs; full: whole layers

    def parameter(self, sharding: Sharding, matrix: bool) -> nn.Parameter:
        rows = sum(box.shape[0] for _, box in sharding.slices)
        shape = (rows, sharding.slices[0].box.shape[1]) if matrix else (rows,)
        parameter = nn.Parameter(torch.empty(shape, dtype=self.dtype))
        vars(parameter)["sharding"] = sharding
        return parameter

    def whole_vector(self, name: str, size: int, per_head: bool = False) -> nn.Parameter:
        """A vector that every rank holds: applied between the layers or, with `per_head`, to the rank's own heads."""
        partial = self.group.sequence or (per_head and self.group.size > 1)
        sharding = Sharding((Slice(name, Box.whole((size,))),), split=False, partial_gradient=partial)
        return self.parameter(sharding, matrix=False)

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
        all_tokens = ctx.group.start_all_tokens(_recall(ctx))
        grad_x = ctx.group.start_combine(matmul(grad, ctx.weight))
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
    """RMSNorm, then several projections fused into one, of which this rank computes the given `rows`."""

    def __init__(
        self, config: ModelConfig, execution: Execution, norm: str, rows: Mapping[str, range], bias: bool
    ) -> None:
        super().__init__()
        self.execution, self.eps = execution, config.rms_norm_eps

        def stacked(kind: str, width: int) -> Sharding:
            slices = (Slice(f"{name}.{kind}", Box(held.start, held.stop, 0, width)) for name, held in rows.items())
            return Sharding(tuple(slices), split=True)

        self.norm = execution.whole_vector(f"{norm}.weight", config.hidden_size)
        self.weight = execution.parameter(stacked("weight", config.hidden_size), matrix=True)
        self.bias = execution.parameter(stacked("bias", 1), matrix=False) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        execution = self.execution
        remake = (
            (lambda: execution.kernels.norm(x, self.norm, self.eps)) if execution.recompute == "selective" else None
        )
        out = _Column.apply(execution.norm(x, self.norm, self.eps), self.weight, execution.group, remake)
        return out if self.bias is None else out + self.bias


class RowLinear(nn.Module):
    """A projection back to the hidden size, from the input `columns` that this rank has. `gated`: SwiGLU first."""

    def __init__(
        self, config: ModelConfig, execution: Execution, name: str, columns: range, bias: bool, gated: bool
    ) -> None:
        super().__init__()
        self.execution, self.gated = execution, gated
        held = Slice(f"{name}.weight", Box(0, config.hidden_size, columns.start, columns.stop))
        self.weight = execution.parameter(Sharding((held,), split=True), matrix=True)
        self.bias = execution.whole_vector(f"{name}.bias", config.hidden_size) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        execution = self.execution
        remake = (lambda: execution.kernels.swiglu(x)) if self.gated and execution.recompute == "selective" else None
        out = _Row.apply(SwiGlu.apply(x, execution.kernels) if self.gated else x, self.weight, execution.group, remake)
        return out if self.bias is None else out + self.bias


def _vocabulary_rows(config: ModelConfig, execution: Execution, name: str, mirror: bool = False) -> nn.Parameter:
    rows = even_split(config.vocab_size, execution.group.size, execution.group.rank)
    held = Slice(name, Box(rows.start, rows.stop, 0, config.hidden_size))
    return execution.parameter(Sharding((held,), split=True, mirror=mirror, vocabulary=True), matrix=True)


class VocabEmbedding(nn.Module):
    def __init__(self, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.execution, self.pad = execution, config.pad_token_id
        self.weight = _vocabulary_rows(config, execution, "model.embed_tokens.weight")

    def forward(self, tokens: Tensor) -> Tensor:
        first = sharding_of(self.weight).slices[0].box.top
        return _Lookup.apply(self.weight, tokens, first, self.pad, self.execution.group)


class VocabLoss(nn.Module):
    """The final norm, the output layer and the summed loss."""

    def __init__(self, config: ModelConfig, execution: Execution, embedding: VocabEmbedding | None) -> None:
        super().__init__()
        self.execution, self.eps = execution, config.rms_norm_eps
        self.norm = execution.whole_vector("model.norm.weight", config.hidden_size)
        if not config.tie_word_embeddings:
            self.weight = _vocabulary_rows(config, execution, "lm_head.weight")
        elif embedding is None:
            self.weight = _vocabulary_rows(config, execution, "model.embed_tokens.weight", mirror=True)
        else:
            self.weight = embedding.weight

    def forward(self, x: Tensor, batch: TokenBatch, scale: float) -> Tensor:
        execution, first = self.execution, sharding_of(self.weight).slices[0].box.top
        x = execution.norm(x, self.norm, self.eps)
        told = scale if torch.is_grad_enabled() else None
        return ChunkedLoss.apply(x, self.weight, batch, first, execution.group, execution.kernels, told)
