"""A rank's heads of an attention sublayer. Activations are [tokens, columns]."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.layers.attending import attend
from packtrain_models.layers.collectives import share
from packtrain_models.layers.divided_norm import DividedRmsNorm
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.linear import ColumnLinear, RowLinear
from packtrain_models.layers.norm import RmsNorm
from packtrain_models.layers.passes import TilePass
from packtrain_models.layers.rope import Angles, Rotate
from packtrain_models.parts.attention import Attention, HeadSplit
from packtrain_models.parts.elementwise import Norm
from packtrain_models.parts.rope import Rope

_ByLeaf = Sequence[Tensor]  # a tensor for each of the rank's leaves


class AttentionLayer(nn.Module):
    """Self-attention over this rank's heads, with the norms and the projections around it."""

    def __init__(self, part: Attention, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.part = part
        self.execution = execution
        self.heads = [part.heads_at(leaf.place["tensor"]) for leaf in execution.leaves]
        inputs, output = part.linear_layers()
        self.qkv = ColumnLinear(config, execution, inputs, part.before)
        self.out = RowLinear(config, execution, output)
        self._query_norm, self._key_norm = (
            self._build_qk_norm(norm, config) if norm else None for norm in (part.query_norm, part.key_norm)
        )
        self._after = RmsNorm(part.after, self, config, execution) if part.after else None

    def _build_qk_norm(self, part: Norm, config: ModelConfig) -> Callable[[_ByLeaf], _ByLeaf]:
        """Return a norm for tensors of the shape [tokens, heads, head_dim]."""
        if self.part.norms_span_heads and self.execution.place["tensor"].ranks > 1:
            divided = DividedRmsNorm(part, self, config, self.execution)
            return lambda by_leaf: list(map(Tensor.view_as, divided([x.flatten(1) for x in by_leaf]), by_leaf))
        norm = RmsNorm(part, self, config, self.execution)
        if self.part.norms_span_heads:
            return lambda by_leaf: [norm(x.flatten(1)).view_as(x) for x in by_leaf]
        return lambda by_leaf: list(map(norm, by_leaf))

    def forward(self, x: Tensor, current: TilePass) -> Tensor:
        projected = self._project(x, current.angles)
        # Each leaf's entry is taken out of the list, so that whatever attention does not keep is freed.
        out = self.out(*(self._attend(projected.pop(0), current, leaf) for leaf in range(len(projected))))
        return self._after(out) if self._after else out

    def store_keys(self, x: Tensor, current: TilePass) -> None:
        """Compute only the tile's keys and values, which the backward pass of the later tiles needs."""
        assert current.batch.tile is not None and current.key_stores is not None
        for leaf, (_, k, v) in enumerate(self._project(x, current.angles)):
            current.key_stores[leaf].put(current.batch.tile, k, v)

    def _project(self, x: Tensor, angles: Angles) -> list[list[Tensor]]:
        """Return each leaf's queries, keys and values, after any norms and the rotation."""
        part = self.part
        q: _ByLeaf
        k: _ByLeaf
        v: _ByLeaf
        q, k, v = zip(*map(self._split, self.qkv(x), self.heads), strict=True)
        if self._key_norm and part.norms_span_heads:  # each KV head must count once
            k = self._key_norm(k)
        if self.heads[0].lent:
            borrowed = self._borrow([torch.cat(both, -1) for both in zip(k, v, strict=True)])
            k, v = zip(*(both.chunk(2, -1) for both in borrowed), strict=True)
            del borrowed
        if self._query_norm:
            q = self._query_norm(q)
        if self._key_norm and not part.norms_span_heads:
            k = self._key_norm(k)
        q = [self._rotated(values, part.rope and (part.query_rope or part.rope), angles) for values in q]
        k = [self._rotated(values, part.rope, angles) for values in k]
        return [list(of_leaf) for of_leaf in zip(q, k, v, strict=True)]

    def _split(self, qkv: Tensor, heads: HeadSplit) -> Sequence[Tensor]:
        by_head = qkv.unflatten(-1, (-1, self.part.head_dim))
        return by_head.split((len(heads.queries), len(heads.owned), len(heads.owned)), 1)

    def _rotated(self, x: Tensor, rope: Rope | None, angles: Angles) -> Tensor:
        return Rotate.apply(x, *angles[rope], self.execution.kernels) if rope else x.contiguous()

    def _attend(self, qkv: list[Tensor], current: TilePass, leaf: int) -> Tensor:
        """Return one leaf's result as [tokens, columns]. The tensors in `qkv` are replaced with those that it uses."""
        if not current.batch.tile:
            qkv[2] = qkv[2].contiguous()  # the copy lets the unrotated q and k, which share its storage, be freed
        q, k, v = qkv
        out = attend(q, k, v, current, self.execution, scale=self.part.scale, window=self.part.window, leaf=leaf)
        return out.flatten(1)

    def _borrow(self, owned: _ByLeaf) -> _ByLeaf:
        """Take the KV heads that each leaf has computed, and return those that its queries use."""
        by_head = [dict(zip(heads.owned, x.unbind(1), strict=True)) for heads, x in zip(self.heads, owned, strict=True)]
        offers = []
        for computed, x in zip(by_head, owned, strict=True):
            # The zeros come from `owned` so that a rank that lends nothing still joins the backward sum.
            zeros = x[:, :0].sum(1)
            offers.append(torch.stack([computed.get(head, zeros) for head in self.heads[0].lent], 1))
        used = []
        for heads, computed, lent in zip(self.heads, by_head, share(offers, self.execution.tensor_group), strict=True):
            computed |= dict(zip(heads.lent, lent.unbind(1), strict=True))
            used.append(torch.cat([*(computed[head][:, None] for head in heads.attended), lent[:, :0]], 1))
        return used
