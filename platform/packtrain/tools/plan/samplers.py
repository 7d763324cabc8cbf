"""What a run's samplers take of the hardware: their devices, and the memory that their weights and KV cache have."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from packtrain.layout.memory import BYTES_PER_VALUE
from packtrain.layout.speed_model import Hardware
from packtrain.recipe.recipe import Recipe
from packtrain.sampling.memory import cache_bytes_for_a_token, weight_bytes
from packtrain_models.config import ModelConfig

_USABLE_SHARE = 0.9  # of the free memory; the rest is for an engine's activations


def left_for_the_ranks(recipe: Recipe, hardware: Hardware) -> Hardware:
    """Take the devices of the fewest samplers out of the hardware, unless they share or the ranks need all of them.

    A plan knows nodes of one size only, so out of several nodes it takes whole ones.
    """
    if not recipe.has_samplers or recipe.sampler.shared:
        return hardware
    count, tensor = recipe.sampler.replica_range[0], recipe.sampler.tensor
    if hardware.nodes == 1:
        rest = replace(hardware, per_node=hardware.per_node - count * tensor)
    else:
        rest = replace(hardware, nodes=hardware.nodes - -(-count // max(hardware.per_node // tensor, 1)))
    return rest if rest.nodes * rest.per_node >= recipe.parallel.device_range[0] else hardware


def plan_the_samplers(
    recipe: Recipe, config: ModelConfig, hardware: Hardware, layout: dict[str, Any], is_shared: bool
) -> dict[str, Any]:
    """Describe one sampler's memory. `layout` is the prediction for the ranks, beside which a shared one lies."""
    settings = recipe.sampler
    width = BYTES_PER_VALUE[hardware.precision]
    parts = layout.get("memory_bytes", {})
    # Between steps a rank keeps all but its activations. A prediction without parts counts whole.
    kept = sum(size for name, size in parts.items() if name not in ("activations", "total")) or layout["needed_bytes"]
    free = (hardware.memory - kept * is_shared) * settings.tensor
    weights = weight_bytes(config, width)
    for_the_cache = max(int(_USABLE_SHARE * free) - weights, 0)
    cached_tokens = for_the_cache // max(cache_bytes_for_a_token(config, width), 1)
    return {
        "replicas": list(settings.replica_range),
        "tensor": settings.tensor,
        "shared": is_shared,
        "weight_bytes": weights,
        "update_bytes": sum(
            spec.size * (4 if recipe.lora else width) for spec in config.parameters.values() if spec.trains
        ),
        "cache_bytes": for_the_cache,
        "rollouts_at_once": cached_tokens // recipe.data.seq_len,
        "fits": cached_tokens >= recipe.data.seq_len,
    }
