"""From the arguments of `plan` to its result."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from packtrain.errors import InputError
from packtrain.layout.gpus import find_gpu, named_gpu
from packtrain.layout.memory import needed_memory
from packtrain.recipe.recipe import Recipe
from packtrain.tools.doctor.examination import examine
from packtrain.tools.plan import layouts
from packtrain.tools.plan.speed_model import Hardware
from packtrain.tools.plan.trace import tracing
from packtrain.trained_model import trained_config

_GPU_TO_TRACE = "H100"  # where none is named and the cluster has none


def plan(
    recipe: Recipe,
    gpu: str | None,
    nodes: int | None,
    per_node: int | None,
    network_gbps: float | None,
    trace: bool = False,
) -> dict[str, Any]:
    config, parallel = trained_config(recipe), recipe.parallel
    hardware = None if gpu else _live_hardware(recipe, network_gbps, cpus_will_do=not trace)
    if hardware:
        hardware = replace(hardware, nodes=nodes or hardware.nodes, per_node=per_node or hardware.per_node)
    else:
        per_node = per_node or 8
        if trace and not nodes:  # enough for the recipe's own layout
            nodes = -(-parallel.pipeline * parallel.replicas[1] // max(per_node // parallel.tensor, 1))
        card = named_gpu(gpu or _GPU_TO_TRACE)
        hardware = Hardware.of_gpus(card, nodes or 1, per_node, recipe.train.precision, network_gbps)
    result = layouts.plan(recipe, config, hardware)
    if trace:
        layout = layouts.own_layout(recipe, config, hardware)
        fullest, micro = layouts.fullest_phase(recipe, config, layout, hardware)
        traced = tracing.trace(fullest, config, layout, micro, hardware.precision, hardware.gpu)
        fits = needed_memory(traced["peak_bytes"], hardware.device) <= hardware.seen_by(layout).memory
        result["trace"] = traced | {"fits": fits}
    return result


def _live_hardware(recipe: Recipe, network_gbps: float | None, cpus_will_do: bool) -> Hardware | None:
    """The commonest kind of node that can hold ranks. None if it has no GPU and the recipe could use one."""
    nodes, precision = (
        [node for node in examine(recipe.train.device).values() if "error" not in node],
        recipe.train.precision,
    )
    kinds = Counter(
        (node["gpus"][0]["name"], node["gpus"][0]["memory"], count)
        for node in nodes
        if (count := int(min(len(node["gpus"]), node.get("ray_gpus", len(node["gpus"])))))
    )
    if kinds:
        (((name, memory, per_node), count),) = kinds.most_common(1)
        if not (gpu := find_gpu(name)):
            raise InputError(f"the cluster's {name} is not a GPU whose figures are known; name its nearest with --gpu")
        return Hardware.of_gpus(replace(gpu, memory=memory / 2**30), count, per_node, precision, network_gbps)
    if not cpus_will_do and recipe.train.device != "cpu":
        return None
    nodes = [node for node in nodes if node.get("ray_cpus", 1) >= 1]
    if recipe.train.device == "cuda" or not nodes:
        raise InputError("the cluster has no node that could run this recipe now; describe some with --gpu and --nodes")
    cores = min(int(min(node["cores"], node.get("ray_cpus", node["cores"]))) for node in nodes)
    flops, memory = (min(node[key] for node in nodes) for key in ("core_flops", "memory_bytes"))
    return Hardware.of_cpus(f"core of {nodes[0]['cpu']}", flops, len(nodes), cores, memory, precision, network_gbps)
