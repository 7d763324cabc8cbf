"""Causal attention on a CPU, as plain matrix products over bands of queries.

torch's fused CPU kernel works in blocks of 512 keys, so at these lengths a third of its products fall under the
causal mask, and its backward pass computes the scores again. This keeps the probabilities instead.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from packtrain_models.devices.sizes import CPU

BAND = CPU.band


class BandedAttention(torch.autograd.Function):
    """Causal attention within documents of one length.

    q is [heads, length, group, head_dim], where each KV head serves a group. k and v are [heads, length, head_dim].
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        heads, length, group, size = q.shape
        q = torch.mul(q, scale, out=q.new_empty(q.shape)).flatten(1, 2)
        k = k.contiguous()
        v = v.contiguous()
        # Laid out as the next layer reads it, so that both keep the same tensor.
        out = q.new_empty(length, heads, group, size).transpose(0, 1)
        bands = []
        future = torch.full((BAND, BAND), -torch.inf).triu_(1)[:, None]
        for start in range(0, length, BAND):
            stop = min(start + BAND, length)
            scores = torch.bmm(q[:, start * group : stop * group], k[:, :stop].mT)
            scores.view(heads, -1, group, stop)[..., start:].add_(future[: stop - start, :, : stop - start])
            bands.append(torch.softmax(scores, -1, out=scores))
            out[:, start:stop] = torch.bmm(scores, v[:, :stop]).unflatten(1, (-1, group))
        ctx.save_for_backward(q, k, v, out, *bands)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, *bands = ctx.saved_tensors
        heads, length, group, size = grad.shape
        # The softmax's backward pass needs each row's sum of probability times gradient, which equals this one.
        offset = torch.linalg.vecdot(grad, out).neg_().reshape(heads, -1, 1)
        grad = grad.contiguous().flatten(1, 2)
        grad_q = torch.zeros_like(q)
        grad_k, grad_v = (k.new_zeros(heads, size, length).mT for _ in "kv")  # this way round they add up faster
        for number, probabilities in enumerate(bands):
            stop = probabilities.shape[-1]
            rows = slice(number * BAND * group, stop * group)
            grad_v[:, :stop].baddbmm_(probabilities.mT, grad[:, rows])
            grad_scores = torch.baddbmm(offset[:, rows], grad[:, rows], v[:, :stop].mT).mul_(probabilities)
            grad_q[:, rows].baddbmm_(grad_scores, k[:, :stop], alpha=ctx.scale)
            grad_k[:, :stop].baddbmm_(grad_scores.mT, q[:, rows])
        return grad_q.unflatten(1, (length, group)), grad_k.contiguous(), grad_v, None
