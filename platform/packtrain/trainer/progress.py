"""From one iteration's counters to the next's: the position in the data, skipped iterations, and fp16's loss scale."""

from __future__ import annotations

from packtrain.checkpoint.state import Progress
from packtrain.node.messages import Launch

SCALE_WINDOW = 1000  # good iterations before fp16's loss scale doubles
MOST_SKIPPED_IN_A_ROW = 20


def first_loss_scale(launch: Launch) -> float:
    """About the batch's tokens, which the loss is divided by: a small batch then starts without overflowing."""
    return 2.0 ** min((launch.recipe.batch.global_size * launch.data.seq_len).bit_length(), 16)


def advance(before: Progress, samples: int, skipped: bool, nan: bool, scaling: bool) -> Progress:
    scale, streak = before.loss_scale, 0 if skipped else (before.good_streak + 1) % SCALE_WINDOW
    if scaling and streak == 0:
        scale = max(scale / 2, 1.0) if skipped else scale * 2
    return Progress(
        iteration=before.iteration + 1,
        consumed_samples=before.consumed_samples + samples,
        skipped_iterations=before.skipped_iterations + skipped,
        nan_iterations=before.nan_iterations + nan,
        loss_scale=scale,
        good_streak=streak,
        skipped_in_a_row=before.skipped_in_a_row + 1 if skipped else 0,
    )


def has_diverged(progress: Progress, iterations: int, loss_scale: float) -> bool:
    """`loss_scale` is the last iteration's: above 1, fp16 is still searching. A short run may not skip its half."""
    return loss_scale <= 1 and progress.skipped_in_a_row >= min(MOST_SKIPPED_IN_A_ROW, iterations // 2 + 1)
