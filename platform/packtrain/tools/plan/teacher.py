"""What distillation adds to a plan: the size of the teacher's scores, and the layout that it scores at."""

from __future__ import annotations

from typing import Any

from packtrain.data.teacher_scores import bytes_for_a_token
from packtrain.layout.memory import BYTES_PER_VALUE, rank_memory
from packtrain.layout.teacher import check_beside_the_student, teacher_layout
from packtrain.metrics.log import Log
from packtrain.model.teacher import Teacher
from packtrain.plugins.objectives import load_objective
from packtrain.preparation.distilling import store_bytes
from packtrain.preparation.prepared_run import prepare_with_bar
from packtrain.recipe.recipe import Recipe
from packtrain.tools.plan import layouts
from packtrain.tools.plan.speed_model import Hardware
from packtrain_models.config import ModelConfig


def plan_the_teacher(recipe: Recipe, config: ModelConfig, on: Hardware) -> dict[str, Any] | None:
    """On the ranks of the recipe's own layout. A length in epochs needs the data, which is then tokenised."""
    if (teacher := Teacher.of(recipe, config)) is None:
        return None
    each_token = bytes_for_a_token(teacher.top_k, teacher.vocab_size)
    phases, iterations = layouts.reached_phases(recipe)
    if recipe.is_a_loop:  # it scores each step as that comes
        size = 0
    elif iterations is None:
        with Log(quiet=True) as log:
            size = store_bytes(teacher, prepare_with_bar(recipe, config, log, None, load_objective(recipe.objective)))
    else:
        spans = zip(phases.items(), [*list(phases)[1:], iterations + 1], strict=True)
        size = each_token * sum((end - start) * it.batch.global_size * it.data.seq_len for (start, it), end in spans)
    longest = max(phases.values(), key=lambda each: each.data.seq_len)
    student = layouts.own_layout(longest, config, on)
    memory = on.seen_by(student).memory
    chosen = teacher_layout(
        longest, teacher.config, student, 1, on.device, BYTES_PER_VALUE[on.precision], on.capability, memory
    )
    needed = chosen.needed_bytes
    if recipe.is_a_loop:  # and so it stays beside the student
        check_beside_the_student(recipe, teacher.config)
        width = BYTES_PER_VALUE[on.precision]
        needed += rank_memory(longest, config, student, 1, on.device, width, capability=on.capability).total
    return {
        "top_k": teacher.top_k,
        "bytes_for_a_token": each_token,
        "store_bytes": size,
        "counts_validation": iterations is None or not recipe.data.validation,
        "layout": str(chosen.layout),
        "needed_bytes": needed,
        "fits": needed <= memory,
    }
