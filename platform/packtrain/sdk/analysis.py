"""What `compare`, `report`, `plan` and `doctor` do, from their arguments to their results."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from packtrain.analysis import compare as comparing
from packtrain.analysis import plan as planning
from packtrain.analysis.diagnosis import diagnose
from packtrain.analysis.measured import measure_log, measure_run
from packtrain.analysis.speed_model import Hardware
from packtrain.analysis.trace import tracing
from packtrain.cluster.examination import examine
from packtrain.errors import InputError
from packtrain.metrics.gpus import find_gpu, named_gpu
from packtrain.recipe.memory import needed_memory
from packtrain.recipe.model_files import model_config
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Model
from packtrain.runs.folder import RunFolder
from packtrain.sdk.run import Run
from packtrain.storage import Place
from packtrain_models.presets import PRESETS

_GPU_TO_TRACE = "H100"  # where none is named and the cluster has none


def short_names(places: Sequence[Place]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [place.path.split("/") for place in places]
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(each[-depth:]) for each in parts])) == len(places):
            return names
    return [f"{place.name} ({number})" for number, place in enumerate(places, 1)]


def compare(
    targets: Sequence[str], model: str | None, gpu: str | None, devices: Sequence[int], seq_len: Sequence[int]
) -> dict[str, Any]:
    if len(targets) < 2:
        raise InputError("compare needs two or more run folders or logs; for one run, use `packtrain report`")
    places = [Place.of(target) for target in targets]
    places = [
        Place(place.path.rpartition("/")[0], place.query) if place.name == "metrics.jsonl" else place
        for place in places
    ]
    for place in places:
        if not place.is_dir() and place.size() is None:
            raise InputError(f"{place} does not exist; give a run folder or a log file")
    logs = [number for number, place in enumerate(places) if not place.is_dir()]

    def for_each_log(flag: str, values: Sequence[int]) -> dict[int, int]:
        if len(values) not in (0, 1, len(logs)):
            raise InputError(
                f"{flag} is given {len(values)} times for {len(logs)} logs; give it once, or once for each"
            )
        return dict(zip(logs, list(values) * len(logs), strict=False))

    counts, lengths, card = (
        for_each_log("--devices", devices),
        for_each_log("--seq-len", seq_len),
        gpu and named_gpu(gpu),
    )
    is_preset = model and (model in PRESETS or ("/" not in model and not os.path.isdir(model)))
    config = model_config(Model(preset=model) if is_preset else Model(source=model)) if model else None
    runs = [
        measure_log(name, place, counts.get(number), lengths.get(number))
        if number in logs
        else measure_run(name, RunFolder(Place.of(Run(str(place)).dir)))
        for number, (name, place) in enumerate(zip(short_names(places), places, strict=True))
    ]
    return comparing.compare(runs, config, card or None)


def report(targets: Sequence[str], out: str) -> str:
    from packtrain.analysis.report import page

    places, target = [Place.of(Run(each).dir) for each in targets], Place.of(out)
    if target.is_dir() or not target.name.endswith((".html", ".htm")):
        raise InputError(f"--out {out} must name an .html file")
    html = page({name: RunFolder(place) for name, place in zip(short_names(places), places, strict=True)})
    try:
        target.write(html.encode(errors="replace"), durable=False)
    except OSError as error:
        raise InputError(f"{target} cannot be written ({error.strerror or error}); name another with --out") from None
    return str(target)


def plan(
    recipe: Recipe,
    gpu: str | None,
    nodes: int | None,
    per_node: int | None,
    network_gbps: float | None,
    trace: bool = False,
) -> dict[str, Any]:
    config, parallel = model_config(recipe.model), recipe.parallel
    hardware = None if gpu else _live_hardware(recipe, network_gbps, cpus_will_do=not trace)
    if hardware:
        hardware = replace(hardware, nodes=nodes or hardware.nodes, per_node=per_node or hardware.per_node)
    else:
        per_node = per_node or 8
        if trace and not nodes:  # enough for the recipe's own layout
            nodes = -(-parallel.pipeline * parallel.replicas[1] // max(per_node // parallel.tensor, 1))
        card = named_gpu(gpu or _GPU_TO_TRACE)
        hardware = Hardware.of_gpus(card, nodes or 1, per_node, recipe.train.precision, network_gbps)
    result = planning.plan(recipe, config, hardware)
    if trace:
        layout, micro = planning.own_layout(recipe, config, hardware)
        traced = tracing.trace(recipe, config, layout, micro, hardware.precision, hardware.gpu)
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


def doctor(storage: str | None) -> dict[str, Any]:
    nodes = examine(deep=True, shared=Place.of(storage) if storage else None)
    return {"nodes": nodes, "findings": [vars(finding) for finding in diagnose(nodes)]}
