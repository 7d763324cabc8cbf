"""Causal attention that stops at document boundaries, computing nothing across them."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from packtrain_models import tiling
from packtrain_models.banded_attention import BandedAttention
from packtrain_models.batch import TokenBatch
from packtrain_models.matmul import cpu_is_fast_at


def attend(q: Tensor, k: Tensor, v: Tensor, batch: TokenBatch, window: int | None) -> Tensor:
    """q: [tokens, heads, head_dim]; k and v: [tokens, a divisor of heads, head_dim]. Returns q's shape."""
    if _has_flash(q):
        return flash_attend(q, k, v, batch, window)
    if q.is_cpu and not cpu_is_fast_at(q.dtype):
        return attend(q.float(), k.float(), v.float(), batch, window).to(q.dtype)
    # Neighbouring documents of one length share a call.
    runs = [(length, len(list(same))) for length, same in itertools.groupby(batch.lengths)]
    sizes = [length * count for length, count in runs]
    outputs = [
        _attend_alike(*(x.unflatten(0, (count, length)).transpose(1, 2) for x in qkv), window=window)
        for (length, count), *qkv in zip(runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def flash_attend(q: Tensor, k: Tensor, v: Tensor, batch: TokenBatch, window: int | None) -> Tensor:
    longest = max(batch.lengths)
    reach = (window - 1 if window else -1, 0)
    grouped = q.shape[1] != k.shape[1]
    out = varlen_attn(q, k, v, batch.bounds, batch.bounds, longest, longest, window_size=reach, enable_gqa=grouped)
    assert isinstance(out, Tensor)
    return out


def _has_flash(q: Tensor) -> bool:
    fits = q.dtype != torch.float32 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    return q.is_cuda and fits and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _attend_alike(*qkv: Tensor, window: int | None) -> Tensor:
    q, k, v = qkv  # [documents, heads, length, head_dim]
    length, mask = q.shape[2], None
    if window is not None and window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_().triu_(1 - window)
    elif q.is_cpu and q.dtype == torch.float32 and length <= tiling.LONGEST_BANDED:
        grouped = q.unflatten(1, (k.shape[1], -1)).transpose(2, 3).flatten(0, 1)
        out = BandedAttention.apply(grouped, k.flatten(0, 1), v.flatten(0, 1))
        return out.unflatten(0, (len(q), -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    if q.is_cuda and q.shape[1] != k.shape[1]:  # the memory-efficient CUDA kernel has no grouped queries
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2).flatten(0, 1)
