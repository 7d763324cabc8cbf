"""LLaMA: one rank's shard of one pipeline stage. Activations are [tokens, hidden]."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packtrain_models.attention import attend
from packtrain_models.batch import TokenBatch
from packtrain_models.collectives import share
from packtrain_models.config import ModelConfig
from packtrain_models.kernels import Rotate
from packtrain_models.layers import ColumnLinear, Execution, RowLinear, VocabEmbedding
from packtrain_models.output import OutputLayer, Outputs, Score
from packtrain_models.rope import rope_angles
from packtrain_models.sharding import HeadSplit


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, execution: Execution, index: int) -> None:
        super().__init__()
        self.config, self.execution, self.window = config, execution, config.windows[index]
        self.uses_rope = index not in config.layers_without_rope
        group, layer, name = execution.group, f"model.layers.{index}", f"model.layers.{index}.self_attn"
        self.heads = HeadSplit.of(config.num_attention_heads, config.num_key_value_heads, group.size, group.rank)
        self.qkv = ColumnLinear(config, execution, f"{layer}.input_layernorm", [f"{name}.{x}_proj" for x in "qkv"])
        self.out = RowLinear(config, execution, f"{name}.o_proj", gated=False)
        if config.qk_norm:
            self.q_norm = execution.parameter(config, f"{name}.q_norm.weight")
            self.k_norm = execution.parameter(config, f"{name}.k_norm.weight")

    def forward(self, x: Tensor, batch: TokenBatch, cos: Tensor, sin: Tensor) -> Tensor:
        config, execution, heads = self.config, self.execution, self.heads
        qkv = self.qkv(x).unflatten(-1, (-1, config.head_dim))
        q, k, v = qkv.split((len(heads.queries), len(heads.owned), len(heads.owned)), 1)
        if heads.lent:
            k, v = self._borrow(torch.cat((k, v), -1)).chunk(2, -1)
        if config.qk_norm:
            q, k = (
                execution.norm(q, self.q_norm, config.rms_norm_eps),
                execution.norm(k, self.k_norm, config.rms_norm_eps),
            )
        if self.uses_rope:
            q, k = Rotate.apply(q, cos, sin, execution.kernels), Rotate.apply(k, cos, sin, execution.kernels)
        else:
            q, k = q.contiguous(), k.contiguous()
        if pairs := batch.pairs:
            q, k, v = (x.index_select(0, pairs.spread) for x in (q, k, v))
            return self.out(attend(q, k, v, batch, self.window).index_select(0, pairs.own).flatten(1))
        # A copy of v lets the unrotated q and k, which share its storage, be freed.
        return self.out(attend(q, k, v.contiguous(), batch, self.window).flatten(1))

    def _borrow(self, owned: Tensor) -> Tensor:
        """From the KV heads that this rank computed, those that its queries use."""
        heads = self.heads
        have = dict(zip(heads.owned, owned.unbind(1), strict=True))
        # The zeros come from `owned` so that a rank that lends nothing still joins the backward sum.
        zeros = owned[:, :0].sum(1)
        lent = share(torch.stack([have.get(head, zeros) for head in heads.lent], 1), self.execution.group)
        have |= dict(zip(heads.lent, lent.unbind(1), strict=True))
        return torch.cat([*(have[head][:, None] for head in heads.attended), lent[:, :0]], 1)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, execution: Execution, index: int) -> None:
        super().__init__()
        layer = f"model.layers.{index}"
        projections = f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"
        self.attention = Attention(config, execution, index)
        self.gate_up = ColumnLinear(config, execution, f"{layer}.post_attention_layernorm", projections)
        self.down = RowLinear(config, execution, f"{layer}.mlp.down_proj", gated=True)

    def forward(self, x: Tensor, batch: TokenBatch, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(x, batch, cos, sin)
        return x + self.down(self.gate_up(x))


class Llama(nn.Module):
    """By default the whole model; for a pipeline stage, its `layers` and whether it is `first` or `last`.

    Parameters start empty: fill them from a source in `weights`.
    """

    def __init__(
        self,
        config: ModelConfig,
        execution: Execution,
        layers: range | None = None,
        first: bool = True,
        last: bool = True,
    ) -> None:
        super().__init__()
        self.config, self.execution = config, execution
        self.layers = layers = range(config.num_hidden_layers) if layers is None else layers
        self.embedding = VocabEmbedding(config, execution) if first else None
        self.blocks = nn.ModuleList(Block(config, execution, index) for index in layers)
        self.output = OutputLayer(config, execution, self.embedding) if last else None

    def forward(
        self,
        batch: TokenBatch,
        x: Tensor | None = None,
        scale: float = 1.0,
        score: Score = Outputs.summed_cross_entropy,
    ) -> Tensor:
        """On the last stage the `score`, else the next stage's `x`. Backward must start from `scale` times the loss."""
        if self.embedding is not None:
            x = self.embedding(batch.tokens)
        assert x is not None
        cos, sin = rope_angles(self.config.rope, self.config.head_dim, batch.positions)
        for block in self.blocks:
            if self.execution.recompute == "full" and torch.is_grad_enabled():
                x = checkpoint(block, x, batch, cos, sin, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x, batch, cos, sin)
        return x if self.output is None else self.output(x, batch, score, scale)
