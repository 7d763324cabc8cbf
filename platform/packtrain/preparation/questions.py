"""A run's tasks and prompts, with the limits and the ends of turn that its model has."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from packtrain.data.documents.tokenizer import Codec
from packtrain.data.tasks.encoding import Encoder, encode_questions
from packtrain.data.tasks.questions import Questions
from packtrain.errors import InputError
from packtrain.metrics.records import Record
from packtrain.plugins.objectives import ObjectiveCode
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig

_ALWAYS_FITS = 8192  # tokens; a pass without gradients needs little memory


def read_questions(
    recipe: Recipe,
    config: ModelConfig,
    objective: ObjectiveCode,
    codec: Codec,
    cache: Path,
    exported: Mapping[str, bytes],
) -> Questions:
    """Read and tokenise the tasks and prompts of the recipe's `evaluation` section.

    `exported` has the tokenizer's files of an export, so that prompts are answered as its users' will be.
    """
    section = recipe.evaluation
    objective_metrics = getattr(objective.create(), "metrics", ()) if objective.pickled else ()
    for field, is_used in (("tasks", section.tasks), ("completions", section.prompts)):
        if is_used and field in objective_metrics:
            raise InputError(f"objective.kind {objective.kind} has a metric {field}, as evaluation has; rename it")
    longest = max(recipe.at(1).data.seq_len, min(config.max_position_embeddings, _ALWAYS_FITS))
    ends = json.loads(exported.get("generation_config.json", "{}")).get("eos_token_id", codec.eos)
    ends = [each for each in (ends if isinstance(ends, list) else [ends]) if each is not None]
    encoder = Encoder(codec, longest, config.vocab_size)
    return encode_questions(
        section, encoder, cache, "chat_template.jinja" in exported or bool(codec.named_templates), ends
    )


def with_completions_as_text(record: Record, recipe: Recipe, codec: Codec) -> Record:
    if not recipe.evaluation.prompts or "completions" not in record:
        return record
    completions = [
        {"prompt": prompt, "text": codec.tokenizer.decode(each["token_ids"]), **each}
        for prompt, each in zip(recipe.evaluation.prompts, record["completions"], strict=True)
    ]
    return record | {"completions": completions}
