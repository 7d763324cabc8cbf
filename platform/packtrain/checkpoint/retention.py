"""Which checkpoints a run keeps. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from packtrain.checkpoint.state import Progress
from packtrain.recipe.running import Checkpoint as Policy


class CheckpointScore(NamedTuple):
    """A checkpoint's place in the ranking. Two scores can be compared only if they were taken on the same data."""

    value: float  # the lower the better
    scored_on: str | None = None  # None if an earlier release took it

    @classmethod
    def of(cls, progress: Progress, best_by: str | None) -> CheckpointScore | None:
        value = progress.ranking(best_by)
        return None if value is None else cls(value, progress.scored_on)


def to_keep(
    iterations: Sequence[int], scores: Mapping[int, CheckpointScore], policy: Policy, interim: Collection[int] = ()
) -> set[int]:
    """Return the iterations whose checkpoints are kept. `iterations` holds those that exist, oldest first.

    The `interim` ones, which only the clock or a lost driver called for, push out none of the others. So how far back
    a run can go does not depend on its speed. The newest stays in any case, with one to fall back on if `keep` allows.
    """
    regular = [each for each in iterations if each not in interim]
    newest = iterations[-min(policy.keep, 2) :] if iterations and iterations[-1] in interim else ()
    for_good = milestones_and_best(iterations, scores, policy.keep_every, policy.best_kept)
    return {*regular[-policy.keep :], *newest, *for_good}


def milestones_and_best(
    iterations: Sequence[int], scores: Mapping[int, CheckpointScore], every: int, best: int
) -> set[int]:
    """Return the checkpoints that are kept however old they get: the multiples of `every`, and the `best` best.

    Where a fault cost a multiple of `every` its checkpoint, the next one stands in for it.

    Where the validation data or the task has changed, the best from before the change stay too.
    """
    milestones = {each // every: each for each in reversed(iterations) if every and each >= every}
    rankings = _rankings({each: scores[each] for each in iterations if each in scores})
    return {*milestones.values(), *(each for ranking in rankings for each in ranking[:best])}


def best_of(scores: Mapping[int, CheckpointScore]) -> int | None:
    """Return the best of the checkpoints that were scored on the same data as the latest one."""
    return next((ranking[0] for ranking in _rankings(scores) if max(scores) in ranking), None)


def _rankings(scores: Mapping[int, CheckpointScore]) -> list[list[int]]:
    """Sort the iterations from best to worst, apart for each version of the data."""
    first = next((score.scored_on for _, score in sorted(scores.items()) if score.scored_on), None)
    groups: dict[str | None, list[int]] = {}
    for iteration in sorted(scores, key=lambda each: (scores[each].value, each)):
        groups.setdefault(scores[iteration].scored_on or first, []).append(iteration)
    return list(groups.values())
