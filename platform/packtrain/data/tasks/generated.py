"""Reading a task whose answers the model generates, and a function grades."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from packtrain.data.documents.sources import list_inputs
from packtrain.data.tasks.encoding import MOST_TOKENS
from packtrain.data.tasks.fields import BadItem
from packtrain.data.tasks.prompts import PromptEncoder, prompt_in, records_in, with_plain_numbers
from packtrain.data.tasks.questions import GeneratedTask, GradedPrompt
from packtrain.data.tasks.reading import naming
from packtrain.errors import InputError
from packtrain.plugins.graders import GraderCode, load_grader
from packtrain.recipe.evaluation import Task

DEFAULT_MAX_TOKENS = 256
_DEFAULT_TIMEOUT = 60.0
_NEXT_QUESTION = "Question:"


def read_generated_task(
    key: str, task: Task, encoder: PromptEncoder, is_chat: bool, longest: int, cache: Path, defaults_version: int
) -> GeneratedTask:
    """Read and tokenise a task that has `score`. `longest` is the most tokens of a prompt with its answer."""
    grader = load_grader(f"{key}.score", task.score or "", task.code_path)
    max_tokens = task.max_tokens or DEFAULT_MAX_TOKENS
    stop = task.stop
    prompts: list[GradedPrompt] = []
    tokens = 0
    for place, record in records_in(list_inputs(key, task.source, cache, defaults_version), task.columns):
        with naming(f"{key}: {place}"):
            asked = record
            if not is_chat and _is_a_bare_question(record) and isinstance(text := prompt_in(record, task.columns), str):
                # This is how lm-evaluation-harness words GSM8K for a model without a chat template.
                asked, stop = f"{_NEXT_QUESTION} {text}\nAnswer:", (*task.stop, _NEXT_QUESTION)
            ids = encoder.prompt(asked, task.columns)
            if len(ids) + max_tokens > longest:
                raise BadItem(
                    f"its {len(ids):,} tokens and the task's max_tokens of {max_tokens:,} pass the limit of "
                    f"{longest:,}; lower max_tokens, or raise data.seq_len"
                )
            if (tokens := tokens + len(ids)) > MOST_TOKENS:
                raise BadItem(f"here the task passes the limit of {MOST_TOKENS:,} tokens; score a part of it")
            prompts.append(graded_prompt(place, record, ids, grader))
    if not prompts:
        raise InputError(f"{key}: {task.source.origin} has no records; give a file with some")
    return GeneratedTask(task.name, tuple(prompts), grader, max_tokens, stop, task.timeout or _DEFAULT_TIMEOUT)


def graded_prompt(place: str, record: dict, ids: Sequence[int], grader: GraderCode | None) -> GradedPrompt:
    """Refuse a record that a built-in function could not grade, so that this shows before any training."""
    prompt = GradedPrompt.of(place, with_plain_numbers(record), ids)
    if grader and grader.is_built_in:
        try:
            grader.function()(prompt.record, "")
        except ValueError as error:
            raise BadItem(f"{grader.name} cannot grade it: {error}") from None
    return prompt


def _is_a_bare_question(record: object) -> bool:
    return isinstance(record, dict) and "question" in record and "prompt" not in record
