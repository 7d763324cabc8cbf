"""The last stage's end: the final norm, the output layer, and what an objective is given of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from packtrain_models.batch import TokenBatch
from packtrain_models.collectives import all_tokens
from packtrain_models.config import ModelConfig
from packtrain_models.layers import Execution, VocabEmbedding, sharding_of
from packtrain_models.loss import ChunkedLoss, TokenLosses, Vocabulary
from packtrain_models.parameters import EMBEDDING, FINAL_NORM, OUTPUT


@dataclass
class Outputs:
    """A micro-batch after the final norm. Each method gives the same values on all ranks that share the layer."""

    batch: TokenBatch
    parameters: Mapping[str, Tensor]  # those that were added to the model's table, by name
    _x: Tensor  # as activations are kept between layers
    _weight: Tensor
    _vocabulary: Vocabulary
    _scale: float
    scored: Tensor | None = None  # each trained token's cross-entropy, once a method has computed it

    def hidden_states(self) -> Tensor:
        """[tokens, hidden]."""
        return all_tokens(self._x, self._vocabulary.group)

    def token_losses(self) -> Tensor:
        """The cross-entropy of each of `batch.trained`, in fp32. Backward computes the logits again."""
        losses = TokenLosses.apply(self._x, self._weight, self.batch, self._vocabulary)
        self.scored = losses.detach()
        return losses

    def summed_cross_entropy(self) -> Tensor:
        """A quarter cheaper than `token_losses().sum()`, but it may only be added to the loss, not scaled."""
        scale = self._scale if torch.is_grad_enabled() else None
        total, self.scored = ChunkedLoss.apply(self._x, self._weight, self.batch, self._vocabulary, scale)
        return total


Score = Callable[[Outputs], Tensor]


class OutputLayer(nn.Module):
    def __init__(self, config: ModelConfig, execution: Execution, embedding: VocabEmbedding | None) -> None:
        super().__init__()
        self.execution, self.eps = execution, config.rms_norm_eps
        self.norm = execution.parameter(config, FINAL_NORM)
        if not config.tie_word_embeddings:
            self.weight = execution.parameter(config, OUTPUT)
        elif embedding is None:
            self.weight = execution.parameter(config, EMBEDDING, mirror=True)
        else:
            self.weight = embedding.weight
        # They belong to this module itself, so that ZeRO-3 has gathered them when the objective runs.
        self._added = {name: f"added_{number}" for number, name in enumerate(config.added_parameters)}
        for name, attribute in self._added.items():
            self.register_parameter(attribute, execution.parameter(config, name))

    def forward(self, x: Tensor, batch: TokenBatch, score: Score, scale: float) -> Tensor:
        execution = self.execution
        vocabulary = Vocabulary(sharding_of(self.weight).slices[0].box.top, execution.group, execution.kernels)
        added = {name: getattr(self, attribute) for name, attribute in self._added.items()}
        return score(Outputs(batch, added, execution.norm(x, self.norm, self.eps), self.weight, vocabulary, scale))
