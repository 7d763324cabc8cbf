"""A decoder-only Transformer, built from its family's parts."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.layers.attention import AttentionLayer
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.linear import ColumnLinear
from packtrain_models.layers.model import ModelShard
from packtrain_models.layers.output import OutputLayer, Outputs, Score
from packtrain_models.layers.rope import Angles, angles_of
from packtrain_models.layers.tiles import InTiles
from packtrain_models.layers.vocabulary import VocabEmbedding
from packtrain_models.parts.block import Block
from packtrain_models.parts.decoder import Decoder


class BlockLayer(nn.Module):
    def __init__(self, block: Block, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.kind = tuple(block.attention), type(block.mlp)  # blocks that agree in this send alike
        self.mixer = block.mixer.build(config, execution)
        self.mlp = block.mlp.build(config, execution)
        self._ropes = [rope for sublayer in block for rope in sublayer.ropes]

    def forward(self, x: Tensor, tiles: Sequence[TokenBatch], angles: Angles) -> Tensor:
        """`angles` are those of the one tile. Each of several works out its own."""
        if len(tiles) > 1:
            return InTiles.apply(x, self, tiles, *self.parameters())
        return self._sublayers(x, tiles[0], angles)

    def _sublayers(self, x: Tensor, batch: TokenBatch, angles: Angles) -> Tensor:
        x = x + self.mixer(x, batch, angles)
        return x + self.mlp(x, batch, angles)

    def on_a_tile(self, x: Tensor, tile: TokenBatch) -> Tensor:
        return self._sublayers(x, tile, angles_of(self._ropes, tile))

    def store_keys(self, x: Tensor, tile: TokenBatch) -> None:
        assert isinstance(self.mixer, AttentionLayer)
        self.mixer.store_keys(x, tile, angles_of(self._ropes, tile))


class DecoderShard(ModelShard):
    def __init__(
        self, decoder: Decoder, config: ModelConfig, execution: Execution, layers: range, first: bool, last: bool
    ) -> None:
        super().__init__(config, execution, layers)
        self._ropes = decoder.ropes_of(layers)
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
        batch = self.begin_pass(batch)
        tiles = batch.tiles
        if self.embedding is not None:
            x = self._embedded(self.embedding, tiles)
        assert x is not None
        angles = angles_of(self._ropes, tiles[0]) if len(tiles) == 1 else {}
        for block in self.blocks:
            x = self._through(block, x, tiles, angles)
        return x if self.output is None else self.output(x, batch, score, scale)

    def _embedded(self, embedding: VocabEmbedding, tiles: Sequence[TokenBatch]) -> Tensor:
        x = embedding(*(tile.tokens for tile in tiles))
        # The scale is rounded to the training precision first, as in Transformers.
        return x if self._embedding_scale == 1 else x * x.new_full((), self._embedding_scale)

    def _through(self, block: nn.Module, x: Tensor, tiles: Sequence[TokenBatch], angles: Angles) -> Tensor:
        offloader = self.execution.offloader
        with offloader.keeping(x, block) if offloader else contextlib.nullcontext():
            if self.execution.recompute == "full" and torch.is_grad_enabled() and len(tiles) == 1:
                return checkpoint(block, x, tiles, angles, use_reentrant=False, preserve_rng_state=False)
            return block(x, tiles, angles)

    def blocks_used_whole(self) -> Sequence[nn.Module]:
        return list(self.blocks) if self.execution.has_tiles else ()

    def timed_layers(self) -> Mapping[nn.Module, int]:
        """A column-parallel layer's forward pass waits for no other replica."""
        return {module: module.weight_size for module in self.modules() if isinstance(module, ColumnLinear)}
