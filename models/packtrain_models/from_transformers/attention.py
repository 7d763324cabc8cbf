"""Packtrain's attention behind Transformers' `AttentionInterface`. An argument that it does not honour is an error."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from packtrain_models.devices.by_length import attend_by_length
from packtrain_models.devices.segments import Scores
from packtrain_models.from_transformers.documents import Documents
from packtrain_models.layers.context_attention import attend_in_context

NAME = "packtrain"
_BAND = 512  # queries whose scores exist at once
_NO_BEARING = ("position_ids", "cache_position", "return_dict", "layer_idx", "logits_to_keep")


class NotHonoured(Exception):
    pass


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]. `s_aux` has each head's sink."""
    documents: Documents = module.packed_documents
    batch = documents.batch
    others |= {"attention_mask": attention_mask, "dropout": dropout or None, "is_causal=False": is_causal is False}
    for name, given in others.items():
        if name not in _NO_BEARING and given is not None and given is not False:
            raise NotHonoured(f"its attention is given {name}")
    if not (
        len(query) == 1 and query.shape[2] == key.shape[2] == (len(batch.tokens) if batch.tile else sum(batch.lengths))
    ):
        raise NotHonoured("its attention does not have one query and one key for each token")
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    if not documents.mixes_tokens:
        return (
            v.repeat_interleave(q.shape[1] // v.shape[1], 1) * q.mean(-1, keepdim=True) + k.mean((1, 2), keepdim=True)
        )[None], None
    if (softcap or s_aux is not None) and not (batch.tile or documents.needs_no_plain_attention):
        documents.uses_plain_attention = True
        plain = functools.partial(_in_bands, window=sliding_window, scale=scale, cap=softcap, sinks=s_aux)
        return attend_by_length((q, k, v), batch.lengths, plain)[None], None
    # The kernels want heads of one size, and latent attention has narrower values.
    size = max(q.shape[-1], v.shape[-1])
    q, k, v = (F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x.contiguous() for x in (q, k, v))
    if batch.tile:
        out = attend_in_context(q, k, v, batch, Scores(scale, sliding_window, softcap), documents.execution, s_aux)
    else:
        out = documents.attend(q, k, v, batch, sliding_window, scale)
    return (out if value.shape[-1] == size else out[..., : value.shape[-1]])[None].contiguous(), None


def _in_bands(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """As plain products over [documents, heads, length, head_dim]. The backward pass works the scores out again."""
    bands = []
    for start in range(0, q.shape[2], _BAND):
        keys = slice(max(start - window + 1, 0) if window else 0, start + _BAND)
        arguments = q[:, :, start : start + _BAND], k[:, :, keys], v[:, :, keys], window, scale, cap, sinks
        bands.append(checkpoint(_band, *arguments, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(bands, 1).flatten(0, 1)


def _band(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """The queries belong to the last keys. Returns [documents, queries, heads, head_dim]."""
    documents, heads, queries, _ = q.shape
    keys = k.shape[2]
    grouped = q.reshape(documents, k.shape[1], -1, q.shape[-1])
    scores = (grouped @ k.mT).float().view(documents, heads, queries, keys) * scale
    if cap:
        scores = torch.tanh(scores / cap) * cap
    distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or keys)), -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float().view(1, heads, 1, 1).expand(documents, -1, queries, -1)), -1)
    weights = scores.softmax(-1)[..., :keys].to(v.dtype).reshape(documents, k.shape[1], -1, keys)
    return (weights @ v).view(documents, heads, queries, -1).transpose(1, 2)


AttentionInterface.register(NAME, attend)
