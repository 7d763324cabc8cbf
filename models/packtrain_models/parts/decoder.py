"""A decoder-only Transformer: the embeddings, the blocks, a final norm and the output layer."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from packtrain_models.architecture import UNCHANGED, AttentionShape, LogitRule, TrainingNeeds
from packtrain_models.parameters import ParameterTable, TensorSpec
from packtrain_models.parts.block import Block
from packtrain_models.parts.elementwise import Norm
from packtrain_models.parts.rope import Rope
from packtrain_models.placement import VOCABULARY_ROWS
from packtrain_models.routing import Router
from packtrain_models.stored.experts import ExpertFiles
from packtrain_models.stored.tensors import ExportedTensor, ReadableTensor, ReadRows, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Decoder:
    """Describes a native family's model. It implements `Architecture`, where its members are documented."""

    layers: tuple[Block, ...]
    final_norm: Norm
    embedding: str = "model.embed_tokens.weight"
    output: str = "lm_head.weight"
    embedding_scale: float = 1.0
    logits: LogitRule = UNCHANGED
    expert_files: ExpertFiles = field(default_factory=ExpertFiles)

    @property
    def hidden_size(self) -> int:
        return self.final_norm.size

    @functools.cached_property
    def ropes(self) -> set[Rope]:
        return self.ropes_of(range(len(self.layers)))

    def ropes_of(self, layers: Sequence[int]) -> set[Rope]:
        """Return the distinct rotary embeddings that the layers with these numbers use."""
        return {rope for number in layers for sublayer in self.layers[number] for rope in sublayer.ropes}

    @functools.cached_property
    def tensor_limits(self) -> Mapping[str, int]:
        limits: dict[str, int] = {}
        for sublayer in (sublayer for block in self.layers for sublayer in block):
            limits |= {key: min(size, limits.get(key, size)) for key, size in sublayer.tensor_limits.items()}
        return limits

    def tensors(self, vocab_size: int, is_tied: bool) -> dict[str, TensorSpec]:
        vocabulary = TensorSpec((vocab_size, self.hidden_size), VOCABULARY_ROWS)
        table = {self.embedding: replace(vocabulary, layer="input")}
        for number, block in enumerate(self.layers):
            table |= {name: replace(spec, layer=number) for name, spec in block.tensors().items()}
        table |= self.final_norm.tensors()
        if not is_tied:
            table[self.output] = vocabulary
        return table

    @functools.cached_property
    def short_length(self) -> int:
        return max((rope.original_max_position_embeddings for rope in self.ropes if rope.long_factor), default=0)

    @functools.cached_property
    def projections(self) -> Mapping[str, bool]:
        return {name: False for block in self.layers for sublayer in block for name in sublayer.projections()}

    @functools.cached_property
    def routers(self) -> Sequence[Router]:
        return [router for block in self.layers for sublayer in block for router in sublayer.routers]

    @property
    def attention_shapes(self) -> set[AttentionShape]:
        works = (work for layer in self.layers for work in layer.attention)
        return {AttentionShape(work.heads, work.kv_heads, work.head_dim, work.window) for work in works}

    @property
    def recurrent_layers(self) -> Sequence[str]:
        return ()

    @property
    def notes(self) -> Sequence[str]:
        return ()

    @functools.cached_property
    def mixes_tokens_in(self) -> str | None:
        others = (block.mixer.name for block in self.layers if not block.mixer.attention)
        return next((part.name for block in self.layers for part in block if not part.takes_tiles), next(others, None))

    @property
    def takes_tiles(self) -> bool:
        return self.mixes_tokens_in is None

    @functools.cached_property
    def takes_leaves(self) -> bool:
        norms = (norm for block in self.layers for part in block for norm in (part.before, part.after) if norm)
        has_own_norms = all(isinstance(norm, Norm) for norm in (*norms, self.final_norm))
        return has_own_norms and all(part.takes_leaves for block in self.layers for part in block)

    def refusal(self, use: TrainingNeeds) -> str | None:
        if use.context > 1 and (name := self.mixes_tokens_in):
            return f"parallel.context is {use.context}, but {name} needs all of a sample's tokens; remove it"
        return None

    def in_memory(self, stored: Mapping[str, StoredTensor]) -> Mapping[str, ReadableTensor]:
        return self.expert_files.in_memory(self.routers, stored)

    def on_disk(
        self, table: ParameterTable, read: ReadRows, like: Collection[str] | None
    ) -> Mapping[str, ExportedTensor]:
        return self.expert_files.on_disk(table, read)

    def initial_values(self, seed: int) -> Mapping[str, Tensor]:
        return {}
