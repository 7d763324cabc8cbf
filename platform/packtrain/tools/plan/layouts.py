"""Every layout that the hardware allows, and which of those that fit is predicted to be fastest."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from packtrain.errors import InputError
from packtrain.layout.candidates import SearchSpace
from packtrain.layout.choice import Candidate
from packtrain.layout.exact_layouts import keeps_the_bits
from packtrain.layout.host_memory import host_memory
from packtrain.layout.memory import (
    BYTES_PER_VALUE,
    least_state_bytes,
    micro_size,
    most_deferred,
    needed_memory,
    rank_memory,
    surely_needed,
    useful_deferred,
)
from packtrain.layout.ranks import Layout, check_layout
from packtrain.layout.speed_model import Hardware, iteration_time
from packtrain.recipe.layout import Parallel
from packtrain.recipe.length import run_lengths
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS
from packtrain.tools.plan.ranges import AtASize, Prediction, elasticity_rank, with_a_range, with_its_smallest_size
from packtrain_models.config import ModelConfig
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.placement import even_split
from packtrain_models.routing import IMBALANCE

MOST_DEVICES = 1 << 20
_MICRO_SIZES = (1, 2, 4, 8, 16, 32)


class _NeedsTheData(Exception):
    pass


def _no_data(_: Recipe) -> int:
    raise _NeedsTheData


def reached_phases(recipe: Recipe) -> tuple[dict[int, Recipe], int | None]:
    """Return the phases that the run reaches, and its length. If that is in epochs or not stated, all phases count."""
    phases = dict(recipe.by_phase())
    try:
        lengths = run_lengths(phases, _no_data)
    except _NeedsTheData:
        return phases, None
    length = lengths[max(lengths)]
    return {start: phases[start] for start in lengths}, None if length == ENDLESS else length


def predict(
    phases: dict[int, Recipe], iterations: int | None, config: ModelConfig, layout: Layout, on: Hardware
) -> dict[str, Any]:
    """Predict a layout's memory and speed in the first phase. `fits` and the time to finish count all phases."""
    each = {start: _predict_phase(recipe, config, layout, on) for start, recipe in phases.items()}
    shown = ("fits", "memory_bytes", "needed_bytes", "tokens_per_s", "deferred_micro_batches")
    listed = [{"start": start, **{key: phase[key] for key in shown}} for start, phase in each.items()]
    on_devices = all(phase["needed_bytes"] <= on.seen_by(layout).memory for phase in listed)
    host = None
    on_hosts = True
    if on.device == "cuda":  # a CPU rank's memory is its node's
        ranks = min(on.per_node // layout.tensor * layout.tensor, layout.world_size)
        width = BYTES_PER_VALUE[on.precision]
        by_phase = (
            host_memory(phases[start], config, layout, ranks, phase["settings"]["batch.micro_size"], width)
            for start, phase in each.items()
        )
        memory = max(by_phase, key=lambda needs: needs.required)
        host = vars(memory) | {"required": memory.required, "with_snapshots": memory.with_snapshots}
        on_hosts = on.host_memory is None or memory.required <= on.host_memory
    return each[1] | {
        "fits": on_hosts and all(phase["fits"] for phase in listed),
        "surely_fits_the_devices": on_devices,
        "recommendable": on_hosts and on_devices,
        "host_bytes": host,
        "seconds_to_finish": _seconds_to_finish(
            {start: phase["seconds"]["total"] for start, phase in each.items()}, iterations
        ),
        "phases": listed,
    }


def _seconds_to_finish(seconds: Mapping[int, float], iterations: int | None) -> float | None:
    """Add up a run's time from that of one iteration in each phase, or return None if its length is not known."""
    counts = (b - a for a, b in itertools.pairwise([*seconds, (iterations or 0) + 1]))
    return iterations and sum(count * each for count, each in zip(counts, seconds.values(), strict=True))


def _micro_size(recipe: Recipe, config: ModelConfig, layout: Layout, on: Hardware) -> int:
    width = BYTES_PER_VALUE[on.precision]
    memory = on.seen_by(layout).memory
    return micro_size(recipe, config, layout, on.device, width, memory, on.nodes, capability=on.capability)


def _predict_phase(recipe: Recipe, config: ModelConfig, layout: Layout, on: Hardware) -> dict[str, Any]:
    micro = _micro_size(recipe, config, layout, on)
    seen = on.seen_by(layout)
    width = BYTES_PER_VALUE[on.precision]
    seq_len = recipe.data.seq_len
    deferred = most_deferred(recipe, config, layout, micro, on.device, width, seen.memory, capability=on.capability)
    memory = rank_memory(recipe, config, layout, micro, on.device, width, deferred, capability=on.capability)
    time = iteration_time(recipe, config, layout, micro, on, deferred)
    runtime = DEVICES[on.device].runtime_bytes
    tokens = recipe.batch.global_size * seq_len
    rate = tokens / time.total / layout.world_size
    settings = settings_of(Candidate.as_stated(recipe, layout, micro), config)
    return {
        "layout": str(layout),
        "devices": layout.world_size,
        "settings": settings,
        "overrides": as_overrides(settings),
        "fits": needed_memory(memory.total, on.device) <= seen.memory,
        "memory_bytes": vars(memory) | {"runtime": runtime, "total": memory.total + runtime},
        "needed_bytes": surely_needed(memory.total, on.device),
        "deferred_micro_batches": deferred,
        "expert_imbalance": IMBALANCE if layout.expert > 1 else None,
        "seconds": vars(time) | {"total": time.total},
        "tokens_per_s": rate * layout.world_size,
        "tokens_per_s_per_device": rate,
        "mfu": rate * config.flops([seq_len], seq_len) / seq_len / seen.peak,
    }


def settings_of(candidate: Candidate, config: ModelConfig) -> dict[str, Any]:
    """Return a layout and its settings under their recipe keys."""
    return {
        **{f"parallel.{axis}": size for axis, size in candidate.layout.items() if axis != "expert" or config.routers},
        "parallel.zero": candidate.zero,
        "parallel.sequence": candidate.sequence,
        "memory.recompute": "full" if candidate.offload_activations else candidate.recompute,
        "memory.offload": candidate.offload,
        "memory.offload_activations": candidate.offload_activations,
        "batch.micro_size": candidate.micro_size,
    }


def as_overrides(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in settings.items()]


def recipe_layout(recipe: Recipe, config: ModelConfig, on: Hardware) -> Layout:
    """Return the recipe's layout with as many replicas as there is room for, or else with its fewest."""
    parallel = recipe.parallel
    check_layout(parallel, config)
    replicas = min(parallel.replicas[1], max(_room(parallel, on), parallel.replicas[0]), recipe.most_useful_replicas)
    return Layout.of(parallel, replicas)


def fullest_phase(recipe: Recipe, config: ModelConfig, layout: Layout, on: Hardware) -> tuple[Recipe, int, int]:
    """Return the recipe of the phase that needs the most memory, its micro-batch size and its `most_deferred`."""
    phases = ((each, _predict_phase(each, config, layout, on)) for each in reached_phases(recipe)[0].values())
    fullest, prediction = max(phases, key=lambda pair: pair[1]["needed_bytes"])
    return fullest, prediction["settings"]["batch.micro_size"], prediction["deferred_micro_batches"]


def _room(parallel: Parallel, on: Hardware) -> int:
    replicas = on.nodes * (on.per_node // parallel.tensor) // (parallel.context * parallel.pipeline)
    return replicas - replicas % parallel.expert


def as_written(recipe: Recipe, config: ModelConfig, on: Hardware) -> dict[str, Any] | None:
    """Return the prediction for the recipe's own layout, or None if there is no room for it."""
    layout = recipe_layout(recipe, config, on)
    if on.device == "cuda" and layout.data > _room(recipe.parallel, on):
        return None
    if layout.world_size > 64 * on.nodes * on.per_node:
        return None
    at_a_size = functools.partial(_at_a_size, *reached_phases(recipe), config, layout, on)
    return with_its_smallest_size(at_a_size(layout.data), at_a_size, recipe.parallel, layout)


def _at_a_size(
    phases: dict[int, Recipe], iterations: int | None, config: ModelConfig, layout: Layout, on: Hardware, replicas: int
) -> dict[str, Any]:
    return predict(phases, iterations, config, replace(layout, data=replicas), on)


def fitting_layouts(recipe: Recipe, config: ModelConfig, on: Hardware) -> list[dict[str, Any]]:
    """Return, for each layout and ZeRO stage, the fastest of its settings that surely fit. The fastest come first.

    For an elastic recipe, those that can shrink as far as it asks come before all others.
    """
    if (devices := on.nodes * on.per_node) > MOST_DEVICES:
        raise InputError(f"{devices:,} devices are more than the {MOST_DEVICES:,} that can be planned for")
    phases, iterations = reached_phases(recipe)
    best: dict[tuple[Layout, int], dict[str, Any]] = {}
    for offload in _offload_settings(on):
        by_key: dict[tuple[Layout, int], list[list[dict[int, Recipe]]]] = defaultdict(list)
        for layout, by_micro_size in _candidates(phases, config, on, offload):
            variants = list(by_micro_size)
            by_key[layout, variants[0][1].parallel.zero].append(variants)
        for key, settings in by_key.items():
            for prediction, at_a_size in _fitting_by_cost(settings, iterations, config, key[0], on):
                ranged = with_a_range(prediction, at_a_size, recipe, key[0])
                best[key] = min(best.get(key, ranged), ranged, key=elasticity_rank)
                if not elasticity_rank(best[key]):  # otherwise slower settings may shrink further
                    break
        if not all(map(elasticity_rank, best.values())):
            break
    return sorted(best.values(), key=lambda each: (elasticity_rank(each), _cost(each)))


def _fitting_by_cost(
    settings: Sequence[Sequence[dict[int, Recipe]]],
    iterations: int | None,
    config: ModelConfig,
    layout: Layout,
    on: Hardware,
) -> Iterator[tuple[Prediction, AtASize]]:
    """Yield those of a layout's settings that surely fit, the fastest first. Each comes at rising micro-batch sizes.

    The memory takes far longer to estimate than the time. So each variant waits in a queue under the least time that
    it can take, and its memory is estimated only when no faster one is left.
    """

    @functools.cache
    def if_it_fits(number: int, size: int) -> Prediction | None:
        if size and not if_it_fits(number, size - 1):
            return None  # a larger micro-batch fits no better
        prediction = predict(settings[number][size], iterations, config, layout, on)
        return prediction if prediction["recommendable"] else None

    queue = [
        (_least_seconds(variant, iterations, config, layout, on), -math.inf, number, size)
        for number, variants in enumerate(settings)
        if _has_room_for_the_state(variants[0][1], config, layout, on)
        for size, variant in enumerate(variants)
    ]
    heapq.heapify(queue)
    while queue:
        _, memory, number, size = heapq.heappop(queue)
        if not (prediction := if_it_fits(number, size)):
            continue
        if memory == -math.inf:
            heapq.heappush(queue, (*_cost(prediction), number, size))
        else:
            yield prediction, functools.partial(_at_a_size, settings[number][size], iterations, config, layout, on)


def _has_room_for_the_state(recipe: Recipe, config: ModelConfig, layout: Layout, on: Hardware) -> bool:
    least = least_state_bytes(recipe, config, layout, on.device, BYTES_PER_VALUE[on.precision])
    return least <= on.seen_by(layout).memory


def _least_seconds(
    phases: dict[int, Recipe], iterations: int | None, config: ModelConfig, layout: Layout, on: Hardware
) -> float:
    """Return a lower bound on the time in `_cost`, which holds if there is memory to defer all weight gradients."""
    seconds = {}
    for start, recipe in phases.items():
        micro = _micro_size(recipe, config, layout, on)
        seconds[start] = iteration_time(
            recipe, config, layout, micro, on, useful_deferred(recipe, config, layout, micro, on.device)
        ).total
    return _seconds_to_finish(seconds, iterations) or seconds[1]


def leanest_layouts(recipe: Recipe, config: ModelConfig, on: Hardware) -> Iterator[dict[str, Any]]:
    """Predict each layout with the settings that take the least memory, whether it fits or not."""
    phases, iterations = reached_phases(recipe)
    return (
        predict(variant, iterations, config, layout, on)
        for offload in _offload_settings(on)
        for layout, (variant,) in _candidates(phases, config, on, offload, only_the_leanest=True)
    )


def any_fits(recipe: Recipe, config: ModelConfig, on: Hardware) -> bool:
    return any(each["recommendable"] for each in leanest_layouts(recipe, config, on))


def _offload_settings(on: Hardware) -> tuple[bool, ...]:
    return (False, True) if on.device == "cuda" else (False,)


def _cost(prediction: dict[str, Any]) -> tuple[float, float]:
    return prediction["seconds_to_finish"] or prediction["seconds"]["total"], prediction["memory_bytes"]["total"]


def _candidates(
    phases: dict[int, Recipe],
    config: ModelConfig,
    on: Hardware,
    offload: bool,
    only_the_leanest: bool = False,
) -> Iterator[tuple[Layout, Iterator[dict[int, Recipe]]]]:
    """Yield each layout with each of its settings, at rising micro-batch sizes. A phase that states a size keeps it."""
    first = phases[1]
    device = DEVICES[on.device]
    largest_batch = max(each.batch.global_size for each in phases.values())
    longest = max(each.data.seq_len for each in phases.values())
    fixed: dict[str, Any] = {"memory.offload": offload} | ({"memory.recompute": "full"} if only_the_leanest else {})
    if not offload and longest < device.tile_tokens:  # for short samples, it is a last resort
        fixed["memory.offload_activations"] = False

    def is_wanted(layout: Layout) -> bool:
        is_bound = first.train.exact_tensor is not None  # otherwise the run's bits are still to be settled
        return _fills(layout, on) and (not is_bound or keeps_the_bits(first, config, layout))

    space = SearchSpace([config], on.device, longest, fixed, is_wanted)
    for layout in space.widest_layouts(on.as_devices(), on.nodes * on.per_node, largest_batch):
        rows = 1 if only_the_leanest else len(even_split(first.batch.global_size, layout.data, 0))
        is_long = longest > layout.context * device.longest_untiled  # a second sample then gains nothing
        sizes = [size for size in _MICRO_SIZES if size <= (1 if is_long else rows)]
        for candidate in space.all_settings(layout):
            yield layout, map(functools.partial(_variant, phases, candidate.sections(first)), sizes)


def _fills(layout: Layout, on: Hardware) -> bool:
    """Return whether replicas of this shape can use nearly all devices. The ranking lists no others."""
    groups, rest = divmod(on.nodes * on.per_node, layout.tensor * layout.context)
    replicas, idle = divmod(groups, layout.pipeline)
    return not (on.per_node % layout.tensor or rest or replicas % layout.expert) and idle <= groups // 16


def _variant(phases: dict[int, Recipe], sections: dict[str, Any], micro_size: int) -> dict[int, Recipe]:
    def changed(recipe: Recipe) -> Recipe:
        size = micro_size if recipe.batch.micro_size == phases[1].batch.micro_size else recipe.batch.micro_size
        return recipe.model_copy(update=sections | {"batch": recipe.batch.model_copy(update={"micro_size": size})})

    return {start: changed(recipe) for start, recipe in phases.items()}
