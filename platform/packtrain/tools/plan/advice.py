"""What to change when no layout fits. Each remedy is planned before it is named, so it is one that works."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from packtrain.errors import InputError
from packtrain.layout.speed_model import Hardware
from packtrain.model.trained import trained_config
from packtrain.recipe.recipe import Recipe
from packtrain.tools.plan.layouts import MOST_DEVICES, any_fits, leanest_layouts
from packtrain_models.config import ModelConfig

_GIB = 2**30
_SHORTEST_SAMPLE = 512
_MOST_DOUBLINGS = 8  # of the devices


def nothing_fits(recipe: Recipe, config: ModelConfig, on: Hardware) -> InputError:
    tried = list(leanest_layouts(recipe, config, on))
    hardware = f"{on.nodes * on.per_node} x {on.name} of {on.memory / _GIB:.0f} GiB"
    remedies = list(_remedies(recipe, config, on))
    if on_devices := [each for each in tried if each["surely_fits_the_devices"]]:
        least = min(on_devices, key=lambda each: each["host_bytes"]["required"])
        needed = least["host_bytes"]["required"] / _GIB
        key = "memory.offload" if least["settings"]["memory.offload"] else "memory.offload_activations"
        problem = f"only {key} fits them, and it needs {needed:,.0f} GiB of host memory on a node"
        problem += f", where there are {(on.host_memory or 0) / _GIB:,.0f}"
        remedies.insert(0, f"nodes with {needed:,.0f} GiB of host memory")
    else:
        fullest = {id(each): max(each["phases"], key=lambda phase: phase["needed_bytes"]) for each in tried}
        least = min(tried, key=lambda each: fullest[id(each)]["needed_bytes"])
        start = fullest[id(least)]["start"]
        needed = fullest[id(least)]["needed_bytes"] / _GIB
        problem = f"the leanest, {least['layout']}, needs {needed:.0f} GiB a rank"
        problem += f" in the phase from iteration {start}" if start > 1 else ""
        problem += ", with room for the runtime and the estimate's error"
    advice = f"It fits with {', or with '.join(remedies)}" if remedies else "Use devices with more memory"
    return InputError(f"no layout fits {hardware}: {problem}. {advice}")


def _remedies(recipe: Recipe, config: ModelConfig, on: Hardware) -> Iterator[str]:
    larger = on
    for _ in range(_MOST_DOUBLINGS):
        if larger.device == "cuda" and larger.nodes == 1 and larger.per_node < 8:
            larger = replace(larger, per_node=min(2 * larger.per_node, 8))
        else:
            larger = replace(larger, nodes=2 * larger.nodes)
        if larger.nodes * larger.per_node <= MOST_DEVICES and any_fits(recipe, config, larger):
            yield f"{larger.nodes * larger.per_node} such devices, {larger.per_node} a node"
            break
    if not any("data.seq_len" in phase.set for phase in recipe.phases):
        length = recipe.data.seq_len
        while (length := length // 2) >= _SHORTEST_SAMPLE:
            if any_fits(recipe.override({"data.seq_len": length}), config, on):
                yield f"data.seq_len={length}"
                break
    if recipe.model.source or recipe.lora:  # LoRA on random weights would fit, and learn nothing
        lora = {} if recipe.lora else {"lora": "true", "model.freeze": "[]"}
        for changes in (lora, lora | ({} if config.quantization else {"model.quantize": "nf4"})):
            overrides = [f"{key}={value}" for key, value in changes.items()]
            leaner = recipe.override(overrides)
            fitting = (each for each in leanest_layouts(leaner, trained_config(leaner), on) if each["recommendable"])
            if overrides and (found := next(fitting, None)):
                offloads = [key for key in ("memory.offload", "memory.offload_activations") if found["settings"][key]]
                named = [each for each in overrides if each != "model.freeze=[]" or recipe.model.freeze]
                yield " ".join([*named, *(f"{key}=true" for key in offloads)])
                break
