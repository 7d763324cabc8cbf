"""What an objective or a task may want of each token's distribution, without its whole logits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.kernels import Kernel
from packtrain_models.layers.logits import Logits, Vocabulary, chunks_of

CANDIDATES = "candidates"  # the field with the ids that `scores_of_candidates` looks up


class TokenStatistics(NamedTuple):
    """Each has a row for each trained token, in fp32, and a gradient."""

    log_probs: Tensor  # of the targets
    logsumexp: Tensor  # of the logits
    entropy: Tensor  # in nats
    chosen: Tensor  # [trained, any]: the log-probabilities of the ids that were asked for


def _moments(logits: Tensor, factor: float) -> Tensor:
    """[2, rows]: each row's log-sum-exp, and the entropy of its own softmax."""
    wide = logits.float() * factor
    top = wide.amax(-1)
    wide -= top[:, None]
    weights = wide.exp()
    total = weights.sum(-1)
    return torch.stack((top + total.log(), total.log() - wide.mul_(weights).sum(-1) / total))


def _statistics_gradient_(logits: Tensor, factor: float, terms: Tensor, column: Tensor) -> None:
    """`terms` is [rows, 4]: the log-sum-exp, what multiplies each probability p, what multiplies p log p, and what is
    added in `column`."""
    log_probs = logits.float() * factor - terms[:, :1]
    is_the_target = torch.arange(logits.shape[1], device=logits.device) == column[:, None]
    gradient = log_probs.exp().mul_(log_probs.mul_(terms[:, 2:3]).add_(terms[:, 1:2]))
    logits.copy_(gradient.add_(terms[:, 3:].where(is_the_target, 0)))


MOMENTS = Kernel(_moments)
STATISTICS_GRADIENT = Kernel(_statistics_gradient_)


class Statistics(torch.autograd.Function):
    """[trained, 2 + ids]: each token's log-sum-exp, its entropy, and the log-probabilities of its `ids`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, batch: TokenBatch, vocabulary: Vocabulary, ids: Tensor, temperature: float, *_: Tensor
    ) -> Tensor:
        x = vocabulary.group.start_all_tokens(x)()
        values = x.new_empty(len(ids), 2 + ids.shape[1], dtype=torch.float32)
        for part in chunks_of(batch):
            values[part] = _statistics(x[batch.trained[part]], vocabulary, ids[part], 1 / temperature)
        ctx.save_for_backward(x, ids, values[:, :2].clone())
        ctx.batch = batch
        ctx.vocabulary = vocabulary
        ctx.factor = 1 / temperature
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, values = ctx.saved_tensors
        vocabulary = ctx.vocabulary
        grad_x = torch.zeros_like(x)
        # The entropy's derivative by a logit is -p (log p + entropy).
        of_probabilities = grad[:, 0] - grad[:, 2:].sum(1) - grad[:, 1] * values[:, 1]
        terms = torch.stack((values[:, 0], of_probabilities, -grad[:, 1], grad[:, 2]), 1)

        def gradients(logits: Logits, part: slice) -> Iterator[Tensor]:
            for block in logits.blocks():
                column = ids[part, 0] - block.first_token
                vocabulary.kernels.run(STATISTICS_GRADIENT, block.logits, ctx.factor, terms[part], column)
                if ids.shape[1] > 1:
                    block.add_at_(ids[part, 1:], grad[part, 3:])
                yield block.logits

        for part in chunks_of(ctx.batch):
            logits = Logits(x[ctx.batch.trained[part]], vocabulary, narrow=True)
            grad_x[ctx.batch.trained[part]] = logits.backward(gradients(logits, part), ctx.factor)
        return vocabulary.group.start_combine(grad_x)(), *[None] * (len(ctx.needs_input_grad) - 1)


def _statistics(hidden: Tensor, vocabulary: Vocabulary, ids: Tensor, factor: float) -> Tensor:
    moments = []
    chosen = hidden.new_zeros(ids.shape, dtype=torch.float32)
    for block in Logits(hidden, vocabulary, narrow=True).blocks():
        moments.append(vocabulary.kernels.run(MOMENTS, block.logits, factor))
        chosen += block.at(ids)
    ranks = vocabulary.group.gather(torch.cat((_joined(torch.stack(moments)), chosen.T))[None])
    joined = _joined(ranks[:, :2])
    return torch.cat((joined, ranks[:, 2:].sum(0) * factor - joined[0])).T


def _joined(moments: Tensor) -> Tensor:
    """From [parts of the vocabulary, 2, tokens] to the moments of all of those parts."""
    log_total = moments[:, 0].logsumexp(0)
    log_shares = moments[:, 0] - log_total
    return torch.stack((log_total, (log_shares.exp() * (moments[:, 1] - log_shares)).sum(0)))


def scores_of_candidates(x: Tensor, batch: TokenBatch, vocabulary: Vocabulary) -> Tensor:
    """[trained, 1 + candidates] in fp64: the first of the likeliest ids, and the candidates' log-probabilities."""
    ids = batch.fields[CANDIDATES]
    scores = x.new_empty(len(ids), 1 + ids.shape[1], dtype=torch.float64)
    for part in chunks_of(batch):
        chosen = x.new_zeros(ids[part].shape, dtype=torch.float32)
        blocks = []
        for block in Logits(x[batch.trained[part]], vocabulary, narrow=True).blocks():
            top, column = block.logits.max(1)
            log_total = vocabulary.kernels.run(MOMENTS, block.logits, 1.0)[0]
            blocks.append(torch.stack([each.double() for each in (top, column + block.first_token, log_total)]))
            chosen += block.at(ids[part])
        tops, likeliest, log_totals = vocabulary.group.gather(_likeliest(torch.stack(blocks))[None]).unbind(1)
        scores[part, 0] = likeliest.gather(0, tops.argmax(0, keepdim=True))[0]
        scores[part, 1:] = vocabulary.group.sum_(chosen) - log_totals.logsumexp(0)[:, None]
    return scores


def _likeliest(blocks: Tensor) -> Tensor:
    """From [blocks, 3, tokens], with the top logit, its id and the log-sum-exp, to the same of them all."""
    best = blocks[:, 0].argmax(0, keepdim=True)
    return torch.cat((blocks[:, 0].gather(0, best), blocks[:, 1].gather(0, best), blocks[:, 2].logsumexp(0)[None]))
