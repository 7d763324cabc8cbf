"""The output projection and cross-entropy together, in chunks of tokens, over a split vocabulary."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.kernels import Kernel, Kernels
from packtrain_models.layers.logits import Block, Logits, Vocabulary, chunks_of

_LOG2_E = math.log2(math.e)


class Chunk(Protocol):
    """The loss of some tokens, whose logits it holds."""

    losses: Tensor  # [tokens]
    terms: Tensor  # [tokens, any], for the record; the cross-entropy is the first

    def backward(self, scale: float) -> Tensor:
        """Adds to the weight's gradient and frees the logits. Returns this rank's term of the hidden states'."""


ChunkOf = Callable[[Tensor, TokenBatch, slice, Vocabulary], Chunk]  # is given the hidden states of that slice


class ChunkedLoss(torch.autograd.Function):
    """The summed loss of the batch's trained tokens, and each one's terms without a gradient.

    Forward computes the gradients while each chunk's logits are at hand, and adds the weight's straight into its
    buffer. So it must be told `scale`, the gradient that the loss will be given; None computes no gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        batch: TokenBatch,
        vocabulary: Vocabulary,
        scale: float | None,
        chunk_of: ChunkOf,
        term_count: int,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        x = vocabulary.group.start_all_tokens(x)()
        terms = x.new_empty(len(batch.trained), term_count, dtype=torch.float32)
        ctx.mark_non_differentiable(terms)
        total = x.new_zeros((), dtype=torch.float32)
        grad_x = x if scale is None else torch.zeros_like(x)
        for part in chunks_of(batch):
            chunk = chunk_of(x[batch.trained[part]], batch, part, vocabulary)
            total += chunk.losses.sum()
            terms[part] = chunk.terms[:, :term_count]
            if scale is not None:
                grad_x[batch.trained[part]] = chunk.backward(scale)
            del chunk  # before the next one's logits are made
        if scale is not None:
            ctx.scale, ctx.finish = scale, vocabulary.group.start_combine(grad_x)
        return total, terms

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
        for part in chunks_of(batch):
            losses[part] = CrossEntropy(x[batch.trained[part]], batch, part, vocabulary).losses
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad_x = torch.zeros_like(x)
        for part in chunks_of(ctx.batch):
            chunk = CrossEntropy(x[ctx.batch.trained[part]], ctx.batch, part, ctx.vocabulary)
            grad_x[ctx.batch.trained[part]] = chunk.backward(1.0, per_token=grad[part, None])
        return ctx.vocabulary.group.start_combine(grad_x)(), *[None] * (len(ctx.needs_input_grad) - 1)


class CrossEntropy:
    """A `Chunk`. Its second term is the square of the logits' log-sum-exp, of which `z_loss` is added to the loss."""

    def __init__(
        self, hidden: Tensor, batch: TokenBatch, part: slice, vocabulary: Vocabulary, z_loss: float = 0.0
    ) -> None:
        kernels = vocabulary.kernels
        kind = _FusedBlock if kernels.fused else _Block
        self._logits = Logits(hidden, vocabulary)
        self._blocks = [kind(block, batch.targets[part], kernels) for block in self._logits.blocks()]
        parts = torch.stack([block.parts for block in self._blocks])
        own = torch.stack((parts[:, 0].logsumexp(0), parts[:, 1].sum(0)))
        ranks = vocabulary.group.gather(own[None])  # [ranks, 2, tokens]
        self._log_total = ranks[:, 0].logsumexp(0)
        self._z_loss = z_loss
        self.losses = self._log_total - ranks[:, 1].sum(0)
        self.terms = torch.stack((self.losses, self._log_total.square()), 1)
        if z_loss:
            self.losses = self.losses + z_loss * self.terms[:, 1]

    def backward(self, scale: float, per_token: Tensor | None = None) -> Tensor:
        weights = 1 + 2 * self._z_loss * self._log_total
        gradients = (self._blocks.pop(0).gradient(self._log_total, weights) for _ in range(len(self._blocks)))
        return self._logits.backward(gradients, scale, per_token)


def _softmax_parts(logits: Tensor, column: Tensor) -> Tensor:
    """[3, rows]: each row's maximum, its sum of exp(logit - maximum), and its logit in `column`."""
    wide = logits.float()
    top = wide.amax(-1, keepdim=True)
    return torch.stack((top[:, 0], (wide - top).exp_().sum(-1), wide.gather(1, column[:, None])[:, 0]))


def _logit_gradient_(logits: Tensor, log_total: Tensor, weights: Tensor, column: Tensor, here: Tensor) -> None:
    """Overwrite the logits with `weights` times their softmax, less one in `column` where the target is `here`."""
    target = (torch.arange(logits.shape[1], device=logits.device) == column[:, None]) & here[:, None]
    logits.copy_((logits.float() - log_total[:, None]).exp() * weights[:, None] - target.float())


SOFTMAX_PARTS = Kernel(_softmax_parts)
LOGIT_GRADIENT = Kernel(_logit_gradient_)


class _FusedBlock:
    """The logits of some of the vocabulary. `parts`: [2, tokens], their log-sum-exp and any target's logit."""

    def __init__(self, block: Block, targets: Tensor, kernels: Kernels) -> None:
        self.logits = block.logits
        self.kernels = kernels
        self.dtype = block.logits.dtype
        self.column, self.here = block.columns_of(targets)
        top, total, target = self._softmax_parts()
        self.parts = torch.stack((top + total.log(), target.where(self.here, 0)))

    def _softmax_parts(self) -> tuple[Tensor, ...]:
        return self.kernels.run(SOFTMAX_PARTS, self.logits, self.column).unbind()

    def gradient(self, log_total: Tensor, weights: Tensor) -> Tensor:
        self.kernels.run(LOGIT_GRADIENT, self.logits, log_total, weights, self.column, self.here)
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

    def gradient(self, log_total: Tensor, weights: Tensor) -> Tensor:
        softmax = self.logits.mul_(((self.top - log_total).exp() * weights)[:, None])
        return softmax.scatter_add_(1, self.column[:, None], -self.here.float()[:, None]).to(self.dtype)
