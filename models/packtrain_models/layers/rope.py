"""The rotary embedding: each position's angles, and turning queries and keys by them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.kernels import Kernel, Kernels
from packtrain_models.parts.rope import Rope

Angles = Mapping[Rope, tuple[Tensor, Tensor]]  # the cosines and sines of each rotary embedding that the layers use


# Before this position the angles are Transformers' own, in fp32. That rounds them by up to 0.004 here, and by a quarter
# of a radian at 4 million, so from here on they are worked out in fp64.
_FIRST_IN_FP64 = 1 << 16


def angles_of(ropes: Iterable[Rope], batch: TokenBatch) -> Angles:
    """Return the cosines and sines of each of these rotary embeddings at the batch's positions."""
    return {rope: rope_angles(rope, batch) for rope in ropes}


def rope_angles(rope: Rope, batch: TokenBatch) -> tuple[Tensor, Tensor]:
    """Return the cosines and the sines at the batch's positions, each [tokens, 1, columns / 2] in fp32."""
    positions = batch.positions[:, None, None]
    angles = positions.float() * _frequencies(rope, batch, torch.float32)
    if max(batch.whole_lengths) > _FIRST_IN_FP64:
        angles_fp64 = (positions * _frequencies(rope, batch, torch.float64)).remainder_(2 * math.pi)
        angles = angles.where(positions < _FIRST_IN_FP64, angles_fp64.float())
    if rope.llama_4_scaling_beta:
        contexts = positions // rope.original_max_position_embeddings
        factor = rope.attention_factor * (1 + rope.llama_4_scaling_beta * contexts.float().log1p())
        return angles.cos() * factor, angles.sin() * factor
    if rope.attention_factor != 1:
        return angles.cos() * rope.attention_factor, angles.sin() * rope.attention_factor
    return angles.cos(), angles.sin()


def _frequencies(rope: Rope, batch: TokenBatch, dtype: torch.dtype) -> Tensor:
    steps = torch.arange(0, rope.columns, 2, dtype=dtype, device=batch.positions.device)
    frequency = 1.0 / rope.rope_theta ** (steps / rope.columns)
    if rope.rope_type == "linear":
        frequency = frequency / rope.factor
    elif rope.rope_type == "llama3":
        # Waves that turn often within the original context stay; slow ones are stretched; between is a blend.
        turns = frequency * (rope.original_max_position_embeddings / (2 * math.pi))
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequency = torch.lerp(frequency / rope.factor, frequency, kept)
    elif rope.rope_type == "yarn":
        frequency = torch.lerp(frequency, frequency / rope.factor, _stretched_share(rope, steps / 2))
    elif rope.rope_type == "longrope":
        short, long = (frequency / _on_device(factors, steps) for factors in (rope.short_factor, rope.long_factor))
        is_long = batch.document_lengths() > rope.original_max_position_embeddings
        frequency = long.where(is_long[:, None, None], short)
    return frequency


def _on_device(values: tuple[float, ...], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)


def _stretched_share(rope: Rope, waves: Tensor) -> Tensor:
    """Return YaRN's blend for each wave.

    It is 0 for waves that turn over `beta_fast` times in the original context, and 1 for those under `beta_slow`.
    """
    first, last = (
        rope.columns / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, rope.columns - 1)
    return ((waves - first) / (last - first or 0.001)).clamp(0, 1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # x: [tokens, heads, head_dim]; cos, sin: [tokens, 1, rotated columns / 2] in fp32
    if (columns := 2 * cos.shape[-1]) < x.shape[-1]:
        return torch.cat((_rotate(x[..., :columns], cos, sin), x[..., columns:]), -1)
    low, high = x.chunk(2, -1)
    if torch.compiler.is_compiling():
        return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(x.dtype)
    out = x * torch.cat((cos, cos), -1)
    out_low, out_high = out.chunk(2, -1)
    out_low.addcmul_(high, sin, value=-1)
    out_high.addcmul_(low, sin)
    return out.to(x.dtype)


ROTATE = Kernel(_rotate)


class Rotate(torch.autograd.Function):
    """Forward: turn each pair of columns by its angle. Backward: turn the gradient by the opposite angle."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.cos = cos
        ctx.sin = sin
        ctx.kernels = kernels
        return kernels.run(ROTATE, x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.kernels.run(ROTATE, grad, ctx.cos, -ctx.sin), None, None, None
