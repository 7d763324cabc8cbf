"""Causal attention on a GPU, by the fastest kernel that the card and the batch allow."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from packtrain_models.devices.by_length import attend_by_length, window_mask
from packtrain_models.devices.fast_paths import ANY_FLASH, NEWER_FLASH, FastPath, FastPaths
from packtrain_models.devices.segments import InRectangles, Scores, Segments, attend_by_part_kernel
from packtrain_models.devices.sizes import CUDA

_VARLEN_ASKS_FOR_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11 groups unasked
_CUDNN_LENGTH_STEP = 512


def use(fast_paths: FastPaths) -> None:
    # Left to itself, torch prefers cuDNN on Hopper and Blackwell, which takes about a second to plan for each new
    # length. A model that runs one document at a time would pay that for nearly every document.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if newer := [name for path, name in NEWER_FLASH.items() if path in fast_paths]:
        activate_flash_attention_impl(newer[0])


def attend(
    q: Tensor, k: Tensor, v: Tensor, documents: Segments, window: int | None, scale: float | None, fast_paths: FastPaths
) -> Tensor:
    if q.dtype != torch.float32:
        kernel = choose_kernel(fast_paths, q.shape[-1], documents.queries, window)
        if kernel == "flash":
            return flash_attend(q, k, v, documents, window, scale)
        if kernel == "cudnn":
            return cudnn_attend(q, k, v, len(documents.queries), scale)
    if CUDA.is_too_long_for_a_mask(max(documents.queries), window):
        plain = InRectangles(CUDA.plain_queries, CUDA.plain_keys)
        return attend_by_part_kernel(q, k, v, documents, Scores(scale or q.shape[-1] ** -0.5, window), plain)
    return attend_by_length(
        (q, k, v), documents.queries, functools.partial(_general_attend, window=window, scale=scale)
    )


def flash_attend(
    q: Tensor, k: Tensor, v: Tensor, documents: Segments, window: int | None, scale: float | None
) -> Tensor:
    """Attend within documents of any lengths, in one call of torch's variable-length flash attention."""
    longest = max(documents.queries)
    options: dict[str, Any] = {"window_size": (window - 1 if window else -1, 0), "scale": scale}
    if _VARLEN_ASKS_FOR_GQA:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    out = varlen_attn(q, k, v, documents.query_bounds, documents.key_bounds, longest, longest, **options)
    assert isinstance(out, Tensor)
    return out


def cudnn_attend(q: Tensor, k: Tensor, v: Tensor, documents: int, scale: float | None) -> Tensor:
    """Attend within documents of one length by cuDNN. Where it lacks a kernel, torch goes on to flash attention."""
    q, k, v = (x.unflatten(0, (documents, -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2).flatten(0, 1)


def choose_kernel(fast_paths: FastPaths, head_dim: int, lengths: Sequence[int], window: int | None) -> str:
    """Return "flash", "cudnn" or "general" for 16-bit attention on documents of these lengths."""
    if not CUDA.flash_takes(head_dim):
        return "general"
    # cuDNN has the Hopper and Blackwell instructions that FlashAttention-2 lacks. It takes only documents of one
    # length, and builds a plan for each new shape, so it is kept for those that fill whole samples.
    whole_samples = len(set(lengths)) == 1 and lengths[0] % _CUDNN_LENGTH_STEP == 0
    suits_cudnn = whole_samples and head_dim <= CUDA.widest_cudnn_head and lengths[0] <= (window or lengths[0])
    if suits_cudnn and FastPath.CUDNN in fast_paths and fast_paths.isdisjoint(NEWER_FLASH):
        return "cudnn"
    return "flash" if fast_paths & ANY_FLASH else "general"


def _general_attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None) -> Tensor:
    mask = window_mask(q.shape[2], window, q)
    if q.shape[1] != k.shape[1]:  # the memory-efficient kernel has no grouped queries
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # flash attention may have failed its trial
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return out.transpose(1, 2).flatten(0, 1)
