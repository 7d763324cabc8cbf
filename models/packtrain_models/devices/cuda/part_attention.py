"""Attention over a part of the keys, by flash attention where the card and the model allow it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from packtrain_models.devices.cuda.capped_attention import CappedAttention
from packtrain_models.devices.fast_paths import ANY_FLASH, FastPath, FastPaths
from packtrain_models.devices.segments import InRectangles, PartKernel, Scores, Segments
from packtrain_models.devices.sizes import CUDA

# Keys times query heads in one backward call. The kernel makes the gradients of k and v for each query head, so this
# bounds its workspace at 2 GiB, and its offsets to 32 bits.
_MOST_KEY_HEADS = 1 << 22


def _arguments(
    q: Tensor, k: Tensor, segments: Segments | None, scores: Scores
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return flash attention's arguments after the tensors. It aligns a causal mask with each segment's last key."""
    if segments is None:
        return (None, None, len(q), len(k), 0.0, False), {"scale": scores.scale}
    window = {"window_size_left": scores.window - 1 if scores.window else -1, "window_size_right": 0}
    sizes = segments.query_bounds, segments.key_bounds, max(segments.queries), max(segments.keys)
    return (*sizes, 0.0, True), {"scale": scores.scale, **window}


class _Flash:
    """A `PartKernel` that calls flash attention. Without segments, the tensors are a batch of one."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        arguments, options = _arguments(q, k, segments, scores)
        tensors = (q, k, v) if segments else (q[None], k[None], v[None])
        out, lse, *_ = torch.ops.aten._flash_attention_forward(*tensors, *arguments, False, **options)
        return (out, lse.T) if segments else (out[0], lse[0].T)

    def backward(
        self,
        grad: Tensor,
        out: Tensor,
        lse: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments | None,
        scores: Scores,
    ) -> tuple[Tensor, Tensor, Tensor]:
        arguments, options = _arguments(q, k, segments, scores)
        group = q.shape[1] // k.shape[1]
        kv_heads_at_once = max(_MOST_KEY_HEADS // (len(k) * group), 1)
        no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
        gradients = []
        for first in range(0, k.shape[1], kv_heads_at_once):
            keys = slice(first, first + kv_heads_at_once)
            heads = slice(first * group, (first + kv_heads_at_once) * group)
            tensors = [grad[:, heads], q[:, heads], k[:, keys], v[:, keys], out[:, heads], lse[:, heads].T.contiguous()]
            tensors = tensors if segments else [x[None] for x in tensors]
            terms = torch.ops.aten._flash_attention_backward(*tensors, *arguments, *no_dropout, **options)
            gradients.append(terms if segments else [term[0] for term in terms])
        grad_q, grad_k, grad_v = (
            gradients[0]
            if len(gradients) == 1
            else (torch.cat(by_heads, 1) for by_heads in zip(*gradients, strict=True))
        )
        return grad_q, grad_k, grad_v


def part_kernel(q: Tensor, scores: Scores, fast_paths: FastPaths) -> PartKernel:
    if q.dtype != torch.float32 and scores.cap and FastPath.FLEX in fast_paths:
        return CappedAttention()
    if q.dtype != torch.float32 and not scores.cap and fast_paths & ANY_FLASH and CUDA.flash_takes(q.shape[-1]):
        return _Flash()
    return InRectangles(CUDA.plain_queries, CUDA.plain_keys)
