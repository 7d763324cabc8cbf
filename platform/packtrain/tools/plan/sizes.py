"""Plans a recipe with `parallel.devices`: the layout that its run would choose at each size in the range."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from packtrain.errors import InputError
from packtrain.layout.choosing import Devices, LayoutChoice, LayoutChooser, Lessons
from packtrain.layout.speed_model import Hardware
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS
from packtrain.tools.plan import advice, layouts
from packtrain_models.config import ModelConfig

_MOST_SIZES = 64


class SizedPlan(NamedTuple):
    """A recipe with the layout that was chosen for one size, and hardware of that size."""

    recipe: Recipe
    hardware: Hardware


def sizes_to_plan(fewest: int, most: int, per_node: int) -> list[int]:
    """Return every size of a short range. Of a long one, return its ends and whole nodes, thinned out if need be."""
    if most - fewest < _MOST_SIZES:
        return list(range(fewest, most + 1))
    nodes = range(-(-fewest // per_node), most // per_node + 1)
    if len(nodes) <= _MOST_SIZES:
        return sorted({fewest, most, *(count * per_node for count in nodes)})
    growth = (nodes[-1] / nodes[0]) ** (1 / _MOST_SIZES)
    return sorted({fewest, most, *(round(nodes[0] * growth**step) * per_node for step in range(_MOST_SIZES))})


def plan_sizes(
    recipe: Recipe, config: ModelConfig, on: Hardware, lessons: Lessons, teacher: ModelConfig | None, is_capped: bool
) -> tuple[dict[str, Any], list[SizedPlan]]:
    """Return the plan, and the sizes at which something fits, from the smallest to the largest.

    The range is planned on nodes like those of `on`. With `is_capped`, it ends at their number.
    """
    fewest, most = recipe.parallel.device_range
    most = min(most, on.nodes * on.per_node) if is_capped else most
    if most > layouts.MOST_DEVICES:
        raise InputError(
            f"parallel.devices goes up to {most:,}, and {layouts.MOST_DEVICES:,} can be planned for; give --nodes"
        )
    if on.device == "cpu" and on.per_node < (tensor := recipe.parallel.tensor):  # the ranks then share cores
        on = replace(on, per_node=tensor, memory=on.memory * on.per_node // tensor)
    like = on.as_devices()
    iterations = layouts.reached_phases(recipe)[1]
    chooser = LayoutChooser(
        recipe, config, last_iteration=iterations or ENDLESS, precision=on.precision, teacher=teacher
    )
    sizes = []
    fitting = []
    for count in sizes_to_plan(fewest, most, on.per_node):
        devices = like.resized(count)
        if choice := chooser.choose(devices, lessons):
            sizes.append({"devices": count, "fits": True} | _described(choice, config))
            fitting.append(SizedPlan(choice.applied_to(recipe), _hardware_of(choice, devices, on)))
        else:
            sizes.append({"devices": count, "fits": False})
    if not fitting:
        raise _nothing_fits(recipe, config, on, like.resized(most), chooser)
    largest = layouts.as_written(fitting[-1].recipe, config, fitting[-1].hardware)
    result = {
        "sizes": sizes,
        "smallest_size_problem": chooser.smallest_size_problem(like),
        "measured_layouts": sum(each.kind == like.kind for each in lessons.timings),
        "memory_shortages": len(lessons.shortages),
        "layouts": [largest],
        "recipe": largest,
        "largest_batch": recipe.largest_batch,
    }
    return result, fitting


def at_its_smallest(recipe: Recipe, config: ModelConfig, on: Hardware) -> Recipe:
    """Return a recipe with `parallel.devices` as it would run at the smallest size that fits, or else itself."""
    if recipe.parallel.devices is None:
        return recipe
    like = on.as_devices()
    chooser = LayoutChooser(recipe, config, precision=on.precision)
    devices = like.resized(chooser.fewest_that_fit(like, Lessons()) or recipe.parallel.device_range[1])
    if not (choice := chooser.choose(devices, Lessons())):
        raise InputError(chooser.why_none(devices, Lessons()))
    return choice.applied_to(recipe)


def _described(choice: LayoutChoice, config: ModelConfig) -> dict[str, Any]:
    settings = layouts.settings_of(choice.candidate, config)
    return {
        "used_devices": choice.layout.world_size,
        "layout": str(choice.layout),
        "settings": settings,
        "overrides": layouts.as_overrides(settings),
        "seconds": choice.seconds,
        "tokens_per_s": choice.shape.samples * choice.shape.seq_len / choice.seconds,
        "needed_bytes": choice.needed_bytes,
        "needed_is_a_bound": choice.needed_is_a_bound,
        "reason": choice.reason,
    }


def _hardware_of(choice: LayoutChoice, devices: Devices, on: Hardware) -> Hardware:
    return replace(on, nodes=len(devices.filled(choice.layout.tensor, choice.layout.world_size)))


def _nothing_fits(
    recipe: Recipe, config: ModelConfig, on: Hardware, devices: Devices, chooser: LayoutChooser
) -> InputError:
    on = replace(on, nodes=len(devices.per_node), per_node=devices.per_node[0])
    unconstrained = recipe.override({"parallel": {}, "memory": {}, "batch.micro_size": "auto"})
    if not layouts.any_fits(unconstrained, config, on):
        return advice.nothing_fits(unconstrained, config, on)
    return InputError(
        f"{chooser.why_none(devices, Lessons())}. Remove the other keys of parallel and memory, and batch.micro_size, "
        "so that the run may choose them"
    )
