"""The output projection and cross-entropy together, in chunks of tokens, over a split vocabulary."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.collectives import TensorGroup
from packtrain_models.kernels import Kernels
from packtrain_models.matmul import add_product_, matmul
from packtrain_models.tiling import LOGIT_COLUMNS, LOGIT_ROWS

_LOG2_E = math.log2(math.e)


class ChunkedLoss(torch.autograd.Function):
    """The summed loss of the batch's trained tokens.

    Forward computes the gradients while each chunk's logits are at hand, and backward scales them. Only the weight's
    gradient for the last chunk waits for backward, where it can go straight into the gradient buffer.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, batch: TokenBatch, first: int, group: TensorGroup, kernels: Kernels,
        training: bool,
    ) -> Tensor:  # fmt: skip
        x, device = group.all_tokens(x), "cpu" if x.is_cpu else "cuda"
        total, grad_x = x.new_zeros((), dtype=torch.float32), torch.zeros_like(x) if training else x
        parts, step = weight.split(LOGIT_COLUMNS[device]), LOGIT_ROWS[device]
        grad_weight, hidden = None, x[:0]
        grad_logits: list[Tensor] = []
        for start in range(0, len(batch.trained), step):
            if grad_logits:
                grad_weight = _add_weight_gradient(grad_weight, weight, grad_logits, hidden)
            rows, column = batch.trained[start : start + step], batch.targets[start : start + step] - first
            hidden, kind = x[rows], _FusedBlock if kernels.fused else _Block
            blocks = [kind(matmul(hidden, part.T), column - n * len(parts[0]), kernels) for n, part in enumerate(parts)]
            loss, log_total = _across_ranks(torch.stack([block.parts for block in blocks]), group)
            total += loss
            if training:
                grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
                for part in parts:
                    grad_logits.append(blocks.pop(0).gradient(log_total))
                    add_product_(grad_hidden, grad_logits[-1], part)
                grad_x[rows] = grad_hidden.to(x.dtype)
        if training:
            ctx.kept = group.start_combine(grad_x), weight, grad_weight, grad_logits, hidden
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        finish, weight, grad_weight, grad_logits, hidden = ctx.kept
        del ctx.kept
        if grad_weight is None and weight.grad is not None and weight.grad.dtype == torch.float32:
            _add_weight_gradient(weight.grad, weight, grad_logits, hidden * scale)
        else:
            grad_weight = _add_weight_gradient(grad_weight, weight, grad_logits, hidden).mul_(scale).to(weight.dtype)
        return (finish().float() * scale).to(weight.dtype), grad_weight, None, None, None, None, None


def _add_weight_gradient(total: Tensor | None, weight: Tensor, grad_logits: list[Tensor], hidden: Tensor) -> Tensor:
    """Empties `grad_logits`, so that each block is freed once it is used."""
    total, row = torch.zeros_like(weight, dtype=torch.float32) if total is None else total, 0
    while grad_logits:
        block = grad_logits.pop(0).T
        add_product_(total[row : row + len(block)], block, hidden)
        row += len(block)
    return total


def _across_ranks(blocks: Tensor, group: TensorGroup) -> tuple[Tensor, Tensor]:
    """From every block's `parts` on every rank, the summed loss and each row's log-sum-exp. One collective."""
    ranks = group.gather(torch.stack((blocks[:, 0].logsumexp(0), blocks[:, 1].sum(0)))[None])  # [ranks, 2, rows]
    log_total = ranks[:, 0].logsumexp(0)
    return (log_total - ranks[:, 1].sum(0)).sum(), log_total


class _FusedBlock:
    """The logits of some of the vocabulary. `parts`: [2, rows], their log-sum-exp and any target's logit."""

    def __init__(self, logits: Tensor, column: Tensor, kernels: Kernels) -> None:
        self.logits, self.kernels, self.dtype = logits, kernels, logits.dtype
        self.column = column.clamp(0, logits.shape[1] - 1)
        self.here = self.column == column
        top, total, target = self._softmax_parts()
        self.parts = torch.stack((top + total.log(), target.where(self.here, 0)))

    def _softmax_parts(self) -> tuple[Tensor, ...]:
        return self.kernels.softmax_parts(self.logits, self.column).unbind()

    def gradient(self, log_total: Tensor) -> Tensor:
        return self.kernels.logit_gradient(self.logits, log_total, self.column, self.here)


class _Block(_FusedBlock):
    """Without fused kernels, working in place saves a second exponential and all temporaries."""

    def _softmax_parts(self) -> tuple[Tensor, ...]:
        self.logits = wide = self.logits.float()
        target, self.top = wide.gather(1, self.column[:, None])[:, 0], wide.amax(-1)
        # In base 2, whose exponential is twice as fast on a CPU.
        torch.add(self.top[:, None] * -_LOG2_E, wide, alpha=_LOG2_E, out=wide)
        return self.top, wide.exp2_().sum(-1), target

    def gradient(self, log_total: Tensor) -> Tensor:
        softmax = self.logits.mul_((self.top - log_total).exp()[:, None])
        return softmax.scatter_add_(1, self.column[:, None], -self.here.float()[:, None]).to(self.dtype)
