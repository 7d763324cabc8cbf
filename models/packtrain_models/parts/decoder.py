"""A decoder-only Transformer: the embeddings, the blocks, a final norm and the output layer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from packtrain_models.parameters import TensorSpec
from packtrain_models.parts.block import Block
from packtrain_models.parts.elementwise import Norm
from packtrain_models.parts.rope import Rope
from packtrain_models.placement import VOCABULARY_ROWS

if TYPE_CHECKING:
    from packtrain_models.config import ModelConfig
    from packtrain_models.layers.execution import Execution
    from packtrain_models.layers.model import ModelShard


@dataclass(frozen=True)
class Decoder:
    layers: tuple[Block, ...]
    final_norm: Norm
    embedding: str = "model.embed_tokens.weight"
    output: str = "lm_head.weight"
    embedding_scale: float = 1.0

    @property
    def hidden_size(self) -> int:
        return self.final_norm.size

    @functools.cached_property
    def ropes(self) -> set[Rope]:
        return {rope for block in self.layers for sublayer in block for rope in sublayer.ropes}

    @functools.cached_property
    def position_bytes(self) -> int:
        return sum(4 * rope.columns for rope in self.ropes)

    @functools.cached_property
    def tensor_limits(self) -> Mapping[str, int]:
        limits: dict[str, int] = {}
        for sublayer in (sublayer for block in self.layers for sublayer in block):
            limits |= {key: min(size, limits.get(key, size)) for key, size in sublayer.tensor_limits.items()}
        return limits

    def tensors(self, config: ModelConfig) -> dict[str, TensorSpec]:
        vocabulary = TensorSpec((config.vocab_size, self.hidden_size), VOCABULARY_ROWS)
        table = {self.embedding: replace(vocabulary, layer="input")}
        for number, block in enumerate(self.layers):
            table |= {name: replace(spec, layer=number) for name, spec in block.tensors().items()}
        table |= self.final_norm.tensors()
        if not config.tie_word_embeddings:
            table[self.output] = vocabulary
        return table

    def build(self, config: ModelConfig, execution: Execution, layers: range, first: bool, last: bool) -> ModelShard:
        from packtrain_models.layers.decoder import DecoderShard

        return DecoderShard(self, config, execution, layers, first, last)
