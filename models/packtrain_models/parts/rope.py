"""The rotary embedding."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rope:
    """Describes a rotary position embedding. The settings have the names that Transformers gives them."""

    columns: int  # how many of each head's columns are rotated
    rope_theta: float = 10000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    attention_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()  # for the documents that are longer than the original context
    llama_4_scaling_beta: float = 0.0  # for queries: they grow with each multiple of the original context
