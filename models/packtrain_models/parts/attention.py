"""Causal self-attention with grouped queries, whose heads are divided among the ranks of a tensor-parallel group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from packtrain_models.architecture import AttentionWork, MemorySetting
from packtrain_models.parameters import TensorSpec
from packtrain_models.parts.elementwise import Norm
from packtrain_models.parts.linear import column_tensors, row_tensors
from packtrain_models.parts.rope import Rope
from packtrain_models.parts.sublayer import Sublayer
from packtrain_models.placement import WHOLE_WITHIN_LAYERS, AxisPosition, Units, cut_along, even_split


@dataclass(frozen=True)
class HeadSplit:
    """The query and KV heads that one rank of a tensor-parallel group computes.

    Each KV head's weights live on one rank only: the one with the first query head that uses it. Other ranks borrow its
    activations, so no weight is duplicated and no gradient needs a second sum.
    """

    queries: range
    owned: range  # KV heads that this rank computes
    used: tuple[int, ...]  # the KV head of each of its query heads
    lent: tuple[int, ...]  # KV heads that some rank of the group borrows

    @property
    def attended(self) -> tuple[int, ...]:
        """The kernel gets each used KV head once, or one for each query head if the rank's groups are uneven."""
        uses = Counter(self.used)
        return tuple(uses) if len(set(uses.values())) == 1 else self.used

    @classmethod
    def of(cls, heads: int, kv_heads: int, ranks: int, rank: int) -> HeadSplit:
        """Work out the heads of rank `rank` in a tensor-parallel group of `ranks`."""
        group = heads // kv_heads
        queries = even_split(heads, ranks, rank)
        starts = (even_split(heads, ranks, other).start for other in range(ranks))
        return cls(
            queries=queries,
            owned=Units(kv_heads, users=group).held_at(AxisPosition(ranks, rank)),
            used=tuple(query // group for query in queries),
            lent=tuple(sorted({start // group for start in starts if start % group})),
        )


@dataclass(frozen=True)
class Attention(Sublayer):
    """Describes one self-attention sublayer: its heads, rotary embedding, window, biases and norms."""

    heads: int
    kv_heads: int
    head_dim: int
    _: KW_ONLY
    rope: Rope | None
    query_rope: Rope | None = None  # set only if the queries are rotated differently from the keys
    window: int | None = None  # how many positions a token sees; None is all
    scale: float | None = None  # multiplies the attention scores; None means 1 / sqrt(head_dim)
    qkv_bias: bool = False
    output_bias: bool = False
    query_norm: Norm | None = None  # over each head, before the rotation
    key_norm: Norm | None = None
    norms_span_heads: bool = False  # the two norms are over all heads together
    fused: bool = False  # the three projections are stored as one tensor
    takes_tiles = True
    takes_leaves = True

    def linear_layers(self) -> Sequence[Sequence[str]]:
        inputs = ["qkv"] if self.fused else ["q", "k", "v"]
        return [f"{self.name}.{projection}_proj" for projection in inputs], [f"{self.name}.o_proj"]

    def own_tensors(self) -> dict[str, TensorSpec]:
        inputs, (output,) = self.linear_layers()
        queries = Units(self.heads, self.head_dim)
        keys = Units(self.kv_heads, self.head_dim, users=self.heads // self.kv_heads)
        sections = [[queries, keys, keys]] if self.fused else [[queries], [keys], [keys]]
        tensors: dict[str, TensorSpec] = {}
        for module, outputs in zip(inputs, sections, strict=True):
            tensors |= column_tensors(module, self.hidden_size, outputs, self.qkv_bias)
        tensors |= row_tensors(output, queries, self.hidden_size, self.output_bias)
        for norm, units in ((self.query_norm, queries), (self.key_norm, keys)):
            if norm:
                tensors |= norm.tensors(cut_along(0, units) if self.norms_span_heads else WHOLE_WITHIN_LAYERS)
        return tensors

    @property
    def attention(self) -> Sequence[AttentionWork]:
        return [AttentionWork(self.heads, self.head_dim, self.window, self.kv_heads)]

    @property
    def ropes(self) -> Sequence[Rope]:
        return [rope for rope in (self.rope, self.query_rope) if rope]

    @property
    def tensor_limits(self) -> Mapping[str, int]:
        return {"num_attention_heads": self.heads}

    def heads_at(self, tensor: AxisPosition) -> HeadSplit:
        """Return the heads of the rank at this position in its tensor-parallel group."""
        return HeadSplit.of(self.heads, self.kv_heads, *tensor)

    def share_at(self, tensor: AxisPosition) -> Hashable:
        heads = self.heads_at(tensor)
        return len(heads.queries), len(heads.owned), len(heads.attended)

    def elementwise_values(self, setting: MemorySetting) -> float:
        """Count the values that the rotary embedding and its copies read and write for each token."""
        heads = self.heads_at(setting.tensor)
        return 6 * self.head_dim * (len(heads.queries) + 2 * len(heads.owned))
