"""A decoder-only Transformer, built from its family's parts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.layers.attention import AttentionLayer
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.image_rows import with_image_rows
from packtrain_models.layers.linear import ColumnLinear
from packtrain_models.layers.mlp import MlpLayer
from packtrain_models.layers.model import ModelShard, StagePart
from packtrain_models.layers.output_layer import OutputLayer
from packtrain_models.layers.passes import TilePass
from packtrain_models.layers.rope import angles_of
from packtrain_models.layers.sparse_mlp import SparseMlpLayer
from packtrain_models.layers.tiles import InTiles
from packtrain_models.layers.vocabulary import VocabEmbedding
from packtrain_models.parts.attention import Attention
from packtrain_models.parts.block import Block
from packtrain_models.parts.decoder import Decoder
from packtrain_models.parts.experts import SparseMlp
from packtrain_models.parts.mlp import Mlp
from packtrain_models.parts.sublayer import Sublayer


@functools.singledispatch
def build_sublayer(part: Sublayer, config: ModelConfig, execution: Execution) -> nn.Module:
    """Return a module that is called with the residual stream and a `TilePass`, and gives the stream's update."""
    raise NotImplementedError(f"register a layer for {type(part).__name__} with build_sublayer.register")


build_sublayer.register(Attention, AttentionLayer)
build_sublayer.register(Mlp, MlpLayer)
build_sublayer.register(SparseMlp, SparseMlpLayer)


class BlockLayer(nn.Module):
    """Computes one Transformer block: the mixer and then the MLP, each added to the residual stream."""

    def __init__(self, block: Block, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.kind = tuple(block.attention), type(block.mlp)  # blocks that agree in this make the same collectives
        self.mixer = build_sublayer(block.mixer, config, execution)
        self.mlp = build_sublayer(block.mlp, config, execution)
        self._token_keys = execution.token_keys
        self._ropes = [rope for sublayer in block for rope in sublayer.ropes]

    def forward(self, x: Tensor, tiles: Sequence[TilePass]) -> Tensor:
        if len(tiles) > 1:
            return InTiles.apply(x, self, tiles, *self.parameters())
        return self._sublayers(x, tiles[0])

    def _sublayers(self, x: Tensor, tile: TilePass) -> Tensor:
        self._token_keys.current = tile.batch.dropout_keys  # here, since recomputation comes after other passes
        x = x + self.mixer(x, tile)
        return x + self.mlp(x, tile)

    def on_a_tile(self, x: Tensor, tile: TilePass) -> Tensor:
        """Run the block on one of several tiles."""
        return self._sublayers(x, self._with_angles(tile))

    def store_keys(self, x: Tensor, tile: TilePass) -> None:
        """Compute only a tile's keys and values, and store them for the later tiles."""
        assert isinstance(self.mixer, AttentionLayer)
        self._token_keys.current = tile.batch.dropout_keys
        self.mixer.store_keys(x, self._with_angles(tile))

    def _with_angles(self, tile: TilePass) -> TilePass:
        """Add the tile's RoPE angles.

        Each layer computes them anew, so that those of all tiles never exist together.
        """
        return replace(tile, angles=angles_of(self._ropes, tile.batch))


class DecoderShard(ModelShard):
    """Computes one rank's shard of one pipeline stage of a native family's model."""

    def __init__(self, decoder: Decoder, config: ModelConfig, execution: Execution, stage: StagePart) -> None:
        super().__init__(config, execution, stage)
        self._ropes = decoder.ropes_of(stage.layers)
        self._embedding_scale = decoder.embedding_scale
        self.embedding = None
        if stage.has_embedding:
            self.embedding = VocabEmbedding(config, execution, config.embedding, config.pad_token_id)
        self.blocks = nn.ModuleList(BlockLayer(decoder.layers[number], config, execution) for number in stage.layers)
        self.output = OutputLayer(decoder.final_norm, config, execution, self.embedding) if stage.has_output else None

    def hidden_states(self, batch: TokenBatch, x: Tensor | None = None) -> Tensor:
        tiles = self.begin_pass(batch)
        if self.embedding is not None:
            features = self.image_features(batch)
            x = self._embed(self.embedding, batch)
            x = x if features is None else with_image_rows(x, features[0], batch, self.execution.tensor_group)
        assert x is not None
        if len(tiles) == 1:
            tiles = [replace(tiles[0], angles=angles_of(self._ropes, tiles[0].batch))]
        for block in self.blocks:
            x = self._run_block(block, x, tiles)
        return x

    def _embed(self, embedding: VocabEmbedding, batch: TokenBatch) -> Tensor:
        x = embedding(*(tile.tokens for tile in batch.tiles))
        # The scale is rounded to the training precision first, as in Transformers.
        return x if self._embedding_scale == 1 else x * x.new_full((), self._embedding_scale)

    def _run_block(self, block: nn.Module, x: Tensor, tiles: Sequence[TilePass]) -> Tensor:
        """Run one block, with the recomputation and the offloading that the run asks for."""
        offloader = self.execution.offloader
        with offloader.keeping(x, block) if offloader else contextlib.nullcontext():
            if self.execution.recompute == "full" and torch.is_grad_enabled() and len(tiles) == 1:
                return checkpoint(block, x, tiles, use_reentrant=False, preserve_rng_state=False)
            return block(x, tiles)

    def layer_modules(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def blocks_used_whole(self) -> Sequence[nn.Module]:
        return list(self.blocks) if self.execution.has_tiles else ()

    def timed_layers(self) -> Mapping[nn.Module, int]:
        """Return the column-parallel layers, since their forward pass waits for no other replica."""
        return {module: module.weight_size for module in self.modules() if isinstance(module, ColumnLinear)}
