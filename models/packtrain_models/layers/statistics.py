"""What an objective or a task may want to know of each token's distribution, without its whole logits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.kernels import Kernel
from packtrain_models.layers.logits import InputGradient, Logits, OutputHead, chunks_of
from packtrain_models.layers.loss import CrossEntropy
from packtrain_models.layers.softmax import join_softmax

CANDIDATES = "candidates"  # the field with the ids that `scores_of_candidates` looks up


class TokenStatistics(NamedTuple):
    """A description of the model's distribution at each trained token.

    Each tensor is in fp32, has a row for each trained token, and can be differentiated.
    """

    log_probs: Tensor  # of the targets
    logsumexp: Tensor  # of the logits
    entropy: Tensor  # in nats
    chosen: Tensor  # [trained, any]: the log-probabilities of the ids that were asked for


class Statistic(Protocol):
    """Some differentiable numbers for each trained token of one tile. Each method is given a chunk's hidden states."""

    batch: TokenBatch
    head: OutputHead
    columns: int

    def values(self, hidden: Tensor, chunk: slice) -> Tensor: ...

    def backward(self, hidden: Tensor, chunk: slice, grad: Tensor) -> list[Tensor]:
        """Add to the output layer's gradient, and return each leaf's term of the hidden states' gradient."""


class TokenValues(torch.autograd.Function):
    """Computes a `Statistic` of every trained token.

    The tokens' gradients may differ, so the backward pass computes the logits again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, statistic: Statistic, *parameters: Tensor) -> Tensor:
        trained = statistic.batch.trained
        x = statistic.head.group.start_all_tokens(x)()
        ctx.save_for_backward(x)
        ctx.statistic = statistic
        values = x.new_empty(len(trained), statistic.columns, dtype=torch.float32)
        for chunk in chunks_of(statistic.batch):
            values[chunk] = statistic.values(x[trained[chunk]], chunk)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        statistic: Statistic = ctx.statistic
        trained = statistic.batch.trained
        grad_x = InputGradient(x, statistic.batch, statistic.head)
        for chunk in chunks_of(statistic.batch):
            grad_x.put(chunk, statistic.backward(x[trained[chunk]], chunk, grad[chunk]))
        return grad_x.start_combine()(), *[None] * (len(ctx.needs_input_grad) - 1)


class TargetLoss:
    """A `Statistic` with only the target's cross-entropy, which costs less than a `Distribution`."""

    columns = 1

    def __init__(self, batch: TokenBatch, head: OutputHead) -> None:
        self.batch = batch
        self.head = head

    def values(self, hidden: Tensor, chunk: slice) -> Tensor:
        return CrossEntropy(hidden, self.batch, chunk, self.head).losses[:, None]

    def backward(self, hidden: Tensor, chunk: slice, grad: Tensor) -> list[Tensor]:
        return CrossEntropy(hidden, self.batch, chunk, self.head).backward(1.0, token_weights=grad)


def _moments(logits: Tensor, factor: float) -> Tensor:
    """Return [2, rows]: each row's log-sum-exp and the entropy of its softmax, with the logits times `factor`."""
    scaled = logits.float() * factor
    top = scaled.amax(-1)
    scaled -= top[:, None]
    weights = scaled.exp()
    weight_sum = weights.sum(-1)
    return torch.stack((top + weight_sum.log(), weight_sum.log() - scaled.mul_(weights).sum(-1) / weight_sum))


def _statistics_gradient_(logits: Tensor, factor: float, terms: Tensor, column: Tensor) -> None:
    """Overwrite the logits with their gradient.

    `terms` is [rows, 4]: the log-sum-exp, the factor of each probability p, the factor of p log p, and what is added
    in `column`.
    """
    log_probs = logits.float() * factor - terms[:, :1]
    is_the_target = torch.arange(logits.shape[1], device=logits.device) == column[:, None]
    gradient = log_probs.exp().mul_(log_probs.mul_(terms[:, 2:3]).add_(terms[:, 1:2]))
    logits.copy_(gradient.add_(terms[:, 3:].where(is_the_target, 0)))


MOMENTS = Kernel(_moments)
STATISTICS_GRADIENT = Kernel(_statistics_gradient_)


class Distribution:
    """A `Statistic` with each token's log-sum-exp, its entropy, and the log-probabilities of its row of `ids`."""

    def __init__(self, batch: TokenBatch, head: OutputHead, ids: Tensor, temperature: float) -> None:
        self.batch = batch
        self.head = head
        self.columns = 2 + ids.shape[1]
        self._ids = ids
        self._factor = 1 / temperature
        self._moments: dict[int, tuple[Tensor, Tensor]] = {}  # by each chunk's start, for the backward pass

    def values(self, hidden: Tensor, chunk: slice) -> Tensor:
        moments = []
        picked = hidden.new_zeros(self._ids[chunk].shape, dtype=torch.float32)
        logits = Logits(hidden, self.head, narrow=True)
        for block in logits.blocks():
            moments.append(self.head.kernels.run(MOMENTS, block.logits, self._factor))
            picked += block.at(self._ids[chunk])
        log_totals, entropies = zip(*moments, strict=True)
        log_total, picked, entropy = join_softmax(logits, log_totals, picked, entropies)
        assert entropy is not None
        self._moments[chunk.start] = log_total, entropy
        return torch.cat((log_total[:, None], entropy[:, None], picked * self._factor - log_total[:, None]), 1)

    def backward(self, hidden: Tensor, chunk: slice, grad: Tensor) -> list[Tensor]:
        log_total, entropy = self._moments[chunk.start]
        ids = self._ids[chunk]
        # The entropy's derivative by a logit is -p (log p + entropy).
        probability_factor = grad[:, 0] - grad[:, 2:].sum(1) - grad[:, 1] * entropy
        terms = torch.stack((log_total, probability_factor, -grad[:, 1], grad[:, 2]), 1)
        logits = Logits(hidden, self.head, narrow=True)

        def gradients() -> Iterator[Tensor]:
            for block in logits.blocks():
                column = ids[:, 0] - block.first_token
                self.head.kernels.run(STATISTICS_GRADIENT, block.logits, self._factor, terms, column)
                if ids.shape[1] > 1:
                    block.add_at_(ids[:, 1:], grad[:, 3:])
                yield block.logits

        return logits.backward(gradients(), self._factor)


def scores_of_candidates(x: Tensor, batch: TokenBatch, head: OutputHead) -> Tensor:
    """Return [trained, 1 + candidates] in fp64: the lowest likeliest id, and the candidates' log-probabilities."""
    ids = batch.fields[CANDIDATES]
    scores = x.new_empty(len(ids), 1 + ids.shape[1], dtype=torch.float64)
    for chunk in chunks_of(batch):
        picked = x.new_zeros(ids[chunk].shape, dtype=torch.float64)
        log_totals = []
        tops = []
        logits = Logits(x[batch.trained[chunk]], head, narrow=True)
        for block in logits.blocks():
            top, column = block.logits.max(1)
            tops.append(torch.stack((top.double(), (column + block.first_token).double())))
            log_totals.append(head.kernels.run(MOMENTS, block.logits, 1.0)[0].double())
            picked += block.at(ids[chunk])
        scores[chunk, 0] = _likeliest(head.group.gather(_likeliest(torch.stack(tops))))[0, 1]
        softmax = join_softmax(logits, log_totals, picked)
        scores[chunk, 1:] = softmax.picked - softmax.log_total[:, None]
    return scores


def _likeliest(tops: Tensor) -> Tensor:
    """Reduce [parts of the vocabulary, 2, tokens], with each part's top logit and its id, to one part."""
    return tops.gather(0, tops[:, :1].argmax(0, keepdim=True).expand(-1, 2, -1))
