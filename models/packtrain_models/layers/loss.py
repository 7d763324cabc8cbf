"""The output projection and cross-entropy together, in chunks of tokens, over a split vocabulary."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.devices.backend import add_product_, backend_of, matmul
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.deferral import Deferral
from packtrain_models.layers.gradient_buffers import gradient_sum, main_grad
from packtrain_models.layers.kernels import Kernel, Kernels
from packtrain_models.layers.vocabulary import Table
from packtrain_models.parts.logits import UNCHANGED, LogitRule

_LOG2_E = math.log2(math.e)


class Vocabulary(NamedTuple):
    """A rank's part of the output layer, and how it computes."""

    table: Table
    group: TensorGroup
    kernels: Kernels
    deferral: Deferral
    bias: Tensor | None = None
    rule: LogitRule = UNCHANGED

    @property
    def parameters(self) -> list[Tensor]:
        return self.table.parameters + ([] if self.bias is None else [self.bias])


def _chunks(x: Tensor, batch: TokenBatch, vocabulary: Vocabulary) -> Iterator[tuple[slice, _Chunk]]:
    """The batch's trained tokens in chunks, each with its place among them."""
    step = backend_of(x).SIZES.logit_rows
    for start in range(0, len(batch.trained), step):
        part = slice(start, start + step)
        yield part, _Chunk(x[batch.trained[part]], batch.targets[part], vocabulary)


class ChunkedLoss(torch.autograd.Function):
    """The summed loss of the batch's trained tokens, and each one's loss without a gradient.

    Forward computes the gradients while each chunk's logits are at hand, and adds the weight's straight into its
    buffer. So it must be told `scale`, the gradient that the loss will be given; None computes no gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, batch: TokenBatch, vocabulary: Vocabulary, scale: float | None, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = vocabulary.group.start_all_tokens(x)()
        losses = x.new_empty(len(batch.trained), dtype=torch.float32)
        ctx.mark_non_differentiable(losses)
        total = x.new_zeros((), dtype=torch.float32)
        grad_x = x if scale is None else torch.zeros_like(x)
        for part, chunk in _chunks(x, batch, vocabulary):
            total += chunk.losses.sum()
            losses[part] = chunk.losses
            if scale is not None:
                grad_x[batch.trained[part]] = chunk.backward(scale)
            del chunk  # before the next one's logits are made
        if scale is not None:
            ctx.scale, ctx.finish = scale, vocabulary.group.start_combine(grad_x)
        return total, losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(grad == ctx.scale, "the summed loss must be multiplied by the scale that it was told")
        finish = ctx.finish
        ctx.finish = None
        return finish(), *[None] * (len(ctx.needs_input_grad) - 1)


class TokenLosses(torch.autograd.Function):
    """Each trained token's loss. Their gradients may differ, so backward computes each chunk's logits again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, batch: TokenBatch, vocabulary: Vocabulary, *parameters: Tensor) -> Tensor:
        x = vocabulary.group.start_all_tokens(x)()
        ctx.save_for_backward(x)
        ctx.batch = batch
        ctx.vocabulary = vocabulary
        losses = x.new_empty(len(batch.trained), dtype=torch.float32)
        for part, chunk in _chunks(x, batch, vocabulary):
            losses[part] = chunk.losses
            del chunk
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad_x = torch.zeros_like(x)
        for part, chunk in _chunks(x, ctx.batch, ctx.vocabulary):
            grad_x[ctx.batch.trained[part]] = chunk.backward(1.0, per_token=grad[part, None])
        return ctx.vocabulary.group.start_combine(grad_x)(), *[None] * (len(ctx.needs_input_grad) - 1)


class _Chunk:
    """Some tokens' logits over this rank's part of the vocabulary, and each token's loss over all of it."""

    def __init__(self, hidden: Tensor, targets: Tensor, vocabulary: Vocabulary) -> None:
        table, group, kernels, self._deferral, self._bias, self._rule = vocabulary
        self._slopes: list[Tensor] = []  # of the cap, for each block
        self._hidden = hidden
        self._table = table
        self._weight = table.current()
        self._reduced = matmul(hidden, table.lora.a.T) if table.lora else None
        self._rows = backend_of(hidden).SIZES.logit_blocks(len(self._weight))
        kind = _FusedBlock if kernels.fused else _Block
        self._blocks = [
            kind(self._logits(rows), targets - (table.first_token + rows.start), kernels) for rows in self._rows
        ]
        parts = torch.stack([block.parts for block in self._blocks])
        ranks = group.gather(torch.stack((parts[:, 0].logsumexp(0), parts[:, 1].sum(0)))[None])  # [ranks, 2, tokens]
        self._log_total = ranks[:, 0].logsumexp(0)
        self.losses = self._log_total - ranks[:, 1].sum(0)

    def _logits(self, rows: slice) -> Tensor:
        logits = matmul(self._hidden, self._weight[rows].T)
        if self._table.lora and self._reduced is not None:
            add_product_(logits, self._reduced, self._table.lora.b[rows].T, self._table.lora.scale)
        scale, cap = self._rule
        if self._bias is not None:
            logits += self._bias[rows]
        if cap:
            logits.mul_(scale / cap).tanh_()
            self._slopes.append(logits.square().neg_().add_(1))
            return logits.mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)

    def backward(self, scale: float, per_token: Tensor | None = None) -> Tensor:
        """Adds to the weight's gradient and frees the logits. Returns this rank's term of the hidden states'."""
        total = functools.cache(functools.partial(main_grad, self._weight))  # asked for once, when the first block adds
        hidden = self._hidden if per_token is None else (self._hidden * per_token).to(self._hidden.dtype)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        hidden = backend_of(hidden).as_repeated_factor(hidden)
        scale *= self._rule.scale
        for rows in self._rows:
            grad_logits = self._blocks.pop(0).gradient(self._log_total)
            if self._slopes:
                grad_logits *= self._slopes.pop(0)
            if self._bias is not None and self._bias.requires_grad:
                weights = grad_logits.new_ones(len(grad_logits), 1) if per_token is None else per_token
                add_product_(gradient_sum(self._bias)[rows, None], grad_logits.T, weights.to(grad_logits.dtype), scale)
            add_product_(grad_hidden, grad_logits, self._weight[rows], scale)
            self._table.add_to_new_rows(grad_logits, rows.start, hidden, scale)
            self._lora_backward_(grad_hidden, grad_logits, rows, hidden, scale, per_token)
            if self._weight.requires_grad:
                product = functools.partial(_add_to_rows, total, rows, grad_logits, hidden, scale)
                self._deferral.add(self._weight, product)
        return (grad_hidden if per_token is None else grad_hidden.mul_(per_token)).to(hidden.dtype)

    def _lora_backward_(
        self,
        grad_hidden: Tensor,
        grad_logits: Tensor,
        rows: slice,
        hidden: Tensor,
        scale: float,
        weights: Tensor | None,
    ) -> None:
        """`hidden` has been multiplied by the tokens' `weights`, and `grad_hidden` will be."""
        if self._table.lora is None or self._reduced is None:
            return
        a, b, lora_scale = self._table.lora
        scale *= lora_scale
        grad_reduced = matmul(grad_logits, b[rows])
        add_product_(grad_hidden, grad_reduced, a, scale)
        if a.requires_grad:
            add_product_(gradient_sum(a), grad_reduced.T.to(hidden.dtype), hidden, scale)
        if b.requires_grad:
            reduced = self._reduced if weights is None else (self._reduced * weights).to(self._reduced.dtype)
            add_product_(gradient_sum(b)[rows], grad_logits.T, reduced, scale)


def _add_to_rows(
    total: Callable[[], tuple[Tensor, bool]], rows: slice, grad_logits: Tensor, hidden: Tensor, scale: float
) -> None:
    buffer, overwrite = total()
    add_product_(buffer[rows], grad_logits.T, hidden, scale, overwrite)


def _softmax_parts(logits: Tensor, column: Tensor) -> Tensor:
    """[3, rows]: each row's maximum, its sum of exp(logit - maximum), and its logit in `column`."""
    wide = logits.float()
    top = wide.amax(-1, keepdim=True)
    return torch.stack((top[:, 0], (wide - top).exp_().sum(-1), wide.gather(1, column[:, None])[:, 0]))


def _logit_gradient_(logits: Tensor, log_total: Tensor, column: Tensor, here: Tensor) -> None:
    """Overwrite the logits with their softmax, less one in `column` for the rows whose target is `here`."""
    target = (torch.arange(logits.shape[1], device=logits.device) == column[:, None]) & here[:, None]
    logits.copy_((logits.float() - log_total[:, None]).exp() - target.float())


SOFTMAX_PARTS = Kernel(_softmax_parts)
LOGIT_GRADIENT = Kernel(_logit_gradient_)


class _FusedBlock:
    """The logits of some of the vocabulary. `parts`: [2, tokens], their log-sum-exp and any target's logit."""

    def __init__(self, logits: Tensor, column: Tensor, kernels: Kernels) -> None:
        self.logits = logits
        self.kernels = kernels
        self.dtype = logits.dtype
        self.column = column.clamp(0, logits.shape[1] - 1)
        self.here = self.column == column
        top, total, target = self._softmax_parts()
        self.parts = torch.stack((top + total.log(), target.where(self.here, 0)))

    def _softmax_parts(self) -> tuple[Tensor, ...]:
        return self.kernels.run(SOFTMAX_PARTS, self.logits, self.column).unbind()

    def gradient(self, log_total: Tensor) -> Tensor:
        self.kernels.run(LOGIT_GRADIENT, self.logits, log_total, self.column, self.here)
        return self.logits


class _Block(_FusedBlock):
    """Without fused kernels, working in place saves a second exponential and all temporaries."""

    def _softmax_parts(self) -> tuple[Tensor, ...]:
        self.logits = wide = self.logits.float()
        target = wide.gather(1, self.column[:, None])[:, 0]
        self.top = wide.amax(-1)
        # In base 2, whose exponential is twice as fast on a CPU.
        torch.add(self.top[:, None] * -_LOG2_E, wide, alpha=_LOG2_E, out=wide)
        return self.top, wide.exp2_().sum(-1), target

    def gradient(self, log_total: Tensor) -> Tensor:
        softmax = self.logits.mul_((self.top - log_total).exp()[:, None])
        return softmax.scatter_add_(1, self.column[:, None], -self.here.float()[:, None]).to(self.dtype)
