"""The output projection and cross-entropy together, in chunks of tokens, over a split vocabulary."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.collectives import TensorGroup
from packtrain_models.kernels import Kernels
from packtrain_models.matmul import add_product_, matmul

# Tokens whose logits exist at once: enough rows to keep the matrix products at full speed.
CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}


class ChunkedLoss(torch.autograd.Function):
    """The summed loss of the batch's trained tokens.

    Forward also computes both gradients while each chunk's logits are at hand; backward only scales them.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, batch: TokenBatch, first: int, group: TensorGroup, kernels: Kernels,
        training: bool,
    ) -> Tensor:  # fmt: skip
        x = group.all_tokens(x)
        total = x.new_zeros((), dtype=torch.float32)
        if training:
            grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight, dtype=torch.float32)
        step = CHUNK_TOKENS.get(x.device.type, 4096)
        for start in range(0, len(batch.trained), step):
            rows, column = batch.trained[start : start + step], batch.targets[start : start + step] - first
            hidden = x[rows]
            score = _score_fused if kernels.fused else _score_in_place
            loss, grad_logits = score(matmul(hidden, weight.T), column, group, kernels)
            total += loss
            if training:
                grad_x[rows] = matmul(grad_logits, weight)
                add_product_(grad_weight, grad_logits.T, hidden)
            del grad_logits
        if training:
            ctx.grads, ctx.weight = (group.start_combine(grad_x), grad_weight), weight
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (finish, grad_weight), weight = ctx.grads, ctx.weight
        del ctx.grads
        if weight.grad is None:
            grad_weight = grad_weight.mul_(scale).to(weight.dtype)
        else:
            weight.grad.addcmul_(grad_weight, scale)
            grad_weight = None
        return (finish().float() * scale).to(weight.dtype), grad_weight, None, None, None, None, None


def _local(column: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return column.clamp(0, width - 1), (column >= 0) & (column < width)


def _across_ranks(top: Tensor, total: Tensor, target: Tensor, group: TensorGroup) -> tuple[Tensor, Tensor]:
    """From each rank's part of the vocabulary, the summed loss and each row's log-sum-exp. One collective."""
    parts = group.gather(torch.stack((top + total.log(), target))[None])  # [ranks, 2, rows]
    log_total = parts[:, 0].logsumexp(0)
    return (log_total - parts[:, 1].sum(0)).sum(), log_total


def _score_in_place(logits: Tensor, column: Tensor, group: TensorGroup, kernels: Kernels) -> tuple[Tensor, Tensor]:
    column, here = _local(column, logits.shape[1])
    wide = logits.float()
    target, top = wide.gather(1, column[:, None])[:, 0], wide.amax(-1)
    total = wide.sub_(top[:, None]).exp_().sum(-1)
    loss, log_total = _across_ranks(top, total, target.where(here, 0), group)
    wide.mul_((top - log_total).exp()[:, None]).scatter_add_(1, column[:, None], -here.float()[:, None])
    return loss, wide.to(logits.dtype)


def _score_fused(logits: Tensor, column: Tensor, group: TensorGroup, kernels: Kernels) -> tuple[Tensor, Tensor]:
    column, here = _local(column, logits.shape[1])
    top, total, target = kernels.softmax_parts(logits, column)
    loss, log_total = _across_ranks(top, total, target.where(here, 0), group)
    return loss, kernels.logit_gradient(logits, log_total, column, here)
