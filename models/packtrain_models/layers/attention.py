"""A rank's heads of an attention sublayer. Activations are [tokens, columns]."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.segments import Scores
from packtrain_models.layers.collectives import share
from packtrain_models.layers.context_attention import attend_in_context
from packtrain_models.layers.divided_norm import DividedRmsNorm
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.linear import ColumnLinear, RowLinear
from packtrain_models.layers.norm import RmsNorm
from packtrain_models.layers.rope import Angles, Rotate
from packtrain_models.parts.attention import Attention
from packtrain_models.parts.elementwise import Norm


class AttentionLayer(nn.Module):
    def __init__(self, part: Attention, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.part = part
        self.execution = execution
        self.heads = part.heads_at(execution.place["tensor"])
        inputs, output = part.linear_layers()
        self.qkv = ColumnLinear(config, execution, inputs, part.before)
        self.out = RowLinear(config, execution, output)
        self._query_norm, self._key_norm = (
            self._qk_norm(norm, config) if norm else None for norm in (part.query_norm, part.key_norm)
        )
        self._after = part.after.build(self, config, execution) if part.after else None

    def _qk_norm(self, part: Norm, config: ModelConfig) -> Callable[[Tensor], Tensor]:
        """For [tokens, heads, head_dim]."""
        if not self.part.norms_span_heads:
            return part.build(self, config, self.execution)
        kind = DividedRmsNorm if self.execution.group.size > 1 else RmsNorm
        norm = kind(part, self, config, self.execution)
        return lambda x: norm(x.flatten(1)).view(x.shape)

    def forward(self, x: Tensor, batch: TokenBatch, angles: Angles) -> Tensor:
        out = self._attend_and_project(x, batch, angles)
        return self._after(out) if self._after else out

    def store_keys(self, x: Tensor, tile: TokenBatch, angles: Angles) -> None:
        assert tile.tile is not None and tile.key_store is not None
        tile.key_store.put(tile.tile, *self._project(x, angles)[1:])

    def _project(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, as attention takes them."""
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

    def _attend_and_project(self, x: Tensor, batch: TokenBatch, angles: Angles) -> Tensor:
        part = self.part
        q, k, v = self._project(x, angles)
        if batch.tile:
            scores = Scores(part.scale or part.head_dim**-0.5, part.window)
            return self.out(attend_in_context(q, k, v, batch, scores, self.execution).flatten(1))
        settings = batch, part.window, part.scale, self.execution.fast_paths
        attend = backend_of(x).attend
        if batch.pairs:  # only attention sees a pair's shared beginning twice
            q, k, v = (each.index_select(0, batch.pairs.spread) for each in (q, k, v))
            return self.out(attend(q, k, v, *settings).index_select(0, batch.pairs.own).flatten(1))
        # A copy of v lets the unrotated q and k, which share its storage, be freed.
        return self.out(attend(q, k, v.contiguous(), *settings).flatten(1))

    def _borrow(self, owned: Tensor) -> Tensor:
        """From the KV heads that this rank computed, those that its queries use."""
        heads = self.heads
        have = dict(zip(heads.owned, owned.unbind(1), strict=True))
        # The zeros come from `owned` so that a rank that lends nothing still joins the backward sum.
        zeros = owned[:, :0].sum(1)
        lent = share(torch.stack([have.get(head, zeros) for head in heads.lent], 1), self.execution.group)
        have |= dict(zip(heads.lent, lent.unbind(1), strict=True))
        return torch.cat([*(have[head][:, None] for head in heads.attended), lent[:, :0]], 1)
