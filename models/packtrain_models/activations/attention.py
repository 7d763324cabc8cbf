"""A model of the memory that attention takes, since its kernels cannot run on tensors without values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from packtrain_models.architecture import MemorySetting
from packtrain_models.devices.segments import Scores
from packtrain_models.devices.sizes import CUDA, AttentionKernel

_IN_PARTS = AttentionKernel(takes_packed_documents=True, repeats_kv_heads=False, kept_for_each_head=4)


class AttentionStandIn:
    """Takes the place of every attention call in one measured pass."""

    def __init__(self, setting: MemorySetting) -> None:
        self._setting = setting
        self.key_bytes = 0  # of one token's keys and values, in the last call
        self.mask_bytes = 0  # of a sliding window's mask, which all layers and micro-batches share

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scores: Scores, has_sinks: bool) -> Tensor:
        setting = self._setting
        kernel = setting.device.attention_kernel(q.shape[-1], setting.width, setting.seq_len, setting.capability)
        length = setting.seq_len // (2 if setting.pairs else 1)
        query_bytes = q.nbytes // len(q)
        self.key_bytes = (k.nbytes + v.nbytes) // len(q)
        is_plain = not kernel.takes_packed_documents
        needs_parts = scores.cap or has_sinks or setting.device.is_too_long_for_a_mask(length, scores.window)
        forward = backward = 0.0
        if setting.context > 1 or setting.tiles > 1 or (is_plain and needs_parts):
            forward, backward = _in_parts(setting, query_bytes, self.key_bytes, q.shape[1], scores.window, kernel)
            backward = max(backward - query_bytes - self.key_bytes, 0)
            kernel = _IN_PARTS
        elif is_plain and scores.window and scores.window < length:
            self.mask_bytes = setting.width * length**2
        if scores.cap and not is_plain:  # its backward pass has the output again, and that output's own gradient
            backward += 2 * query_bytes
        return _Attend.apply(q, k, v, kernel, setting.tiles > 1, int(len(q) * forward), int(len(q) * backward))


class _Attend(torch.autograd.Function):
    """Keeps and makes what the kernel does. `forward` and `backward` are the bytes of its further temporaries."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernel: AttentionKernel, in_tiles: bool, forward: int, backward: int
    ) -> Tensor:
        q.new_empty(forward, dtype=torch.uint8)
        out = q.new_empty(q.shape)
        kept = [q.new_empty(*q.shape[:2], math.ceil(kernel.kept_for_each_head), dtype=torch.uint8), q, out]
        if kernel.repeats_kv_heads:
            kept += [q.new_empty(q.shape), q.new_empty(q.shape)]
        elif not in_tiles:  # a block's tiles share one store of keys and values
            kept += [k.new_empty(k.shape), v.new_empty(v.shape)] if kernel is _IN_PARTS else [k, v]
        ctx.save_for_backward(*kept)
        ctx.shapes = q.shape, k.shape, v.shape
        ctx.temporaries = backward + (2 * q.nbytes if kernel.repeats_kv_heads and k.shape != q.shape else 0)
        return out if kernel.takes_packed_documents else out.clone()  # joined from a call for each length

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors  # under full recomputation, reading them is what runs the block again
        gradients = [grad.new_empty(shape) for shape in ctx.shapes]
        kept[0].new_empty(ctx.temporaries)
        return *gradients, None, None, None, None


def _keys_for_a_query(setting: MemorySetting, window: int | None) -> tuple[float, float, float]:
    """Return, for each of a rank's queries, the keys that come with its tile, in one round, and in all other rounds."""
    length = setting.seq_len // (2 if setting.pairs else 1)
    span = setting.seq_len / (setting.device.tiles(setting.seq_len, setting.context) if setting.tiles > 1 else 1)
    if window and window < length:
        stretches = 1 if setting.context == 1 else 2 * setting.context
        return min(1 + window * stretches / min(span, length), max(setting.context, 2)), 0, 0
    far = min(max(setting.device.keys_at_once // span, 1) * span, length - span) if length > span else 0
    return (
        setting.context + 0.5 * (setting.context > 1),
        far * setting.context / span,
        max(length - span - far, 0) * setting.context / span,
    )


def _in_parts(
    setting: MemorySetting, q: float, kv: float, heads: int, window: int | None, kernel: AttentionKernel
) -> tuple[float, float]:
    """Return the most bytes for each query in the two passes of `layers/context_attention.py`.

    `q` and `kv` are the bytes of one token's queries, and of its keys and values.
    """
    near, far, further = _keys_for_a_query(setting, window)
    travels = setting.context > 1
    wide = 4 / setting.width
    is_plain = not kernel.takes_packed_documents  # it then sums in fp32 as it goes
    tokens = setting.local_length / (setting.device.tiles(setting.seq_len, setting.context) if setting.tiles > 1 else 1)
    rectangle = 4 * heads * CUDA.plain_queries * CUDA.plain_keys / tokens * (is_plain and setting.device is CUDA)
    rectangle *= min(tokens / CUDA.plain_queries, 1) * min((window or setting.seq_len) / CUDA.plain_keys, 1)
    summing = wide * is_plain
    narrowed = not is_plain or setting.width < 4  # whether the results are further tensors
    forward = kv * near * travels + max(kv * near * travels, q * (summing + narrowed) + 2 * rectangle)
    backward = kv * near * travels + (q + kv * near) * (summing + narrowed) + 2 * rectangle
    backward = max(backward, q + kv * (2 * near + wide * (setting.tiles == 1)))
    if far:
        forward = max(forward, q * (1 + 2 * wide) + kv * (far + max(far, 2 * min(further, far))) * travels + rectangle)
        # The next round is on its way here, and the gradients of the one before are on their way back.
        in_transit = (far + 2 * min(further, 2 * far)) * travels
        backward = max(backward, q * (1 + wide) + kv * (far * (2 + summing) + in_transit) + 2 * rectangle)
    return forward, backward
