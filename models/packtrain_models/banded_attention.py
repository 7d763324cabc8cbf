"""Causal attention on a CPU, as plain matrix products over bands of queries.

torch's fused CPU kernel works in blocks of 512 keys, so at these lengths a third of its products fall under the
causal mask, and its backward pass computes the scores again. This keeps the probabilities instead.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

BAND = 128  # queries
LONGEST = 1024  # the probabilities grow with the square of the length; past this the fused kernel is used


class BandedAttention(torch.autograd.Function):
    """q: [heads, group, length, head_dim], where each KV head serves a group; k and v: [heads, length, head_dim]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads, group, length, size = q.shape
        out, bands = torch.empty_like(q), []
        future = torch.full((BAND, BAND), -torch.inf).triu_(1)
        for start in range(0, length, BAND):
            stop = min(start + BAND, length)
            scores = torch.bmm((q[:, :, start:stop] * size**-0.5).flatten(1, 2), k[:, :stop].mT)
            scores.view(heads, group, -1, stop)[..., start:] += future[: stop - start, : stop - start]
            bands.append(torch.softmax(scores, -1, out=scores))
            out[:, :, start:stop] = torch.bmm(scores, v[:, :stop]).unflatten(1, (group, -1))
        ctx.save_for_backward(q, k, v, *bands)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, *bands = ctx.saved_tensors
        group, size = q.shape[1], q.shape[3]
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for number, probabilities in enumerate(bands):
            start, stop = number * BAND, probabilities.shape[-1]
            grad_out = grad[:, :, start:stop].flatten(1, 2)
            grad_v[:, :stop] += torch.bmm(probabilities.mT, grad_out)
            grad_scores = torch.bmm(grad_out * size**-0.5, v[:, :stop].mT)
            grad_scores = torch._softmax_backward_data(grad_scores, probabilities, -1, q.dtype)
            grad_q[:, :, start:stop] = torch.bmm(grad_scores, k[:, :stop]).unflatten(1, (group, -1))
            grad_k[:, :stop] += torch.bmm(grad_scores.mT, q[:, :, start:stop].flatten(1, 2))
        return grad_q, grad_k, grad_v
