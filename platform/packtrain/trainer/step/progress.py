"""From one iteration's counters to the next's: the position in the data, skipped iterations, and fp16's loss scale."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packtrain.checkpoint.state import Progress
from packtrain.node.launch import RunSpec
from packtrain.recipe.evaluation import TASK_ACCURACIES
from packtrain.recipe.running import Checkpoint

SCALE_WINDOW = 1000  # good iterations before fp16's loss scale doubles
MOST_SKIPPED_IN_A_ROW = 20


def first_loss_scale(run: RunSpec) -> float:
    """Return fp16's first loss scale.

    It is about the batch's tokens, which the loss is divided by, so that a small batch starts without overflowing.
    """
    phase = run.data.phase(1)
    return 2.0 ** min((phase.global_size * phase.seq_len).bit_length(), 16)


def without_update(before: Progress, samples: int) -> Progress:
    """Return the counters after an iteration that was skipped by choice, which leaves fp16's loss scale as it is."""
    return replace(
        before,
        iteration=before.iteration + 1,
        consumed_samples=before.consumed_samples + samples,
        skipped_iterations=before.skipped_iterations + 1,
        validation_loss=None,
        accuracies=(),
    )


def advance(before: Progress, samples: int, overflowed: bool, nan: bool, scaling: bool) -> Progress:
    """Return the counters after an iteration that updated the weights or overflowed. `scaling` is set in fp16."""
    scale = before.loss_scale
    streak = 0 if overflowed else (before.good_streak + 1) % SCALE_WINDOW
    if scaling and streak == 0:
        scale = max(scale / 2, 1.0) if overflowed else scale * 2
    return replace(
        without_update(before, samples),
        skipped_iterations=before.skipped_iterations + overflowed,
        nan_iterations=before.nan_iterations + nan,
        loss_scale=scale,
        good_streak=streak,
        skipped_in_a_row=before.skipped_in_a_row + 1 if overflowed else 0,
    )


def validated(
    progress: Progress,
    loss: float | None,
    tasks: Mapping[str, Mapping[str, Any]],
    policy: Checkpoint,
    scored_on: str | None = None,
) -> Progress:
    """Add a validation's scores. Earlier scores count only if they ranked by the same figure on the same data."""
    accuracies = tuple((f"{name}.{key}", results[key]) for name, results in tasks.items() for key in TASK_ACCURACIES)
    is_comparable = progress.best_by == policy.best_by and progress.scored_on in (None, scored_on)
    earlier = progress.best_losses if is_comparable else ()
    progress = replace(
        progress, validation_loss=loss, accuracies=accuracies, best_by=policy.best_by, scored_on=scored_on
    )
    without_a_best = progress.validations_since_best + 1 if earlier else 0
    if (ranking := progress.ranking(policy.best_by)) is None:
        return replace(progress, best_losses=earlier, validations_since_best=without_a_best)
    best_iteration = progress.best_iteration if earlier and earlier[0] <= ranking else progress.iteration
    best_losses = tuple(sorted((*earlier, ranking))[: max(policy.best_kept, 1)])
    since_best = 0 if best_iteration == progress.iteration else without_a_best
    return replace(progress, best_losses=best_losses, best_iteration=best_iteration, validations_since_best=since_best)


def has_diverged(progress: Progress, iterations: int, loss_scale: float) -> bool:
    """Return whether too many iterations in a row were skipped. For a short run, more than half of it is too many.

    `loss_scale` is the last iteration's. While it is above 1, fp16 is still searching for a scale.
    """
    return loss_scale <= 1 and progress.skipped_in_a_row >= min(MOST_SKIPPED_IN_A_ROW, iterations // 2 + 1)
