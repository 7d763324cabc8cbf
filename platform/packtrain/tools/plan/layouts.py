"""Every layout that the hardware allows, and which of those that fit is predicted to be fastest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from packtrain.errors import InputError
from packtrain.layout.memory import BYTES_PER_VALUE, RUNTIME, micro_size, needed_memory, rank_memory
from packtrain.layout.ranks import Layout, check_layout
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Memory, Parallel
from packtrain.tools.plan.speed_model import Hardware, iteration_time
from packtrain_models.config import ModelConfig
from packtrain_models.sharding import even_split

MOST_DEVICES = 1 << 20
_MICRO_SIZES = (1, 2, 4, 8, 16, 32)
_MOST_STAGES = 32


def predict(recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, on: Hardware) -> dict[str, Any]:
    memory = rank_memory(recipe, config, layout, micro, on.device, BYTES_PER_VALUE[on.precision])
    time, seq_len, seen = iteration_time(recipe, config, layout, micro, on), recipe.data.seq_len, on.seen_by(layout)
    tokens = recipe.batch.global_size * seq_len
    iterations = recipe.train.iterations or (recipe.train.tokens and -(-recipe.train.tokens // tokens))
    rate = tokens / time.total / layout.world_size
    settings = {
        "parallel.tensor": layout.tp,
        "parallel.pipeline": layout.pp,
        "parallel.data": layout.dp,
        "parallel.zero": recipe.parallel.zero,
        "parallel.sequence": recipe.parallel.sequence,
        "memory.recompute": recipe.memory.recompute,
        "memory.offload": recipe.memory.offload,
        "batch.micro_size": micro,
    }
    return {
        "layout": str(layout),
        "devices": layout.world_size,
        "settings": settings,
        "overrides": [f"{key}={str(value).lower()}" for key, value in settings.items()],
        "fits": needed_memory(memory.total, on.device) <= seen.memory,
        "memory_bytes": vars(memory) | {"runtime": RUNTIME[on.device], "total": memory.total + RUNTIME[on.device]},
        "seconds": vars(time) | {"total": time.total},
        "tokens_per_s": rate * layout.world_size,
        "tokens_per_s_per_device": rate,
        "mfu": rate * config.flops([seq_len], seq_len) / seq_len / seen.peak,
        "seconds_to_finish": iterations and iterations * time.total,  # epochs would need the data to be read
    }


def own_layout(recipe: Recipe, config: ModelConfig, on: Hardware) -> tuple[Layout, int]:
    """The recipe's layout and its micro-batch size, with as many replicas as there is room for, or else its fewest."""
    parallel = recipe.parallel
    check_layout(parallel, config)
    replicas = min(parallel.replicas[1], max(_room(parallel, on), parallel.replicas[0]), recipe.batch.global_size)
    layout = Layout(parallel.tensor, parallel.pipeline, replicas)
    return layout, micro_size(
        recipe, config, layout, on.device, BYTES_PER_VALUE[on.precision], on.seen_by(layout).memory, on.nodes
    )


def _room(parallel: Parallel, on: Hardware) -> int:
    return on.nodes * (on.per_node // parallel.tensor) // parallel.pipeline


def as_written(recipe: Recipe, config: ModelConfig, on: Hardware) -> dict[str, Any] | None:
    """The prediction for the recipe's own layout. None if there is no room for it."""
    layout, micro = own_layout(recipe, config, on)
    if on.device == "cuda" and layout.dp > _room(recipe.parallel, on):
        return None
    return predict(recipe, config, layout, micro, on) if layout.world_size <= 64 * on.nodes * on.per_node else None


def plan(recipe: Recipe, config: ModelConfig, on: Hardware) -> dict[str, Any]:
    """For each layout and ZeRO stage, the fastest of its settings that fit; the fastest first."""
    if (devices := on.nodes * on.per_node) > MOST_DEVICES:
        raise InputError(f"{devices:,} devices are more than the {MOST_DEVICES:,} that can be planned for")
    for offload in (False, True) if on.device == "cuda" else (False,):
        tried = [predict(variant, config, *shape, on) for variant, *shape in _candidates(recipe, config, on, offload)]  # type: ignore[call-arg, arg-type]
        if fitting := [each for each in tried if each["fits"]]:
            break
    else:
        least = min(tried, key=lambda each: each["memory_bytes"]["total"])
        raise InputError(
            f"no layout fits {devices} x {on.name} of {on.memory / 2**30:.0f} GiB: the leanest, {least['layout']}, "
            f"needs {least['memory_bytes']['total'] / 2**30:.0f} GiB a rank; add devices, or lower data.seq_len"
        )
    best: dict[tuple[str, int], dict[str, Any]] = {}
    for each in sorted(fitting, key=lambda each: (each["seconds"]["total"], each["memory_bytes"]["total"])):
        best.setdefault((each["layout"], each["settings"]["parallel.zero"]), each)
    hardware = {key: getattr(on, key) for key in ("name", "device", "nodes", "per_node", "precision", "memory")}
    return {"hardware": hardware, "layouts": list(best.values()), "recipe": as_written(recipe, config, on)}


def _candidates(
    recipe: Recipe, config: ModelConfig, on: Hardware, offload: bool
) -> Iterator[tuple[Recipe, Layout, int]]:
    widest = min(on.per_node, config.num_attention_heads, config.intermediate_size, config.vocab_size)
    for tp in (size for size in range(1, widest + 1) if on.per_node % size == 0):
        groups = on.nodes * on.per_node // tp
        for pp in range(1, min(groups, config.num_hidden_layers, _MOST_STAGES) + 1):
            layout = Layout(tp, pp, min(groups // pp, recipe.batch.global_size))
            if groups % pp > groups // 16:  # it would leave too many devices idle
                continue
            rows = len(even_split(recipe.batch.global_size, layout.dp, 0))
            stages = (1, 2, 3) if pp == 1 and layout.dp > 1 else (1,)
            for zero, sequence, recompute in itertools.product(stages, {False, tp > 1}, ("none", "selective", "full")):
                parallel = Parallel(tensor=tp, pipeline=pp, data=layout.dp, zero=zero, sequence=sequence)  # type: ignore[arg-type]
                memory = Memory(recompute=recompute, offload=offload)  # type: ignore[arg-type]
                variant = recipe.model_copy(update={"parallel": parallel, "memory": memory})
                yield from ((variant, layout, micro) for micro in _MICRO_SIZES if micro <= rows)
