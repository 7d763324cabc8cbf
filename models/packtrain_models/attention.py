"""Causal attention that stops at document boundaries, computing nothing across them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from packtrain_models import tiling
from packtrain_models.banded_attention import BandedAttention
from packtrain_models.batch import TokenBatch
from packtrain_models.matmul import cpu_is_fast_at

_VARLEN_ASKS_FOR_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11 groups unasked
_CUDNN_LENGTH_STEP = 512
_MASK_ALIGNMENT = 16  # CUDA's memory-efficient kernel copies a mask whose rows are not aligned
_window_masks: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}


def attend(q: Tensor, k: Tensor, v: Tensor, batch: TokenBatch, window: int | None) -> Tensor:
    """q: [tokens, heads, head_dim]; k and v: [tokens, a divisor of heads, head_dim]. Returns q's shape."""
    if not q.is_cpu and q.dtype != torch.float32:
        kernel = choose_kernel(torch.cuda.get_device_capability(q.device)[0], q.shape[-1], batch.lengths, window)
        if kernel == "flash":
            return flash_attend(q, k, v, batch, window)
        if kernel == "cudnn":
            return cudnn_attend(q, k, v, len(batch.lengths))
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
    options: dict[str, Any] = {"window_size": (window - 1 if window else -1, 0)}
    if _VARLEN_ASKS_FOR_GQA:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    out = varlen_attn(q, k, v, batch.bounds, batch.bounds, longest, longest, **options)
    assert isinstance(out, Tensor)
    return out


def cudnn_attend(q: Tensor, k: Tensor, v: Tensor, documents: int) -> Tensor:
    """For documents of one length. Where cuDNN lacks a kernel for them, torch goes on to flash attention."""
    q, k, v = (x.unflatten(0, (documents, -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2).flatten(0, 1)


@functools.cache
def flash_version(major: int) -> int:
    """Has torch use FlashAttention-3 on Hopper or 4 on Blackwell if its package is installed; else torch's own is 2."""
    if version := {9: 3, 10: 4}.get(major):
        with contextlib.suppress(ImportError, RuntimeError):
            activate_flash_attention_impl(f"FA{version}")
            return version
    return 2


def choose_kernel(major: int, head_dim: int, lengths: Sequence[int], window: int | None) -> str:
    """For 16-bit attention on a GPU of this compute capability: "flash", "cudnn" or "general"."""
    if major < 8 or head_dim % 8 or head_dim > 256:
        return "general"
    if flash_version(major) > 2 or major < 9:
        return "flash"
    # cuDNN has the Hopper and Blackwell instructions that FlashAttention-2 lacks. It takes only documents of one
    # length, and builds a plan for each new shape, so it is kept for those that fill whole samples.
    whole_samples = len(set(lengths)) == 1 and lengths[0] % _CUDNN_LENGTH_STEP == 0
    return "cudnn" if whole_samples and head_dim <= 128 and lengths[0] <= (window or lengths[0]) else "flash"


def _window_mask(length: int, window: int, like: Tensor) -> Tensor:
    """A corner of one that all documents and layers share, since each call keeps its mask for the backward pass."""
    if len(_window_masks.get(key := (window, like.dtype, like.device), ())) < length:
        size = -(-length // _MASK_ALIGNMENT) * _MASK_ALIGNMENT
        _window_masks.pop(key, None)
        with torch.inference_mode(False):
            _window_masks[key] = like.new_ones(size, size).tril_().triu_(1 - window).log_()
    return _window_masks[key][:length, :length]


def _attend_alike(*qkv: Tensor, window: int | None) -> Tensor:
    q, k, v = qkv  # [documents, heads, length, head_dim]
    length, mask = q.shape[2], None
    if window is not None and window < length:
        mask = _window_mask(length, window, q)
    elif q.is_cpu and q.dtype == torch.float32 and length <= tiling.LONGEST_BANDED:
        grouped = q.unflatten(1, (k.shape[1], -1)).transpose(2, 3).flatten(0, 1)
        out = BandedAttention.apply(grouped, k.flatten(0, 1), v.flatten(0, 1))
        return out.unflatten(0, (len(q), -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    if not q.is_cpu and q.shape[1] != k.shape[1]:  # the memory-efficient CUDA kernel has no grouped queries
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2).flatten(0, 1)
