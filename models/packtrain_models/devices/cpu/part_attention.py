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
    def most_queries(self, window: int | None) -> int:
        return min(max(window, _BAND // 4), _BAND) if window else super().most_queries(window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, place: Rectangle, scores: Scores) -> tuple[Tensor, Tensor]:
        tensors = _as_the_kernel_takes(q, k, v)
        is_causal, mask = _masking(place, scores.window, tensors[0].dtype)
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = kernel(*tensors, is_causal=is_causal, attn_mask=mask, scale=scores.scale)
        return out[0].transpose(0, 1), lse[0].T

    def attend_backward(self, *tensors: Any) -> tuple[Tensor, ...]:
        grad, out, lse, q, k, v, place, scores = tensors
        taken = _as_the_kernel_takes(grad, q, k, v, out)
        is_causal, mask = _masking(place, scores.window, taken[0].dtype)
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        found = kernel(*taken, lse.T[None], 0.0, is_causal, attn_mask=mask, scale=scores.scale)
        return tuple(each[0].transpose(0, 1) for each in found)


def _as_the_kernel_takes(*tensors: Tensor) -> list[Tensor]:
    return [(x if cpu_is_fast_at(x.dtype) else x.float()).transpose(0, 1)[None] for x in tensors]


def _masking(place: Rectangle, window: int | None, dtype: torch.dtype) -> tuple[bool, Tensor | None]:
    queries, keys = (each.stop - each.start for each in place[:2])
    if place.ahead is None:
        return False, None
    if place.ahead == 0 and queries <= (window or queries):
        return True, None
    unseen = place.unseen(window, torch.device("cpu"))
    return False, torch.zeros(queries, keys, dtype=dtype).masked_fill_(unseen, -1e30)


def part_kernel(q: Tensor, scores: Scores, fast_paths: FastPaths) -> PartKernel:
    return InRectangles(256, 1024) if scores.cap else _Fused(1 << 14, 1 << 16)
