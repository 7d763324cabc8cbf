"""The longest sample that some layout fits."""

from __future__ import annotations

import bisect

from packtrain.layout.speed_model import Hardware
from packtrain.recipe.data import LONGEST_SAMPLE
from packtrain.recipe.recipe import Recipe
from packtrain.tools.plan.layouts import any_fits
from packtrain_models.architecture import TrainingNeeds
from packtrain_models.config import ModelConfig

_STEP = 1024
_PRECISION = 0.005


def at_length(recipe: Recipe, seq_len: int) -> Recipe:
    """Return the recipe with samples of this length, micro-batches of one, and no phases."""
    return recipe.override({"phases": [], "data.seq_len": seq_len, "batch.micro_size": 1})


def longest_sample(recipe: Recipe, config: ModelConfig, on: Hardware) -> int:
    """Return the longest sample that some layout fits, or the shortest length that is tried if none fits."""
    lengths = [_STEP]
    while lengths[-1] < LONGEST_SAMPLE:
        lengths.append(min(lengths[-1] + max(int(lengths[-1] * _PRECISION) // _STEP, 1) * _STEP, LONGEST_SAMPLE))

    def is_too_long(seq_len: int) -> bool:
        is_refused = config.architecture.refusal(TrainingNeeds(seq_len=seq_len)) is not None
        return is_refused or not any_fits(at_length(recipe, seq_len), config, on)

    return lengths[max(bisect.bisect(lengths, False, key=is_too_long) - 1, 0)]
