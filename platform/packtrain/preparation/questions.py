"""A run's tasks and prompts, with the limits and the ends of turn that its model has."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from packtrain.data.documents.tokenizer import Codec
from packtrain.data.prepare import importer_beside_the_corpus
from packtrain.data.tasks.encoding import Encoder, encode_questions
from packtrain.data.tasks.generated import read_generated_task
from packtrain.data.tasks.prompts import PromptEncoder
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
    has_a_template = "chat_template.jinja" in exported or bool(codec.named_templates)
    encoder = Encoder(codec, longest, config.vocab_size, importer_beside_the_corpus(recipe, codec, cache))
    questions = encode_questions(section, encoder, cache, has_a_template, end_tokens_of(exported, codec))
    generated = []
    for number, task in enumerate(section.tasks):
        if task.score:
            is_chat = has_a_template if task.chat is None else task.chat
            how = PromptEncoder(codec, config.vocab_size, is_chat), is_chat, longest, cache, codec.defaults_version
            generated.append(read_generated_task(f"evaluation.tasks.{number}", task, *how))
    return replace(
        questions, generated=tuple(generated), tokenizer=codec.definition * bool(generated or section.prompts)
    )


def end_tokens_of(exported: Mapping[str, bytes], codec: Codec) -> list[int]:
    """Return the tokens at which an export's users would end an answer. `exported` has the export's small files."""
    ends = json.loads(exported.get("generation_config.json", "{}")).get("eos_token_id", codec.eos)
    return [each for each in (ends if isinstance(ends, list) else [ends]) if each is not None]


def with_completions_as_text(record: Record, recipe: Recipe, codec: Codec) -> Record:
    if not recipe.evaluation.prompts or "completions" not in record:
        return record
    completions = [
        {"prompt": prompt, "text": codec.tokenizer.decode(each["token_ids"]), **each}
        for prompt, each in zip(recipe.evaluation.prompts, record["completions"], strict=True)
    ]
    return record | {"completions": completions}
