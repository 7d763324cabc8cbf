"""Which checkpoints a run keeps. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from packtrain.recipe.sections import Checkpoint as Policy


def to_keep(iterations: Sequence[int], validation_losses: Mapping[int, float], policy: Policy) -> set[int]:
    """`iterations` holds those that exist, oldest first. Where a fault cost a multiple of `keep_every` its checkpoint,
    the next one stands in for it."""
    every = policy.keep_every
    milestones = {each // every: each for each in reversed(iterations) if every and each >= every}
    scored = sorted((validation_losses[each], each) for each in iterations if each in validation_losses)
    return {*iterations[-policy.keep :], *milestones.values(), *(each for _, each in scored[: policy.keep_best])}
