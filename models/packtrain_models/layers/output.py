"""What an objective is given of a micro-batch: the hidden states after the final norm, and the output layer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import IN_AN_ANSWER, PreferencePairs, TokenBatch, WholeBatch
from packtrain_models.layers.collectives import all_tokens
from packtrain_models.layers.distillation import REFERENCE_TOP_IDS, DistillationLoss, likeliest_classes
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.layers.logits import OutputHead
from packtrain_models.layers.loss import ChunkedLoss, CrossEntropy, MakeChunkLoss
from packtrain_models.layers.statistics import (
    Distribution,
    Statistic,
    TargetLoss,
    TokenStatistics,
    TokenValues,
    scores_of_candidates,
)
from packtrain_models.layers.weights import joined


class Answers(NamedTuple):
    """One side of a micro-batch's preference pairs. Each tensor is in fp32, and has an entry for each pair."""

    score: Tensor  # the summed log-probability of the answer's tokens, with its end of turn
    tokens: Tensor
    reference_score: Tensor  # the same under the objective's scorer, if it has one


class SummedLoss(NamedTuple):
    """A loss whose gradient has been computed with it. `total` may be added to the objective's loss, but not scaled.

    The other tensors have an entry for each trained token, and no gradient.
    """

    total: Tensor
    cross_entropy: Tensor
    squared_logsumexp: Tensor
    kl: Tensor | None = None


@dataclass
class Outputs:
    """A micro-batch after the final norm. Each method gives the same values on all ranks that share the micro-batch."""

    batch: TokenBatch
    parameters: Mapping[str, Tensor]  # those that were added to the model's table, by name
    _tiles: Sequence[tuple[TokenBatch, Callable[[], Tensor]]]  # each with its activations, as kept between layers
    _head: OutputHead
    _scale: float
    _context_group: ExchangeGroup
    _whole: WholeBatch | None  # where `batch` has more than this rank's tokens
    scored: Tensor | None = None  # each trained token's cross-entropy, once a method has computed it
    totals: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)  # what is known of the whole global batch

    def hidden_states(self) -> Tensor:
        """Return the final norm's output, as [tokens, hidden]."""
        local = joined([all_tokens(x(), self._head.group) for _, x in self._tiles])
        return self._from_all_ranks(local, self._whole.token_indices, len(self.batch.tokens)) if self._whole else local

    def field(self, name: str) -> Tensor:
        """Return the records' numbers of this name in fp32, for each of `batch.trained` or each preference pair."""
        if name not in self.batch.fields:
            raise TypeError(f"field({name!r}) needs that name in the objective's class: `fields = ({name!r},)`")
        values = self.batch.fields[name]
        return values[self.batch.pairs.bounds[:-1:2]] if self.batch.pairs else values

    @property
    def sequence_of_trained(self) -> Tensor:
        """The number of each trained token's sequence. Only the sequences that have a trained token are counted."""
        counts = self.batch.sequence_bounds.diff()
        return torch.repeat_interleave(counts, output_size=len(self.batch.trained))

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Take a value for each of `batch.trained`, and return each sequence's sum in fp32.

        A sequence is a document, or one side of a preference pair. One without a trained token has no entry, so the
        result does not depend on padding.
        """
        return _sums_between(values, self.batch.sequence_bounds)

    def token_losses(self) -> Tensor:
        """Return the cross-entropy of each of `batch.trained`, in fp32. The backward pass computes the logits again."""
        losses = self._token_values([TargetLoss(tile, self._head) for tile, _ in self._tiles])[:, 0]
        self.scored = losses.detach()
        return losses

    def token_statistics(self, ids: Tensor | None = None, temperature: float = 1.0) -> TokenStatistics:
        """Describe the distribution at each of `batch.trained`, from the logits divided by `temperature`.

        `ids` is [trained, any], with the tokens whose log-probabilities are wanted. The backward pass computes the
        logits again.
        """
        wanted = self.batch.targets[:, None]
        if ids is not None:
            if ids.ndim != 2 or len(ids) != len(wanted) or ids.is_floating_point():
                raise TypeError(f"ids must be whole numbers of the shape [{len(wanted)}, any], and is {ids.shape}")
            wanted = torch.cat((wanted, ids), 1)
        wanted = wanted[self._whole.trained_indices] if self._whole else wanted
        tiles = [tile for tile, _ in self._tiles]
        by_tile = zip(tiles, wanted.split([len(tile.trained) for tile in tiles]), strict=True)
        values = self._token_values([Distribution(tile, self._head, rows, temperature) for tile, rows in by_tile])
        self.scored = -values[:, 2].detach()
        return TokenStatistics(values[:, 2], values[:, 0], values[:, 1], values[:, 3:])

    def _pairs(self, method: str) -> PreferencePairs:
        if self.batch.pairs is None:
            raise TypeError(f'{method}() needs preference pairs; give the objective\'s class `data = "pairs"`')
        return self.batch.pairs

    def last_hidden_states(self) -> Tensor:
        """Return the final norm's output at the last token of each pair's two sides, as [pairs, 2, hidden]."""
        return self.hidden_states()[self._pairs("last_hidden_states").last_tokens].unflatten(0, (-1, 2))

    def answers(self, token_losses: Tensor | None = None) -> tuple[Answers, Answers]:
        """Return the chosen and the rejected answers, for an objective whose `data` is pairs.

        Pass the result of `token_losses()` if you need that too, so that it is computed only once.
        """
        pairs = self._pairs("answers")
        losses = self.token_losses() if token_losses is None else token_losses
        counts = pairs.bounds.diff().float().view(-1, 2)
        if (is_in_an_answer := self.batch.fields.get(IN_AN_ANSWER)) is not None:
            losses = losses.where(is_in_an_answer, 0)
            counts = _sums_between(is_in_an_answer, pairs.bounds).view(-1, 2)
        scores = -_sums_between(losses, pairs.bounds).view(-1, 2)
        chosen, rejected = (Answers(scores[:, n], counts[:, n], pairs.reference[:, n]) for n in range(2))
        return chosen, rejected

    def summed_cross_entropy(self) -> Tensor:
        """Return `token_losses().sum()` for a quarter less work. It may be added to the loss, but not scaled."""
        return self._summed(CrossEntropy, 1)[0]

    def summed_lm_loss(self, z_loss: float) -> SummedLoss:
        """Sum the cross-entropy, plus `z_loss` times the squared log-sum-exp of the logits."""
        summed_loss, terms = self._summed(functools.partial(CrossEntropy, z_loss=z_loss), 2)
        return SummedLoss(summed_loss, *terms.unbind(1))

    def summed_divergence(self, temperature: float, lm_weight: float = 0.0, z_loss: float = 0.0) -> SummedLoss:
        """Sum the divergence from another model's `likeliest_tokens`, which the batch has among its fields.

        The divergence is multiplied by the square of the temperature, and the cross-entropy by `lm_weight`.
        """
        if REFERENCE_TOP_IDS not in self.batch.fields:
            raise TypeError("summed_divergence() needs a scorer with a top_k in the objective's class")
        divergence = functools.partial(DistillationLoss, temperature=temperature, lm_weight=lm_weight, z_loss=z_loss)
        summed_loss, terms = self._summed(divergence, 3)
        return SummedLoss(summed_loss, *terms.unbind(1))

    def likeliest_tokens(self, top_k: int, temperature: float, vocab_size: int) -> tuple[Tensor, Tensor]:
        """Return the `top_k` likeliest ids below `vocab_size` at each of `batch.trained`, without a gradient.

        The second tensor is [trained, top_k + 1], with their log-probabilities and then that of all other ids together.
        """
        read = functools.partial(likeliest_classes, top_k=top_k, temperature=temperature, limit=vocab_size)
        classes = self._without_gradient(read)
        return classes[:, :top_k].int(), classes[:, top_k:]

    def candidate_scores(self) -> Tensor:
        """Return the likeliest id at each of `batch.trained`, and the log-probabilities of its field `candidates`."""
        return self._without_gradient(scores_of_candidates)

    def _token_values(self, statistics: Sequence[Statistic]) -> Tensor:
        by_tile = zip(self._tiles, statistics, strict=True)
        values = [TokenValues.apply(x(), statistic, *self._head.parameters) for (_, x), statistic in by_tile]
        return self._of_all_trained(joined(values))

    def _summed(self, make_chunk_loss: MakeChunkLoss, term_count: int) -> tuple[Tensor, Tensor]:
        """Return a loss whose gradient is computed at once, and each trained token's terms."""
        scale = self._scale if torch.is_grad_enabled() else None
        head = self._head
        results = (
            ChunkedLoss.apply(x(), tile, head, scale, make_chunk_loss, term_count, *head.parameters)
            for tile, x in self._tiles
        )
        losses_by_tile, terms_by_tile = zip(*results, strict=True)
        terms = self._of_all_trained(joined(terms_by_tile))
        self.scored = terms[:, 0]
        summed_loss = functools.reduce(torch.add, losses_by_tile)
        if self._whole:  # an all-reduce would add the ranks' losses in an order that depends on where the ranks are
            group = self._context_group
            by_rank = F.pad(summed_loss[None], (group.rank, group.size - 1 - group.rank))
            summed_loss = group.summed_for_all(by_rank).sum()
        return summed_loss, terms

    def _without_gradient(self, read: Callable[[Tensor, TokenBatch, OutputHead], Tensor]) -> Tensor:
        """Call `read` on each tile's hidden states, and join the rows that it returns for the trained tokens."""
        rows = [read(all_tokens(x(), self._head.group), tile, self._head) for tile, x in self._tiles]
        return self._of_all_trained(joined(rows))

    def _of_all_trained(self, local: Tensor) -> Tensor:
        """Take a row for each of this rank's trained tokens, and return one for each of the whole batch's."""
        if not self._whole:
            return local
        return self._from_all_ranks(local, self._whole.trained_indices, len(self.batch.trained))

    def _from_all_ranks(self, local: Tensor, indices: Tensor, count: int) -> Tensor:
        """Put every rank's rows in the whole batch's order. The index past the last takes the rows that it lacks."""
        placed = local.new_zeros(count + 1, *local.shape[1:]).index_copy(0, indices, local)
        return self._context_group.summed_for_all(placed[:count])


def _sums_between(values: Tensor, bounds: Tensor) -> Tensor:
    """Sum the values between each two bounds. It works in fp64, since a margin is a small difference of long sums."""
    return F.pad(values.double().cumsum(0), (1, 0))[bounds].diff().float()


ScoreOutputs = Callable[[Outputs], Tensor]
