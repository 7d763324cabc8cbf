"""Causal self-attention with grouped queries, whose heads are divided among the ranks of a tensor-parallel group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from packtrain_models.architecture import AttentionWork, Setting
from packtrain_models.parameters import ParameterTable, TensorSpec
from packtrain_models.parts.context import in_parts_of_the_keys
from packtrain_models.parts.elementwise import Norm
from packtrain_models.parts.linear import LinearUse, column_tensors, row_tensors
from packtrain_models.parts.rope import Rope
from packtrain_models.parts.sublayer import Moment, Sublayer, SublayerActivations, any_trains
from packtrain_models.placement import WHOLE_WITHIN_LAYERS, Position, Units, cut_along, even_split


@dataclass(frozen=True)
class HeadSplit:
    """A rank's attention heads.

    Each KV head's weights live on one rank only: the one with the first query head that uses it. Other
    ranks borrow its activations, so no weight is duplicated and no gradient needs a second sum.
    """

    queries: range
    owned: range  # KV heads that this rank computes
    used: tuple[int, ...]  # the KV head of each of its query heads
    lent: tuple[int, ...]  # KV heads that some rank of the group borrows

    @property
    def attended(self) -> tuple[int, ...]:
        """The KV heads that attention is given: each used one once, or one for each query if the groups are uneven."""
        uses = Counter(self.used)
        return tuple(uses) if len(set(uses.values())) == 1 else self.used

    @classmethod
    def of(cls, heads: int, kv_heads: int, ranks: int, rank: int) -> HeadSplit:
        group = heads // kv_heads
        queries = even_split(heads, ranks, rank)
        starts = (even_split(heads, ranks, other).start for other in range(ranks))
        return cls(
            queries=queries,
            owned=Units(kv_heads, users=group).held_at(Position(ranks, rank)),
            used=tuple(query // group for query in queries),
            lent=tuple(sorted({start // group for start in starts if start % group})),
        )


@dataclass(frozen=True)
class Attention(Sublayer):
    heads: int
    kv_heads: int
    head_dim: int
    _: KW_ONLY
    rope: Rope | None
    query_rope: Rope | None = None  # where it is not the keys'
    window: int | None = None  # how many positions a token sees; None is all
    scale: float | None = None  # of the scores; None is one over the root of `head_dim`
    qkv_bias: bool = False
    output_bias: bool = False
    query_norm: Norm | None = None  # over each head, before the rotation
    key_norm: Norm | None = None
    norms_span_heads: bool = False  # the two norms are over all heads together
    fused: bool = False  # the three projections are stored as one tensor
    takes_tiles = True

    def linear_layers(self) -> Sequence[Sequence[str]]:
        inputs = ["qkv"] if self.fused else ["q", "k", "v"]
        return [f"{self.name}.{each}_proj" for each in inputs], [f"{self.name}.o_proj"]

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

    def heads_at(self, tensor: Position) -> HeadSplit:
        return HeadSplit.of(self.heads, self.kv_heads, *tensor)

    def share_at(self, tensor: Position) -> Hashable:
        heads = self.heads_at(tensor)
        return len(heads.queries), len(heads.owned), len(heads.attended)

    def elementwise_values(self, on: Setting) -> float:
        """The rotation and its copies."""
        heads = self.heads_at(on.tensor)
        return 6 * self.head_dim * (len(heads.queries) + 2 * len(heads.owned))

    def activations(self, table: ParameterTable, input_has_gradient: bool, on: Setting) -> SublayerActivations:
        qkv, out = (LinearUse.of(table, modules, on.recompute) for modules in self.linear_layers())
        heads = self.heads_at(on.tensor)
        document = on.seq_len // (2 if on.pairs else 1)
        kernel = on.device.attention_kernel(self.head_dim, on.width, on.seq_len, on.capability)
        head = on.width * self.head_dim
        whole = on.width * self.hidden_size
        q = head * len(heads.queries)
        projected = q + 2 * head * len(heads.owned)
        is_shared = on.context > 1 or on.tiles > 1
        in_bands = not kernel.takes_packed_documents and on.device.is_too_long_for_a_mask(document, self.window)
        in_parts = is_shared or in_bands
        kv = 2 * (q if kernel.repeats_kv_heads and not in_parts else head * len(heads.attended))

        # Only the operations that the gradient reaches keep anything.
        has_backward = input_has_gradient or qkv.trains or any_trains(table, self.query_norm, self.key_norm)
        saved = self.saved_inputs(qkv, input_has_gradient, on)
        if has_backward:
            saved += 2 * q + kv * (on.tiles == 1) + len(heads.queries) * (4 if in_parts else kernel.kept_for_each_head)
            saved += on.width * (qkv.lora_columns + out.lora_columns)
            if self.query_norm:  # the norms keep q and k as they were, and with them the projection's v
                saved += projected
                saved += 2 * head * len(heads.attended) * bool(heads.lent)  # k then lies in another storage
            # The output again: without a pair's shared beginning, or joined from calls for documents of each length.
            is_copied = (on.pairs and not is_shared) or not (kernel.takes_packed_documents or in_parts)
            saved += q * (out.reads_input and is_copied)
        else:
            saved += q * out.reads_input

        gathered = whole if on.sequence else 0
        is_masked = not kernel.takes_packed_documents and self.window is not None and self.window < document
        forward: float = projected + 3 * q + kv + whole
        backward: float = 2 * q + kv
        if in_parts:
            in_forward, in_backward = in_parts_of_the_keys(on, q, kv, len(heads.queries), self.window, kernel)
            forward = max(forward, projected + q + kv + in_forward)
            backward = max(backward, q + in_backward - gathered)
        return SublayerActivations(
            output_has_gradient=has_backward or out.trains,
            saved=saved,
            saved_early=0,
            forward=forward,
            backward=[Moment(saved + gathered + backward)] if has_backward else [],
            deferred=(whole + q) * out.weight_trains + (whole + projected) * qkv.weight_trains,
            last_weight_trains=out.weight_trains,
            mask=on.width * document**2 * (is_masked and not in_parts),
            keys=kv,
        )
