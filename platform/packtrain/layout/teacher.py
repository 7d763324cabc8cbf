"""How the ranks of a student's layout share its teacher, which may be much larger. Pure arithmetic."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from packtrain.errors import InputError
from packtrain.layout.activations import setting_of, tile_count
from packtrain.layout.exact_layouts import for_a_teacher, keeps_the_bits
from packtrain.layout.memory import surely_needed
from packtrain.layout.ranks import Layout, check_layout, check_layouts, most_expert_ranks
from packtrain.layout.stage_memory import scoring_bytes
from packtrain.layout.stages import stage_ranks
from packtrain.recipe.layout import Memory, Parallel
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig

TOO_LARGE_ADVICE = "use more ranks, or a quantised teacher"


class TeacherLayout(NamedTuple):
    """The settings with which the teacher scores, and the memory that it then needs."""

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
    is_resident: bool = False,
) -> TeacherLayout:
    """Return the student's layout if the teacher fits there, else the one with the most replicas, else the leanest.

    `recipe` is that of the phase with the longest samples. An exact run's teacher takes only layouts that keep the
    bits of its scores. A teacher that `is_resident` can have only the student's layout.
    """
    recipe = for_a_teacher(recipe, config, student)
    memory = Memory.model_validate({"recompute": recipe.memory.recomputation})  # which lets long samples go in tiles
    tried = []
    for parallel, layout in _candidates(recipe, config, student, is_resident):
        scoring_recipe = recipe.model_copy(update={"parallel": parallel, "memory": memory})
        for size in dict.fromkeys((micro, 1)):
            needed = surely_needed(
                _scoring_bytes(scoring_recipe, config, layout, size, device, width, capability), device
            )
            tried.append(TeacherLayout(parallel, memory, layout, size, needed))
            if needed <= available:
                return tried[-1]
    return min(tried, key=lambda candidate: candidate.needed_bytes)


def check_beside_the_student(recipe: Recipe, config: ModelConfig) -> None:
    """Refuse a teacher that is to stay on the student's ranks, and cannot be split as the student is."""
    try:
        check_layouts(recipe, config)
    except InputError as error:
        raise InputError(f"objective.teacher must fit the student's layout in a packtrain.Trainer: {error}") from None


def _candidates(
    recipe: Recipe, config: ModelConfig, student: Layout, is_resident: bool
) -> Iterator[tuple[Parallel, Layout]]:
    """Yield the possible layouts, best first. A tensor-parallel group stays within one of the student's."""
    shared = student.world_size
    layouts = [
        Layout(tensor, pipeline, student.world_size // (tensor * context * pipeline), expert, context)
        for tensor, context in itertools.product(_divisors(student.tensor), {student.context, 1})
        for pipeline in _divisors(shared // (tensor * context))
        for expert in _divisors(shared // (tensor * context * pipeline))
        if pipeline <= config.num_hidden_layers and expert <= most_expert_ranks(config)
    ]
    layouts = [layout for layout in layouts if keeps_the_bits(recipe, config, layout)]
    layouts.sort(key=lambda it: (it != student, it.replica_size * it.expert, it.pipeline, it.context))
    for layout in [student] if is_resident else layouts:
        parallel = Parallel.model_validate({**layout, "sequence": recipe.parallel.sequence})
        with contextlib.suppress(InputError):
            check_layout(parallel, config)
            yield parallel, layout


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _scoring_bytes(
    recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, device: str, width: int, capability: int | None
) -> int:
    """Estimate the fullest rank's memory in a forward pass without gradients."""
    setting = setting_of(recipe, layout, device, width, capability, tile_count(recipe, config, layout, device, micro))
    tokens = micro * setting.local_length
    fullest = 0.0
    for stage in stage_ranks(config, layout.pipeline, setting):
        fullest = max(fullest, scoring_bytes(config, stage, tokens, is_last=stage.number == layout.pipeline - 1))
    return int(fullest)
