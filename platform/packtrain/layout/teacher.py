"""How the ranks of a student's layout share its teacher, which may be much larger. Pure arithmetic."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from packtrain.errors import InputError
from packtrain.layout.activations import loss_activations, setting_of, tile_count
from packtrain.layout.memory import surely_needed
from packtrain.layout.ranks import Layout, check_layout, check_layouts, most_expert_ranks
from packtrain.layout.stages import stage_ranks
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Memory, Parallel
from packtrain_models.config import ModelConfig


class TeacherLayout(NamedTuple):
    parallel: Parallel
    memory: Memory
    layout: Layout
    micro_size: int
    needed_bytes: int  # on the fullest rank


def teacher_layout(
    recipe: Recipe,
    config: ModelConfig,
    student: Layout,
    micro: int,
    device: str,
    width: int,
    capability: int | None,
    available: int,
) -> TeacherLayout:
    """The student's own if that fits, else the one with the most replicas that does, else the leanest.

    `recipe` is that of the phase with the longest samples. An exact run's bits must not depend on its replica count, so
    its teacher stays within one of its replicas.
    """
    memory = Memory.model_validate({"recompute": recipe.memory.recomputation})  # which lets long samples go in tiles
    tried = []
    for parallel, layout in _candidates(recipe, config, student):
        own = recipe.model_copy(update={"parallel": parallel, "memory": memory})
        for size in dict.fromkeys((micro, 1)):
            needed = surely_needed(_scoring_bytes(own, config, layout, size, device, width, capability), device)
            tried.append(TeacherLayout(parallel, memory, layout, size, needed))
            if needed <= available:
                return tried[-1]
    return min(tried, key=lambda each: each.needed_bytes)


def teacher_bytes(
    recipe: Recipe, config: ModelConfig, layout: Layout, device: str, width: int, capability: int | None
) -> int:
    """At this layout, with one sample in a micro-batch."""
    return teacher_layout(recipe, config, layout, 1, device, width, capability, 0).needed_bytes


def check_beside_the_student(recipe: Recipe, config: ModelConfig) -> None:
    """A loop's rows are not known ahead, so its teacher stays on the ranks, at the student's layout."""
    try:
        check_layouts(recipe, config)
    except InputError as error:
        raise InputError(f"objective.teacher must fit the student's layout in a packtrain.Trainer: {error}") from None


def _candidates(recipe: Recipe, config: ModelConfig, student: Layout) -> Iterator[tuple[Parallel, Layout]]:
    """A tensor-parallel group stays within one of the student's, and so on one node."""
    shared = student.replica_size * student.expert if recipe.train.exact else student.world_size
    layouts = [
        Layout(tensor, pipeline, student.world_size // (tensor * context * pipeline), expert, context)
        for tensor, context in itertools.product(_divisors(student.tensor), {student.context, 1})
        for pipeline in _divisors(shared // (tensor * context))
        for expert in _divisors(shared // (tensor * context * pipeline))
        if pipeline <= config.num_hidden_layers and expert <= most_expert_ranks(config)
    ]
    layouts.sort(key=lambda each: (each != student, each.replica_size * each.expert, each.pipeline, each.context))
    for layout in [student] if recipe.is_a_loop else layouts:
        parallel = Parallel.model_validate({**layout, "sequence": recipe.parallel.sequence})
        with contextlib.suppress(InputError):
            check_layout(parallel, config)
            yield parallel, layout


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _scoring_bytes(
    recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, device: str, width: int, capability: int | None
) -> int:
    setting = setting_of(recipe, layout, device, width, capability, tile_count(recipe, config, layout, device, micro))
    tokens = micro * setting.own_length
    fullest = 0.0
    for stage in stage_ranks(config, layout.pipeline, setting, 0):
        in_layers = tokens * (stage.in_layers + stage.angles) + stage.widened(tokens)
        in_loss = loss_activations(config, stage.on, tokens, True) * (stage.number == layout.pipeline - 1)
        fullest = max(fullest, stage.weights.whole.bytes(width) + stage.masks + max(in_layers, in_loss))
    return int(fullest)
