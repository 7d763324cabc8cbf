"""Attention over a part of the keys, by torch's fused kernel for CPUs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from packtrain_models.devices.cpu.products import cpu_is_fast_at
from packtrain_models.devices.fast_paths import FastPaths
from packtrain_models.devices.segments import InRectangles, PartKernel, Rectangle, Scores

_BAND = 512  # the most queries at a time under a window, whose edges need a mask


class _Fused(InRectangles):
    """A `PartKernel` that computes each rectangle of scores with torch's fused attention for CPUs."""

    def most_queries(self, window: int | None) -> int:
        return min(max(window, _BAND // 4), _BAND) if window else super().most_queries(window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rectangle: Rectangle, scores: Scores) -> tuple[Tensor, Tensor]:
        tensors = _as_the_kernel_takes(q, k, v)
        is_causal, mask = _masking(rectangle, scores.window, tensors[0].dtype)
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = kernel(*tensors, is_causal=is_causal, attn_mask=mask, scale=scores.scale)
        return out[0].transpose(0, 1), lse[0].T

    def attend_backward(self, *tensors: Any) -> tuple[Tensor, ...]:
        grad, out, lse, q, k, v, rectangle, scores = tensors
        taken = _as_the_kernel_takes(grad, q, k, v, out)
        is_causal, mask = _masking(rectangle, scores.window, taken[0].dtype)
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        found = kernel(*taken, lse.T[None], 0.0, is_causal, attn_mask=mask, scale=scores.scale)
        return tuple(gradient[0].transpose(0, 1) for gradient in found)


def _as_the_kernel_takes(*tensors: Tensor) -> list[Tensor]:
    return [(x if cpu_is_fast_at(x.dtype) else x.float()).transpose(0, 1)[None] for x in tensors]


def _masking(rectangle: Rectangle, window: int | None, dtype: torch.dtype) -> tuple[bool, Tensor | None]:
    """Return the fused kernel's arguments `is_causal` and `attn_mask` for this rectangle."""
    queries, keys = (side.stop - side.start for side in rectangle[:2])
    if rectangle.ahead is None:
        return False, None
    if rectangle.ahead == 0 and queries <= (window or queries):
        return True, None
    unseen = rectangle.unseen(window, torch.device("cpu"))
    return False, torch.zeros(queries, keys, dtype=dtype).masked_fill_(unseen, -1e30)


def part_kernel(q: Tensor, scores: Scores, fast_paths: FastPaths) -> PartKernel:
    return InRectangles(256, 1024) if scores.cap else _Fused(1 << 14, 1 << 16)
