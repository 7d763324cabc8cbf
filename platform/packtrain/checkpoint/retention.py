"""Which checkpoints a run keeps. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from packtrain.recipe.sections import Checkpoint as Policy


def to_keep(iterations: Sequence[int], rankings: Mapping[int, float], policy: Policy) -> set[int]:
    """`iterations` holds those that exist, oldest first. `rankings` are as `Progress.ranking` gives them."""
    return {*iterations[-policy.keep :], *for_good(iterations, rankings, policy.keep_every, policy.keep_best)}


def for_good(iterations: Sequence[int], rankings: Mapping[int, float], every: int, best: int) -> set[int]:
    """Where a fault cost a multiple of `every` its checkpoint, the next one stands in for it."""
    milestones = {each // every: each for each in reversed(iterations) if every and each >= every}
    scored = sorted((rankings[each], each) for each in iterations if each in rankings)
    return {*milestones.values(), *(each for _, each in scored[:best])}


def best_of(rankings: Mapping[int, float]) -> int | None:
    return min(rankings, key=lambda iteration: (rankings[iteration], iteration), default=None)
