"""How much memory a sampler needs. This module is pure arithmetic."""

from __future__ import annotations

from packtrain_models.config import ModelConfig

_ACTIVATIONS = 16  # times the hidden size, for each token of a prompt in the one layer that is being computed


def weight_bytes(config: ModelConfig, width: int) -> int:
    """Return the bytes of a sampler's weights. It holds them in the training precision, even if the ranks quantise."""
    return width * sum(spec.size for spec in config.parameters.values())


def cache_bytes_for_a_token(config: ModelConfig, width: int) -> int:
    """Return the bytes of a token's keys and values in all layers."""
    attention = (each for layer in config.architecture.layers for each in layer.attention)
    return 2 * width * sum(each.kv_heads * each.head_dim for each in attention)


def bytes_for_a_token(config: ModelConfig, width: int) -> int:
    """Return the bytes that each token of a batch takes while Transformers generates."""
    return cache_bytes_for_a_token(config, width) + _ACTIVATIONS * width * config.hidden_size
