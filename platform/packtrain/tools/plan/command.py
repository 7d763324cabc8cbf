"""From the arguments of `plan` to its result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from packtrain.errors import InputError
from packtrain.layout.exact_layouts import with_exact_tensor
from packtrain.layout.gpus import described_gpu, find_gpu, weakest_of
from packtrain.layout.lessons import Lessons
from packtrain.layout.memory import needed_memory
from packtrain.layout.ranks import Layout
from packtrain.layout.speed_model import Hardware
from packtrain.model.files import model_config
from packtrain.model.trained import trained_config
from packtrain.recipe.recipe import Recipe
from packtrain.runs.lessons import read_lessons
from packtrain.tools.gpu_names import one_gpu
from packtrain.tools.plan import advice, layouts, lengths, restarts, samplers, sizes
from packtrain.tools.plan.teacher import plan_the_teacher, resident_teacher
from packtrain.tools.plan.trace import tracing
from packtrain_models.config import ModelConfig

_GPU_TO_TRACE = "H100"  # where none is named and the cluster has none
_WORTH_TRACING = 0.9  # the share of a card above which the best layout is traced too


def plan(
    recipe: Recipe,
    gpu: str | None,
    nodes: int | None,
    per_node: int | None,
    network_gbps: float | None,
    trace: bool = False,
    host_memory_gib: float | None = None,
    longest: bool = False,
    report_progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Rank the layouts that fit the recipe on the named hardware, or on the live cluster.

    A recipe with `parallel.devices` gets the layout that its run would choose at each size instead.
    Where phases change the layout, this is the plan of the first one, and its `later` has those of the others.
    """
    if (stated := model_config(recipe.model)).implementation != "native":
        report_progress(f"checking a shrunk copy of {stated.model_type} beside Transformers")
    config = trained_config(recipe)
    if any(phase.parallel.devices for phase in recipe.by_phase().values()):
        recipe = with_exact_tensor(recipe, config)
    is_capped = nodes is not None  # otherwise a range of devices is planned whole
    report_progress("measuring the model's layers, and ranking the layouts")
    hardware = None if gpu else _live_hardware(recipe, network_gbps, cpus_will_do=not trace)
    if hardware:
        hardware = replace(hardware, nodes=nodes or hardware.nodes, per_node=per_node or hardware.per_node)
    else:
        per_node = per_node or 8
        if trace and not nodes:  # enough for the recipe's own layout
            phase_layouts = (Layout.of(each.parallel, each.parallel.replicas[1]) for each in recipe.by_phase().values())
            nodes = max(-(-layout.groups // max(per_node // layout.tensor, 1)) for layout in phase_layouts)
        card = weakest_of([one_gpu(name) for name in (gpu or _GPU_TO_TRACE).strip(", ").split(",")])
        hardware = Hardware.of_gpus(card, nodes or 1, per_node, recipe.train.precision, network_gbps)
    if host_memory_gib:
        hardware = replace(hardware, host_memory=int(host_memory_gib * 2**30))
    whole = hardware
    is_sized_for_the_ranks = trace and not is_capped
    hardware = hardware if is_sized_for_the_ranks else samplers.left_for_the_ranks(recipe, hardware)
    if longest:
        recipe = _with_replicas(recipe)
        seq_len = lengths.longest_sample(recipe, config, hardware)
        return _plan(lengths.at_length(recipe, seq_len), config, hardware, trace, as_the_best=True) | {
            "longest": seq_len
        }
    lessons = read_lessons(recipe.origin) if recipe.origin else Lessons()
    student = sizes.SizedPlan(recipe, hardware)
    plans: list[dict[str, Any]] = []
    for start, layout_recipe in restarts.by_layout(recipe).items():
        try:
            parallel = layout_recipe.parallel
            if parallel.devices and not (is_capped and hardware.nodes * hardware.per_node < parallel.device_range[0]):
                resident = resident_teacher(recipe, config)
                found, fitting = sizes.plan_sizes(layout_recipe, config, hardware, lessons, resident, is_capped)
                smallest = fitting[0]
                found["hardware"] = _described(fitting[-1].hardware)
                found |= {"trace": trace_recipe(smallest.recipe, config, smallest.hardware)} if trace else {}
                if start == 1:
                    chosen = {"parallel": smallest.recipe.parallel, "memory": smallest.recipe.memory}
                    at_first = recipe.with_layout_of(1).model_copy(update=chosen)
                    student = smallest._replace(recipe=at_first)
            else:
                found = _plan(_with_replicas(layout_recipe), config, hardware, trace)
        except InputError as error:
            raise InputError(f"in the phase from iteration {start}, {error}" if start > 1 else str(error)) from None
        for each in (*found["layouts"], *(size for size in found.get("sizes", ()) if size["fits"])):
            each["overrides"] = restarts.in_its_phase(recipe, start, each["overrides"])
        plans.append(found | {"start": start})
    teacher = plan_the_teacher(student.recipe, config, student.hardware)
    if recipe.has_samplers:
        is_shared = recipe.sampler.shared or (hardware == whole and not is_sized_for_the_ranks)
        layout = plans[0]["recipe"] or plans[0]["layouts"][0]
        plans[0]["samplers"] = samplers.plan_the_samplers(recipe, config, hardware, layout, is_shared)
    return plans[0] | {"later": plans[1:]} | ({"teacher": teacher} if teacher else {})


def _plan(
    recipe: Recipe, config: ModelConfig, hardware: Hardware, trace: bool, as_the_best: bool = False
) -> dict[str, Any]:
    """Plan a recipe that has one layout throughout. With `as_the_best`, the best layout replaces the recipe's."""
    fitting = layouts.fitting_layouts(recipe, config, hardware)
    if as_the_best and fitting:
        for each in fitting:
            each["overrides"].append(f"data.seq_len={recipe.data.seq_len}")
        recipe = recipe.override(fitting[0]["overrides"])
    result: dict[str, Any] = {
        "hardware": _described(hardware),
        "layouts": fitting,
        "recipe": layouts.as_written(recipe, config, hardware),
        "largest_batch": recipe.largest_batch,
    }
    if trace and fitting:
        result["trace"] = recipe_trace = trace_recipe(recipe, config, hardware)
        # The estimate's margin should make this needless, but where there is a trace, it has the last word.
        while fitting and _is_close(fitting[0], hardware):
            is_as_written = result["recipe"] and fitting[0]["settings"] == result["recipe"]["settings"]
            if (
                recipe_trace
                if is_as_written
                else trace_recipe(recipe.override(fitting[0]["overrides"]), config, hardware)
            )["fits"]:
                break
            del fitting[0]
    if not fitting:
        raise advice.nothing_fits(recipe, config, hardware)
    return result


def _with_replicas(recipe: Recipe) -> Recipe:
    """Return the recipe with any range of devices as one of replicas, so that all layouts can be ranked for it."""
    if recipe.parallel.devices is None:
        return recipe
    return recipe.override(
        {"parallel.data": [min(size, recipe.most_useful_replicas) for size in recipe.parallel.replicas]}
    )


def _described(hardware: Hardware) -> dict[str, Any]:
    keys = ("name", "device", "nodes", "per_node", "precision", "memory", "host_memory")
    return {key: getattr(hardware, key) for key in keys}


def trace_recipe(recipe: Recipe, config: ModelConfig, on: Hardware, every_rank: bool = False) -> dict[str, Any]:
    """Trace the recipe at its layout with the fewest replicas, in the phase that needs the most memory."""
    recipe = sizes.at_its_smallest(recipe, config, on)
    layout = replace(layouts.recipe_layout(recipe, config, on), data=recipe.parallel.replicas[0])
    fullest, micro, deferred = layouts.fullest_phase(recipe, config, layout, on)
    traced = tracing.trace(
        fullest, config, layout, micro, on.precision, on.gpu, deferred=deferred, every_rank=every_rank
    )
    return traced | {"fits": needed_memory(traced["peak_bytes"], on.device) <= on.seen_by(layout).memory}


def _is_close(prediction: dict[str, Any], on: Hardware) -> bool:
    return max(phase["needed_bytes"] for phase in prediction["phases"]) > _WORTH_TRACING * on.memory


def _live_hardware(recipe: Recipe, network_gbps: float | None, cpus_will_do: bool) -> Hardware | None:
    """Describe the live cluster by its commonest size of node that can hold ranks, with its weakest card.

    None if it has no GPU and the recipe could use one.
    """
    from packtrain.tools.doctor.examination import examine  # it imports Ray, which a named GPU has no need of

    nodes = [node for node in examine(recipe.train.device).values() if "error" not in node]
    precision = recipe.train.precision
    kinds = Counter(
        (node["gpus"][0]["name"], node["gpus"][0]["memory"], count)
        for node in nodes
        if (count := int(min(len(node["gpus"]), node.get("ray_gpus", len(node["gpus"])))))
    )
    if kinds:
        per_node = Counter(size for (_, _, size), count in kinds.items() for _ in range(count)).most_common(1)[0][0]
        cards = []
        for name, memory, _ in kinds:
            if not (gpu := find_gpu(name)) and recipe.parallel.devices:  # the run would go by its generation too
                card = next(node["gpus"][0] for node in nodes if node["gpus"] and node["gpus"][0]["name"] == name)
                gpu = described_gpu(name, memory, card["capability"][0])
            if not gpu:
                raise InputError(
                    f"the cluster's {name} is not a GPU whose figures are known; name its nearest with --gpu"
                )
            cards.append(replace(gpu, memory=memory / 2**30))
        count = sum(count for (_, _, size), count in kinds.items() if size == per_node)
        hardware = Hardware.of_gpus(weakest_of(cards), count, per_node, precision, network_gbps)
        return replace(hardware, host_memory=min(node["memory_bytes"] for node in nodes if node["gpus"]))
    if not cpus_will_do and recipe.train.device != "cpu":
        return None
    nodes = [node for node in nodes if node.get("ray_cpus", 1) >= 1]
    if recipe.train.device == "cuda" or not nodes:
        raise InputError("the cluster has no node that could run this recipe now; describe some with --gpu and --nodes")
    cores = min(int(min(node["cores"], node.get("ray_cpus", node["cores"]))) for node in nodes)
    flops, memory = (min(node[key] for node in nodes) for key in ("core_flops", "memory_bytes"))
    return Hardware.of_cpus(f"core of {nodes[0]['cpu']}", flops, len(nodes), cores, memory, precision, network_gbps)
