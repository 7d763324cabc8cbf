"""A teacher's distribution as its likeliest tokens and the rest, and a student's divergence from that.

The rest counts as one more class. Its mass is summed from its own logits, since one minus the others' would be mostly
rounding where it is small.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.kernels import Kernel
from packtrain_models.layers.logits import LogitBlock, Logits, OutputHead, chunks_of
from packtrain_models.layers.softmax import join_softmax

REFERENCE_TOP_IDS = "reference_top_ids"  # a field, [trained, top_k]
REFERENCE_TOP_LOGPROBS = "reference_top_logprobs"  # [trained, top_k + 1], with the rest's last
_NOTHING = -1e30  # the logarithm of an empty rest's mass, which unlike minus infinity can be subtracted


def _log_totals(logits: Tensor, factors: tuple[float, ...]) -> Tensor:
    return torch.stack([(logits.float() * factor).logsumexp(-1) for factor in factors], 1)


def _rest_gradient_(logits: Tensor, factors: tuple[float, ...], log_totals: Tensor, weights: Tensor) -> None:
    """Overwrite the logits with a weighted sum of their softmaxes at several temperatures."""
    terms = [
        (logits.float() * factor).sub_(log_totals[:, n, None]).exp_().mul_(weights[:, n, None])
        for n, factor in enumerate(factors)
    ]
    logits.copy_(sum(terms[1:], terms[0]))


LOG_TOTALS = Kernel(_log_totals)
REST_GRADIENT = Kernel(_rest_gradient_)


class _TopKDistribution:
    """The model's distribution over some ids for each token, with all other ids together as one more class.

    `log_probs` has a tensor [tokens, ids + 1] for each factor of the logits. In `blocks`, the logits of the ids are
    overwritten with minus infinity.
    """

    def __init__(
        self, output: Logits, blocks: Sequence[LogitBlock], ids: Tensor, targets: Tensor, factors: tuple[float, ...]
    ) -> None:
        wanted = torch.cat((ids, targets[:, None]), 1)
        chosen = torch.zeros_like(wanted, dtype=torch.float32)
        taken_out = torch.full_like(ids, -math.inf, dtype=torch.float32)
        rests = []
        for block in blocks:
            chosen += block.at(wanted)
            block.add_at_(ids, taken_out)
            rests.append(output.head.kernels.run(LOG_TOTALS, block.logits, factors))
        log_rests, chosen, _ = join_softmax(output, rests, chosen)
        self.target_logits = chosen[:, -1]
        self.log_rests = log_rests.clamp(min=_NOTHING)
        classes = [
            torch.cat((chosen[:, :-1] * factor, self.log_rests[:, n, None]), 1) for n, factor in enumerate(factors)
        ]
        self.log_totals = [logits.logsumexp(1) for logits in classes]
        self.log_probs = [
            logits - log_total[:, None] for logits, log_total in zip(classes, self.log_totals, strict=True)
        ]


def likeliest_classes(
    x: Tensor, batch: TokenBatch, head: OutputHead, top_k: int, temperature: float, limit: int
) -> Tensor:
    """Return [trained, 2 top_k + 1]: the likeliest ids below `limit`, and then their `REFERENCE_TOP_LOGPROBS`.

    The result is in fp32, which holds every id below 2 to the 24 exactly.
    """
    result = x.new_empty(len(batch.trained), 2 * top_k + 1, dtype=torch.float32)
    for chunk in chunks_of(batch):
        output = Logits(x[batch.trained[chunk]], head, narrow=True)
        blocks = list(output.blocks())
        nothing = x.new_full((2, len(blocks[0].logits), top_k), -math.inf, dtype=torch.float32)
        best = []
        for first_token, logits in blocks:
            logits[:, max(limit - first_token, 0) :] = -math.inf
            values, columns = logits.topk(min(top_k, logits.shape[1]), sorted=False)
            best.append(torch.stack((values.float(), (columns + first_token).float())))
        candidates = (torch.cat((nothing, *best[of_leaf]), 2) for of_leaf in output.blocks_by_leaf())
        of_leaves = torch.stack([_best(of_leaf, top_k) for of_leaf in candidates])
        ids = _best(torch.cat(head.group.gather(of_leaves).unbind(), 2), top_k)[1]
        classes = _TopKDistribution(output, blocks, ids.long(), batch.targets[chunk], (1 / temperature,))
        result[chunk] = torch.cat((ids, classes.log_probs[0]), 1)
        del output, blocks  # before the next chunk's logits are made
    return result


def _best(candidates: Tensor, count: int) -> Tensor:
    """Keep the `count` largest logits of `candidates`, which is [2, tokens, any] with logits and their ids."""
    return candidates.gather(2, candidates[0].topk(count).indices.expand(2, -1, -1))


class DistillationLoss:
    """The `ChunkLoss` of distillation.

    Its terms are the cross-entropy, the squared log-sum-exp, and KL(teacher || student).
    """

    def __init__(
        self,
        hidden: Tensor,
        batch: TokenBatch,
        chunk: slice,
        head: OutputHead,
        temperature: float,
        lm_weight: float,
        z_loss: float,
    ) -> None:
        self._kernels = head.kernels
        self._temperature = temperature
        self._lm_weight = lm_weight
        self._z_loss = z_loss
        self._ids = batch.fields[REFERENCE_TOP_IDS][chunk].long()
        self._targets = batch.targets[chunk]
        self._factors = tuple(dict.fromkeys((1 / temperature, 1.0)))
        self._logits = Logits(hidden, head, narrow=True)
        self._blocks = list(self._logits.blocks())
        self._classes = classes = _TopKDistribution(self._logits, self._blocks, self._ids, self._targets, self._factors)
        teacher = batch.fields[REFERENCE_TOP_LOGPROBS][chunk]
        self._teacher = teacher.exp()
        divergence = (self._teacher * (teacher - classes.log_probs[0])).sum(1)
        log_total = classes.log_totals[-1]
        self.terms = torch.stack((log_total - classes.target_logits, log_total.square(), divergence), 1)
        self.losses = lm_weight * self.terms[:, 0] + z_loss * self.terms[:, 1] + temperature**2 * divergence

    def backward(self, scale: float) -> list[Tensor]:
        classes = self._classes
        soft = self._temperature * (classes.log_probs[0].exp() - self._teacher)
        hard = classes.log_probs[-1].exp() * (self._lm_weight + 2 * self._z_loss * classes.log_totals[-1])[:, None]
        grad_rests = torch.stack((soft[:, -1], hard[:, -1]), 1)
        if len(self._factors) == 1 or not (self._lm_weight or self._z_loss):
            grad_rests = grad_rests.sum(1, keepdim=True)
        is_the_target = self._ids == self._targets[:, None]
        grad_ids = (soft + hard)[:, :-1] - self._lm_weight * is_the_target
        grad_target = -self._lm_weight * ~is_the_target.any(1, keepdim=True)
        ids = torch.cat((self._ids, self._targets[:, None]), 1)
        return self._logits.backward(self._gradients(grad_rests, ids, torch.cat((grad_ids, grad_target), 1)), scale)

    def _gradients(self, grad_rests: Tensor, ids: Tensor, grad_ids: Tensor) -> Iterator[Tensor]:
        factors = self._factors[: grad_rests.shape[1]]
        while self._blocks:
            block = self._blocks.pop(0)
            self._kernels.run(REST_GRADIENT, block.logits, factors, self._classes.log_rests, grad_rests)
            block.add_at_(ids, grad_ids)
            yield block.logits
