"""A rank's heads of an attention sublayer. Activations are [tokens, columns]."""

from __future__ import annotations

from collections.abc import Callable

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
from packtrain_models.parts.attention import Attention
from packtrain_models.parts.elementwise import Norm


class AttentionLayer(nn.Module):
    """Self-attention over this rank's heads, with the norms and the projections around it."""

    def __init__(self, part: Attention, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.part = part
        self.execution = execution
        self.heads = part.heads_at(execution.place["tensor"])
        inputs, output = part.linear_layers()
        self.qkv = ColumnLinear(config, execution, inputs, part.before)
        self.out = RowLinear(config, execution, output)
        self._query_norm, self._key_norm = (
            self._build_qk_norm(norm, config) if norm else None for norm in (part.query_norm, part.key_norm)
        )
        self._after = RmsNorm(part.after, self, config, execution) if part.after else None

    def _build_qk_norm(self, part: Norm, config: ModelConfig) -> Callable[[Tensor], Tensor]:
        """Return a norm for tensors of the shape [tokens, heads, head_dim]."""
        if not self.part.norms_span_heads:
            return RmsNorm(part, self, config, self.execution)
        norm_class = DividedRmsNorm if self.execution.tensor_group.size > 1 else RmsNorm
        norm = norm_class(part, self, config, self.execution)
        return lambda x: norm(x.flatten(1)).view(x.shape)

    def forward(self, x: Tensor, current: TilePass) -> Tensor:
        out = self.out(self._attend(x, current).flatten(1))
        return self._after(out) if self._after else out

    def store_keys(self, x: Tensor, current: TilePass) -> None:
        """Compute only the tile's keys and values, which the backward pass of the later tiles needs."""
        assert current.batch.tile is not None and current.key_store is not None
        current.key_store.put(current.batch.tile, *self._project(x, current.angles)[1:])

    def _project(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the keys and the values, after any norms and the rotation."""
        part = self.part
        heads = self.heads
        qkv = self.qkv(x).unflatten(-1, (-1, part.head_dim))
        q, k, v = qkv.split((len(heads.queries), len(heads.owned), len(heads.owned)), 1)
        if self._key_norm and part.norms_span_heads:  # each KV head must count once
            k = self._key_norm(k)
        if heads.lent:
            k, v = self._borrow(torch.cat((k, v), -1)).chunk(2, -1)
        if self._query_norm:
            q = self._query_norm(q)
        if self._key_norm and not part.norms_span_heads:
            k = self._key_norm(k)
        if part.rope:
            q = Rotate.apply(q, *angles[part.query_rope or part.rope], self.execution.kernels)
            k = Rotate.apply(k, *angles[part.rope], self.execution.kernels)
        else:
            q = q.contiguous()
            k = k.contiguous()
        return q, k, v

    def _attend(self, x: Tensor, current: TilePass) -> Tensor:
        q, k, v = self._project(x, current.angles)
        pairs = current.batch.pairs
        if pairs:  # only attention sees a pair's shared prompt twice
            q, k, v = (values.index_select(0, pairs.to_documents) for values in (q, k, v))
        elif not current.batch.tile:
            v = v.contiguous()  # the copy lets the unrotated q and k, which share its storage, be freed
        out = attend(q, k, v, current, self.execution, scale=self.part.scale, window=self.part.window)
        return out.index_select(0, pairs.from_documents) if pairs else out

    def _borrow(self, owned: Tensor) -> Tensor:
        """Take the KV heads that this rank has computed, and return those that its queries use."""
        heads = self.heads
        by_head = dict(zip(heads.owned, owned.unbind(1), strict=True))
        # The zeros come from `owned` so that a rank that lends nothing still joins the backward sum.
        zeros = owned[:, :0].sum(1)
        lent = share(torch.stack([by_head.get(head, zeros) for head in heads.lent], 1), self.execution.tensor_group)
        by_head |= dict(zip(heads.lent, lent.unbind(1), strict=True))
        return torch.cat([*(by_head[head][:, None] for head in heads.attended), lent[:, :0]], 1)
