"""Which layouts give an exact run the same bits, and the number of leaves that its layers are computed in.

A leaf is the share of a layer that one rank would hold at a tensor-parallel size of `train.exact_tensor`. At a smaller
size a rank computes several leaves, one after the other. This module imports no torch.
"""

from __future__ import annotations

import math

from packtrain.errors import InputError
from packtrain.layout.ranks import Layout
from packtrain.recipe.recipe import Recipe
from packtrain_models.architecture import TrainingNeeds
from packtrain_models.config import ModelConfig

_DEVICES_OF_A_NODE = 8  # a tensor-parallel group lies on one node, and few nodes have more
_HIDDEN_SIZE_FOR_A_LEAF = 256  # with narrower leaves, the matrix products slow down by more than a few percent


def keeps_the_bits(recipe: Recipe, config: ModelConfig, layout: Layout) -> bool:
    """Return whether this layout gives the recipe's run its bits. Every layout does if the run is not exact.

    The context size must be the recipe's, so an open one stays 1. Whoever chooses a layout must also keep the
    micro-batch size, and on GPUs `memory.offload`. The ZeRO stage, the schedule, `parallel.sequence` and the other
    memory settings are free.
    """
    if not recipe.train.exact:
        return True
    leaves = recipe.train.exact_tensor or recipe.parallel.tensor
    divides = leaves % layout.tensor == 0 if config.architecture.takes_leaves else leaves == layout.tensor
    return divides and layout.context == recipe.parallel.context


def leaf_count(recipe: Recipe, tensor: int) -> int | None:
    """Return the leaves of each layer at this tensor-parallel size, or None unless the run is exact.

    A size that does not divide `train.exact_tensor` gets one leaf on each rank, and so other bits.
    """
    if not recipe.train.exact:
        return None
    wanted = recipe.train.exact_tensor or tensor
    return wanted if wanted % tensor == 0 else tensor


def for_a_teacher(recipe: Recipe, teacher: ModelConfig, student: Layout) -> Recipe:
    """Return an exact run's recipe with the leaves and the context size at which its teacher scores.

    They are the student's as far as the teacher allows, and so depend neither on the memory nor on the other axes.
    """
    if (leaves := leaf_count(recipe, student.tensor)) is None:
        return recipe
    most = most_leaves(teacher) if teacher.architecture.takes_leaves else 1
    train = {"exact_tensor": max(size for size in range(1, most + 1) if leaves % size == 0)}
    parallel = {
        "context": 1 if teacher.architecture.refusal(TrainingNeeds(context=student.context)) else student.context
    }
    return recipe.model_copy(
        update={"train": recipe.train.model_copy(update=train), "parallel": recipe.parallel.model_copy(update=parallel)}
    )


def most_leaves(config: ModelConfig) -> int:
    """Return the largest tensor-parallel size that the model allows."""
    return 1 if config.architecture.refusal(TrainingNeeds(tensor=2)) else min(config.tensor_limits.values())


def stated_tensor_sizes(recipe: Recipe) -> set[int]:
    """Return the tensor-parallel sizes of all phases. One that the run is left to choose counts as 1."""
    return {phase.parallel.tensor for phase in recipe.by_phase().values()}


def with_exact_tensor(recipe: Recipe, config: ModelConfig) -> Recipe:
    """Return the recipe with `train.exact_tensor` filled in, and refuse a stated one that cannot work.

    The key stays empty if the run is not exact, or if the model allows no multiple of all of its tensor sizes.
    """
    if not recipe.train.exact:
        return recipe
    if recipe.train.exact_tensor:
        _check(recipe, recipe.train.exact_tensor, config)
        return recipe
    sizes = stated_tensor_sizes(recipe)
    leaves = math.lcm(*sizes)
    if leaves > most_leaves(config) or (len(sizes) > 1 and not config.architecture.takes_leaves):
        return recipe
    if config.architecture.takes_leaves:
        useful = min(_most_devices_for_a_choice(recipe), _DEVICES_OF_A_NODE, most_leaves(config))
        while 2 * leaves <= min(useful, config.hidden_size // _HIDDEN_SIZE_FOR_A_LEAF):
            leaves *= 2
    return recipe.override({"train.exact_tensor": leaves})


def _most_devices_for_a_choice(recipe: Recipe) -> int:
    """Return the most devices of any phase in which the run chooses its own tensor-parallel size, or else 1."""
    sections = (phase.parallel for phase in recipe.by_phase().values())
    ranges = (parallel.devices for parallel in sections if "tensor" not in parallel.model_fields_set)
    return max((devices if isinstance(devices, int) else devices[1] for devices in ranges if devices), default=1)


def _check(recipe: Recipe, leaves: int, config: ModelConfig) -> None:
    if leaves > (most := most_leaves(config)):
        raise InputError(
            f"train.exact_tensor is {leaves}, but this model allows a tensor-parallel size of at most {most}; "
            f"use {most} or less"
        )
    for tensor in sorted(stated_tensor_sizes(recipe)):
        if not config.architecture.takes_leaves and leaves % tensor == 0 and leaves > tensor:
            raise InputError(
                f"train.exact_tensor is {leaves} and parallel.tensor is {tensor}, but this model has a part from "
                "outside Packtrain, of which a rank can compute only one share; make the two equal"
            )
        # The recipe in a run's folder also lists the layouts that the run had before its bits were changed.
        if leaves % tensor and recipe.origin is None:
            raise InputError(
                f"parallel.tensor is {tensor}, which does not divide train.exact_tensor ({leaves}); use a size that "
                "does, or remove train.exact_tensor"
            )
