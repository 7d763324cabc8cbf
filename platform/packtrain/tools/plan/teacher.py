"""What distillation adds to a plan: the size of the teacher's scores, and the layout that it scores at."""

from __future__ import annotations

from typing import Any

from packtrain.data.step_source import step_source_of
from packtrain.layout.memory import BYTES_PER_VALUE, rank_memory
from packtrain.layout.speed_model import Hardware
from packtrain.layout.teacher import teacher_layout
from packtrain.metrics.log import Log
from packtrain.plugins.objectives import load_objective
from packtrain.preparation.prepared_run import prepare_with_bar
from packtrain.preparation.scorer import PreparedScorer
from packtrain.recipe.recipe import Recipe
from packtrain.tools.plan import layouts
from packtrain_models.config import ModelConfig


def resident_teacher(recipe: Recipe, config: ModelConfig) -> ModelConfig | None:
    """Return the config of a teacher that stays on the student's ranks, or None."""
    scorer = PreparedScorer.of(recipe, config, load_objective(recipe.objective), step_source_of(recipe))
    return scorer.teacher.config if scorer and scorer.teacher and scorer.is_resident else None


def plan_the_teacher(recipe: Recipe, config: ModelConfig, on: Hardware) -> dict[str, Any] | None:
    """Plan any teacher on the ranks of the recipe's layout. For a length in epochs, the data is tokenised."""
    objective = load_objective(recipe.objective)
    scorer = PreparedScorer.of(recipe, config, objective, step_source_of(recipe))
    if scorer is None or scorer.teacher is None:
        return None
    phases, iterations = layouts.reached_phases(recipe)
    if scorer.is_resident:  # it scores each step as that comes, and stores nothing
        size = 0
    elif iterations is None:
        with Log(quiet=True) as log:
            size = scorer.store_bytes(prepare_with_bar(recipe, config, log, None, objective))
    else:
        spans = zip(phases.items(), [*list(phases)[1:], iterations + 1], strict=True)
        tokens = sum((end - start) * it.batch.global_size * it.data.seq_len for (start, it), end in spans)
        size = scorer.bytes_for_a_token * tokens
    longest = max(phases.values(), key=lambda phase: phase.data.seq_len)
    student = layouts.recipe_layout(longest, config, on)
    memory = on.seen_by(student).memory
    width = BYTES_PER_VALUE[on.precision]
    chosen = teacher_layout(
        longest, scorer.teacher.config, student, 1, on.device, width, on.capability, memory, scorer.is_resident
    )
    needed = chosen.needed_bytes
    if scorer.is_resident:
        needed += rank_memory(longest, config, student, 1, on.device, width, capability=on.capability).total
    return {
        "top_k": scorer.scorer.top_k,
        "bytes_for_a_token": scorer.bytes_for_a_token,
        "store_bytes": size,
        "counts_validation": iterations is None or not recipe.data.validation,
        "layout": str(chosen.layout),
        "needed_bytes": needed,
        "fits": needed <= memory,
    }
