"""A decoder-only Transformer, built from its family's parts."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.linear import ColumnLinear
from packtrain_models.layers.model import ModelShard
from packtrain_models.layers.output import OutputLayer, Outputs, Score
from packtrain_models.layers.rope import Angles, rope_angles
from packtrain_models.layers.vocabulary import VocabEmbedding
from packtrain_models.parts.block import Block
from packtrain_models.parts.decoder import Decoder


class BlockLayer(nn.Module):
    def __init__(self, block: Block, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.mixer = block.mixer.build(config, execution)
        self.mlp = block.mlp.build(config, execution)

    def forward(self, x: Tensor, batch: TokenBatch, angles: Angles) -> Tensor:
        x = x + self.mixer(x, batch, angles)
        return x + self.mlp(x, batch, angles)


class DecoderShard(ModelShard):
    def __init__(
        self, decoder: Decoder, config: ModelConfig, execution: Execution, layers: range, first: bool, last: bool
    ) -> None:
        super().__init__(config, execution, layers)
        self._ropes = decoder.ropes
        self._embedding_scale = decoder.embedding_scale
        self.embedding = VocabEmbedding(config, execution, config.embedding, config.pad_token_id) if first else None
        self.blocks = nn.ModuleList(BlockLayer(decoder.layers[number], config, execution) for number in layers)
        self.output = OutputLayer(decoder.final_norm, config, execution, self.embedding) if last else None

    def forward(
        self,
        batch: TokenBatch,
        x: Tensor | None = None,
        scale: float = 1.0,
        score: Score = Outputs.summed_cross_entropy,
    ) -> Tensor:
        if self.embedding is not None:
            x = self.embedding(batch.tokens)
            if self._embedding_scale != 1:  # rounded to the training precision first, as in Transformers
                x = x * x.new_full((), self._embedding_scale)
        assert x is not None
        batch = self.routers.for_a_pass(batch)
        angles = {rope: rope_angles(rope, batch) for rope in self._ropes}
        for block in self.blocks:
            if self.execution.recompute == "full" and torch.is_grad_enabled():
                x = checkpoint(block, x, batch, angles, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x, batch, angles)
        return x if self.output is None else self.output(x, batch, score, scale)

    def timed_layers(self) -> Mapping[nn.Module, int]:
        """A column-parallel layer's forward pass waits for no other replica."""
        return {module: module.weight_size for module in self.modules() if isinstance(module, ColumnLinear)}
