"""The output projection and the cross-entropy together, in chunks of tokens, over a split vocabulary."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.kernels import Kernel, Kernels
from packtrain_models.layers.logits import InputGradient, LogitBlock, Logits, OutputHead, chunks_of
from packtrain_models.layers.softmax import join_softmax

_LOG2_E = math.log2(math.e)


class ChunkLoss(Protocol):
    """The loss of one chunk of tokens. It holds their logits until its backward pass."""

    losses: Tensor  # [tokens]
    terms: Tensor  # [tokens, any], for the iteration's record; the cross-entropy is the first

    def backward(self, scale: float) -> list[Tensor]:
        """Add to the output layer's gradient, free the logits, and return each leaf's term of the input's gradient."""


# Makes the loss of a slice of the batch's trained tokens. Its first argument has the hidden states of that slice.
MakeChunkLoss = Callable[[Tensor, TokenBatch, slice, OutputHead], ChunkLoss]


class ChunkedLoss(torch.autograd.Function):
    """Returns the summed loss of the batch's trained tokens, and each token's terms without a gradient.

    The forward pass computes the gradients while each chunk's logits are at hand, and adds the weight's straight into
    its buffer. So it must be told `scale`, the gradient that the loss will be given. With None it computes none.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        batch: TokenBatch,
        head: OutputHead,
        scale: float | None,
        make_chunk_loss: MakeChunkLoss,
        term_count: int,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        x = head.group.start_all_tokens(x)()
        terms = x.new_empty(len(batch.trained), term_count, dtype=torch.float32)
        ctx.mark_non_differentiable(terms)
        summed_loss = x.new_zeros((), dtype=torch.float32)
        grad_x = InputGradient(x, batch, head) if scale is not None else None
        for chunk in chunks_of(batch):
            loss = make_chunk_loss(x[batch.trained[chunk]], batch, chunk, head)
            summed_loss += loss.losses.sum()
            terms[chunk] = loss.terms[:, :term_count]
            if grad_x and scale is not None:
                grad_x.put(chunk, loss.backward(scale))
            del loss  # before the next chunk's logits are made
        if grad_x:
            ctx.scale, ctx.finish = scale, grad_x.start_combine()
        return summed_loss, terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(grad == ctx.scale, "the summed loss must be multiplied by the scale that it was told")
        finish = ctx.finish
        ctx.finish = None
        return finish(), *[None] * (len(ctx.needs_input_grad) - 1)


class CrossEntropy:
    """The `ChunkLoss` of language modelling.

    Its second term is the squared log-sum-exp of the logits, which is added to the loss with the weight `z_loss`.
    """

    def __init__(self, hidden: Tensor, batch: TokenBatch, chunk: slice, head: OutputHead, z_loss: float = 0.0) -> None:
        block_class = _CompiledBlock if head.kernels.fused else _InPlaceBlock
        self._logits = Logits(hidden, head)
        self._blocks = [block_class(block, batch.targets[chunk], head.kernels) for block in self._logits.blocks()]
        target_logits = torch.stack([block.target_logits for block in self._blocks]).sum(0)
        softmax = join_softmax(self._logits, [block.log_total for block in self._blocks], target_logits)
        self._log_total = softmax.log_total
        self._z_loss = z_loss
        self.losses = self._log_total - softmax.picked
        self.terms = torch.stack((self.losses, self._log_total.square()), 1)
        if z_loss:
            self.losses = self.losses + z_loss * self.terms[:, 1]

    def backward(self, scale: float, token_weights: Tensor | None = None) -> list[Tensor]:
        weights = 1 + 2 * self._z_loss * self._log_total
        gradients = (self._blocks.pop(0).gradient(self._log_total, weights) for _ in range(len(self._blocks)))
        return self._logits.backward(gradients, scale, token_weights)


def _softmax_parts(logits: Tensor, column: Tensor) -> Tensor:
    """Return [3, rows]: each row's maximum, its sum of exp(logit - maximum), and its logit in `column`."""
    logits_fp32 = logits.float()
    top = logits_fp32.amax(-1, keepdim=True)
    return torch.stack((top[:, 0], (logits_fp32 - top).exp_().sum(-1), logits_fp32.gather(1, column[:, None])[:, 0]))


def _logit_gradient_(logits: Tensor, log_total: Tensor, weights: Tensor, column: Tensor, is_here: Tensor) -> None:
    """Overwrite the logits with `weights` times their softmax, less one in `column` where the target `is_here`."""
    target = (torch.arange(logits.shape[1], device=logits.device) == column[:, None]) & is_here[:, None]
    logits.copy_((logits.float() - log_total[:, None]).exp() * weights[:, None] - target.float())


SOFTMAX_PARTS = Kernel(_softmax_parts)
LOGIT_GRADIENT = Kernel(_logit_gradient_)


class _CompiledBlock:
    """One block's part in the cross-entropy. `target_logits` is 0 for the targets that lie in other blocks."""

    def __init__(self, block: LogitBlock, targets: Tensor, kernels: Kernels) -> None:
        self.logits = block.logits
        self.kernels = kernels
        self.dtype = block.logits.dtype
        self.column, self.is_here = block.columns_of(targets)
        top, sum_of_exponentials, target_logits = self._softmax_parts()
        self.log_total = top + sum_of_exponentials.log()
        self.target_logits = target_logits.where(self.is_here, 0)

    def _softmax_parts(self) -> tuple[Tensor, ...]:
        return self.kernels.run(SOFTMAX_PARTS, self.logits, self.column).unbind()

    def gradient(self, log_total: Tensor, weights: Tensor) -> Tensor:
        self.kernels.run(LOGIT_GRADIENT, self.logits, log_total, weights, self.column, self.is_here)
        return self.logits


class _InPlaceBlock(_CompiledBlock):
    """A block for when kernels are not compiled. Working in place saves a second exponential and all temporaries."""

    def _softmax_parts(self) -> tuple[Tensor, ...]:
        self.logits = logits_fp32 = self.logits.float()
        target = logits_fp32.gather(1, self.column[:, None])[:, 0]
        self.top = logits_fp32.amax(-1)
        # This works in base 2, whose exponential is twice as fast on a CPU.
        torch.add(self.top[:, None] * -_LOG2_E, logits_fp32, alpha=_LOG2_E, out=logits_fp32)
        return self.top, logits_fp32.exp2_().sum(-1), target

    def gradient(self, log_total: Tensor, weights: Tensor) -> Tensor:
        softmax = self.logits.mul_(((self.top - log_total).exp() * weights)[:, None])
        return softmax.scatter_add_(1, self.column[:, None], -self.is_here.float()[:, None]).to(self.dtype)
