"""Which checkpoints a run keeps. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from packtrain.recipe.sections import Checkpoint as Policy


def to_keep(iterations: Sequence[int], validation_losses: Mapping[int, float], policy: Policy) -> set[int]:
    """`iterations` holds those that exist, oldest first."""
    return {*iterations[-policy.keep :], *for_good(iterations, validation_losses, policy.keep_every, policy.keep_best)}


def for_good(iterations: Sequence[int], validation_losses: Mapping[int, float], every: int, best: int) -> set[int]:
    """Where a fault cost a multiple of `every` its checkpoint, the next one stands in for it."""
    milestones = {each // every: each for each in reversed(iterations) if every and each >= every}
    scored = sorted((validation_losses[each], each) for each in iterations if each in validation_losses)
    return {*milestones.values(), *(each for _, each in scored[:best])}


def best_of(validation_losses: Mapping[int, float]) -> int | None:
    return min(validation_losses, key=lambda iteration: (validation_losses[iteration], iteration), default=None)
