"""The last stage's end: the final norm, the output layer, and what an objective is given of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import TokenBatch, Whole
from packtrain_models.config import ModelConfig
from packtrain_models.layers.collectives import all_tokens
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.logits import Vocabulary
from packtrain_models.layers.loss import ChunkedLoss, ChunkOf, CrossEntropy, TokenLosses
from packtrain_models.layers.statistics import Statistics, TokenStatistics
from packtrain_models.layers.tiles import by_tile
from packtrain_models.layers.vocabulary import VocabEmbedding, VocabLayer
from packtrain_models.layers.weight import stacked
from packtrain_models.parameters import lora_names
from packtrain_models.parts.elementwise import Elementwise


class Answers(NamedTuple):
    """Each tensor has an entry for each preference pair of a micro-batch, in fp32."""

    score: Tensor  # the summed log-probability of the answer's tokens, with its end of turn
    tokens: Tensor
    reference_score: Tensor  # under the run's initial model, for an objective that `needs_reference`


@dataclass
class Outputs:
    """A micro-batch after the final norm. Each method gives the same values on all ranks that share the micro-batch."""

    batch: TokenBatch
    parameters: Mapping[str, Tensor]  # those that were added to the model's table, by name
    _tiles: Sequence[tuple[TokenBatch, Callable[[], Tensor]]]  # each with its activations, as kept between layers
    _vocabulary: Vocabulary
    _scale: float
    _context: ExchangeGroup
    _whole: Whole | None  # where `batch` has more than this rank's tokens
    scored: Tensor | None = None  # each trained token's cross-entropy, once a method has computed it

    def hidden_states(self) -> Tensor:
        """[tokens, hidden]."""
        own = stacked([all_tokens(x(), self._vocabulary.group) for _, x in self._tiles])
        return self._of_all(own, self._whole.places, len(self.batch.tokens)) if self._whole else own

    def field(self, name: str) -> Tensor:
        """The records' numbers of this name, in fp32: one for each of `batch.trained`, or for each preference pair."""
        if name not in self.batch.fields:
            raise TypeError(f"field({name!r}) needs that name in the objective's class: `fields = ({name!r},)`")
        values = self.batch.fields[name]
        return values[self.batch.pairs.bounds[:-1:2]] if self.batch.pairs else values

    def token_losses(self) -> Tensor:
        """The cross-entropy of each of `batch.trained`, in fp32. Backward computes the logits again."""
        vocabulary = self._vocabulary
        own = [TokenLosses.apply(x(), tile, vocabulary, *vocabulary.parameters) for tile, x in self._tiles]
        losses = self._of_all_trained(stacked(own))
        self.scored = losses.detach()
        return losses

    def token_statistics(self, ids: Tensor | None = None, temperature: float = 1.0) -> TokenStatistics:
        """Of the distribution at each of `batch.trained`, from the logits divided by `temperature`.

        `ids` is [trained, any], with the tokens whose log-probabilities are wanted. Backward computes the logits again.
        """
        vocabulary = self._vocabulary
        wanted = self.batch.targets[:, None]
        if ids is not None:
            if ids.ndim != 2 or len(ids) != len(wanted) or ids.is_floating_point():
                raise TypeError(f"ids must be whole numbers of the shape [{len(wanted)}, any], and is {ids.shape}")
            wanted = torch.cat((wanted, ids), 1)
        wanted = wanted[self._whole.trained_places] if self._whole else wanted
        of_tiles = zip(self._tiles, wanted.split([len(tile.trained) for tile, _ in self._tiles]), strict=True)
        own = [
            Statistics.apply(x(), tile, vocabulary, each, temperature, *vocabulary.parameters)
            for (tile, x), each in of_tiles
        ]
        values = self._of_all_trained(stacked(own))
        self.scored = -values[:, 2].detach()
        return TokenStatistics(values[:, 2], values[:, 0], values[:, 1], values[:, 3:])

    def summed_cross_entropy(self) -> Tensor:
        """A quarter cheaper than `token_losses().sum()`, but it may only be added to the loss, not scaled."""
        return self._summed(CrossEntropy, 1)[0]

    def _summed(self, chunk_of: ChunkOf, term_count: int) -> tuple[Tensor, Tensor]:
        """A loss whose gradient is computed at once, and each trained token's terms."""
        scale = self._scale if torch.is_grad_enabled() else None
        vocabulary = self._vocabulary
        each_tile = (
            ChunkedLoss.apply(x(), tile, vocabulary, scale, chunk_of, term_count, *vocabulary.parameters)
            for tile, x in self._tiles
        )
        totals, each = zip(*each_tile, strict=True)
        terms = self._of_all_trained(stacked(each))
        self.scored = terms[:, 0]
        total = functools.reduce(torch.add, totals)
        return self._context.summed_for_all(total) if self._whole else total, terms

    def _by_token(self, read: Callable[[Tensor, TokenBatch, Vocabulary], Tensor]) -> Tensor:
        """Without gradients. `read` is given a tile's hidden states, and has a row for each of its trained tokens."""
        vocabulary = self._vocabulary
        own = [read(all_tokens(x(), vocabulary.group), tile, vocabulary) for tile, x in self._tiles]
        return self._of_all_trained(stacked(own))

    def _of_all_trained(self, own: Tensor) -> Tensor:
        return self._of_all(own, self._whole.trained_places, len(self.batch.trained)) if self._whole else own

    def _of_all(self, own: Tensor, places: Tensor, count: int) -> Tensor:
        """Every rank's values in the whole batch's order. The place past the last takes those that it lacks."""
        placed = own.new_zeros(count + 1, *own.shape[1:]).index_copy(0, places, own)
        return self._context.summed_for_all(placed[:count])

    def answers(self) -> tuple[Answers, Answers]:
        """The chosen and the rejected, for an objective whose `data` is pairs."""
        pairs = self.batch.pairs
        if pairs is None:
            raise TypeError('answers() needs preference pairs; give the objective\'s class `data = "pairs"`')
        # In fp64, since a margin is a small difference between long sums.
        running = F.pad(self.token_losses().double().cumsum(0), (1, 0))
        scores = -running[pairs.bounds].diff().float().view(-1, 2)
        counts = pairs.bounds.diff().float().view(-1, 2)
        chosen, rejected = (Answers(scores[:, n], counts[:, n], pairs.reference[:, n]) for n in range(2))
        return chosen, rejected


Score = Callable[[Outputs], Tensor]


class OutputLayer(VocabLayer):
    def __init__(
        self,
        norm: Elementwise | None,
        config: ModelConfig,
        execution: Execution,
        embedding: VocabEmbedding | None,
        bias: str | None = None,
    ) -> None:
        super().__init__()
        self.execution = execution
        self._norm = norm.build(self, config, execution) if norm else None
        self._rule = config.architecture.logits
        self.bias = execution.parameter(config, bias) if bias else None
        tied = config.tie_word_embeddings
        self.hold(config, execution, config.output, tied=embedding if tied else None, mirror=tied)
        self.hold_lora(config, execution, lora_names(config.architecture.output.removesuffix(".weight")))
        # They belong to this module itself, so that ZeRO-3 has gathered them when the objective runs.
        self._added = {name: f"added_{number}" for number, name in enumerate(config.added_parameters)}
        for name, attribute in self._added.items():
            self.register_parameter(attribute, execution.parameter(config, name))

    def forward(self, x: Tensor, batch: TokenBatch, score: Score, scale: float) -> Tensor:
        execution = self.execution
        vocabulary = Vocabulary(
            self.table, execution.group, execution.kernels, execution.deferral, self.bias, self._rule
        )
        added = {name: getattr(self, attribute) for name, attribute in self._added.items()}
        whole = batch.share.whole if batch.share else None
        if (ranks := execution.context.size) > 1:  # each has their whole gradient, and those are summed
            added = {name: each.detach() + (each - each.detach()) / ranks for name, each in added.items()}
        tiles = batch.tiles
        normed: list[tuple[TokenBatch, Callable[[], Tensor]]] = [
            (tile, functools.partial(self._normed, rows)) for tile, rows in zip(tiles, by_tile(x, tiles), strict=True)
        ]
        if len(tiles) == 1:  # else each tile's is made when it is needed, and not kept
            only = self._normed(x)
            normed = [(tiles[0], lambda: only)]
        return score(
            Outputs(whole.batch if whole else batch, added, normed, vocabulary, scale, execution.context, whole)
        )

    def _normed(self, x: Tensor) -> Tensor:
        self.execution.advanced()
        return self._norm(x) if self._norm else x
