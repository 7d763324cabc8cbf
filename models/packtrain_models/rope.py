"""Rotary position angles."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from packtrain_models.config import Rope


def rope_angles(rope: Rope, head_dim: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [tokens, 1, head_dim / 2] in fp32."""
    steps = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device)
    frequency = 1.0 / rope.rope_theta ** (steps / head_dim)
    if rope.rope_type == "linear":
        frequency = frequency / rope.factor
    elif rope.rope_type == "llama3":
        # Waves that turn often within the original context stay; slow ones are stretched; between is a blend.
        turns = frequency * (rope.original_max_position_embeddings / (2 * math.pi))
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequency = torch.lerp(frequency / rope.factor, frequency, kept)
    elif rope.rope_type == "yarn":
        frequency = torch.lerp(frequency, frequency / rope.factor, _stretched_share(rope, head_dim, steps / 2))
    angles = positions[:, None, None].float() * frequency
    if rope.attention_factor != 1:
        return angles.cos() * rope.attention_factor, angles.sin() * rope.attention_factor
    return angles.cos(), angles.sin()


def _stretched_share(rope: Rope, head_dim: int, waves: Tensor) -> Tensor:
    """YaRN's blend: 0 for waves that turn over `beta_fast` times in the original context, 1 under `beta_slow`."""
    first, last = (
        head_dim / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return ((waves - first) / (last - first or 0.001)).clamp(0, 1)
