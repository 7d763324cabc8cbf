"""The layout on which `verify RUN@N` trains a stretch of a run again, unless its user states one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packtrain.layout.choosing import Devices, LayoutChoice, LayoutChooser, Lessons, UsableNode
from packtrain.layout.exact_layouts import stated_tensor_sizes
from packtrain.layout.memory import ESTIMATE_ERROR
from packtrain.model.teacher import Teacher
from packtrain.model.trained import trained_config
from packtrain.node.host import free_memory
from packtrain.recipe.phases import LAYOUT_KEYS
from packtrain.recipe.recipe import Recipe, dotted
from packtrain.runs.commits.exactness import ExactnessConditions, kept_micro_sizes


def with_fewest_replicas(recipe: Recipe) -> dict[str, Any]:
    """Return the overrides for the fewest replicas of the run's own layouts. One that the run chooses stays open."""

    def fewest(start: int) -> dict[str, Any]:
        parallel = recipe.at(start).parallel
        return {} if parallel.devices else {"parallel.data": parallel.expert}

    phases = []
    for phase in recipe.phases:
        is_stated = {"parallel.data", "parallel.expert"} & phase.set.keys()
        phases.append({"start": phase.start, "set": phase.set | (fewest(phase.start) if is_stated else {})})
    overrides = {"phases": phases} | ({} if recipe.parallel.devices else {"parallel.data": recipe.parallel.expert})
    # The run's bits have changed if its earlier tensor sizes do not divide this, and the replay will say so.
    fits = not any((recipe.train.exact_tensor or size) % size for size in stated_tensor_sizes(recipe))
    return overrides if fits else overrides | {"train.exact_tensor": None}


def on_the_fewest_devices(
    recipe: Recipe, iterations: range, conditions: ExactnessConditions, environment: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return the overrides for the smallest layout that holds these iterations of an exact run and keeps their bits.

    `environment` describes the nodes that the run had, since its bits need devices of that kind. The result is None if
    the run's layout changes within the iterations, or if no size that the run allows has room by the estimate.
    """
    if any(start in iterations[1:] for start in recipe.restarts) or not environment.get("nodes"):
        return None
    recipe = recipe.model_copy(
        update={"train": recipe.train.model_copy(update={"exact_tensor": conditions["train.exact_tensor"]})}
    )
    choice = _smallest_choice(recipe, iterations, conditions, _one_node_of(environment))
    if choice is None:
        return None
    sections = {
        name: getattr(choice, name).model_dump(mode="json", exclude={"devices"}) for name in ("parallel", "memory")
    }
    return _in_every_phase(recipe, sections) | {"train.exact_tensor": recipe.train.exact_tensor}


def _one_node_of(environment: Mapping[str, Any]) -> Devices:
    """Describe one of the run's nodes. More CPU ranks on one node would only share the same memory."""
    facts = next(reversed(environment["nodes"].values()))
    if environment["device"] == "cpu":
        return Devices.of_nodes("cpu", [UsableNode(facts, 1, free_memory())])
    return Devices.of_nodes("cuda", [UsableNode(facts, len(facts["gpus"]), facts["memory_bytes"])])


def _smallest_choice(
    recipe: Recipe, iterations: range, conditions: ExactnessConditions, node: Devices
) -> LayoutChoice | None:
    first = recipe.at(iterations[0])
    most = first.parallel.device_range[1]
    stated = {"context": first.parallel.context, "accelerators": first.parallel.accelerators}
    left_open = {
        "parallel": {"devices": [1, most], **stated},
        "memory": {"offload": first.memory.offload},
    }
    other_phases = [
        {"start": phase.start, "set": others}
        for phase in recipe.phases
        if (others := {key: value for key, value in phase.set.items() if key not in LAYOUT_KEYS})
    ]
    open_recipe = recipe.override(left_open | {"phases": other_phases})
    resident_teacher = None if recipe.data.sources else Teacher.of(recipe)
    chooser = LayoutChooser(
        open_recipe,
        trained_config(recipe, iteration=iterations[0]),
        iterations[0],
        last_iteration=iterations[-1],
        precision=conditions["train.precision"],
        teacher=resident_teacher.config if resident_teacher else None,
        kept_micro_sizes=kept_micro_sizes(conditions),
    )
    fewest = chooser.fewest_that_fit(node, Lessons()) or most + 1
    choices = (chooser.choose(node.resized(count), Lessons()) for count in range(fewest, most + 1))
    # The replay cannot move to another layout if it runs out of memory, so it allows for the estimate's error.
    room = (1 - ESTIMATE_ERROR) * node.memory
    return next((choice for choice in choices if choice and choice.needed_bytes <= room), None)


def _in_every_phase(recipe: Recipe, sections: Mapping[str, Any]) -> dict[str, Any]:
    """Return the overrides that give the recipe, and each phase that has a layout of its own, these sections."""
    phases = []
    for phase in recipe.phases:
        others = {key: value for key, value in phase.set.items() if key not in LAYOUT_KEYS}
        phases.append({"start": phase.start, "set": others | (dotted(sections) if others != phase.set else {})})
    return {**sections, "phases": phases}
