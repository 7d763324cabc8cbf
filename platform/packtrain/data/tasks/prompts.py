"""A file of prompts: a line each, or records."""

from __future__ import annotations

from packtrain.data.cache.files import cache_root
from packtrain.data.documents.records import Conversation
from packtrain.data.documents.shapes.fields import TASK_PROMPTS
from packtrain.data.documents.sources import list_inputs
from packtrain.data.tasks.fields import BadItem
from packtrain.data.tasks.items import prompt_of, with_its_context
from packtrain.data.tasks.reading import naming, record_of
from packtrain.errors import InputError
from packtrain.recipe.evaluation import TaskSource

MOST_IN_A_FILE = 100_000


def read_prompts(path: str) -> list[str | Conversation]:
    prompts: list[str | Conversation] = []
    for each in list_inputs("--prompts", TaskSource(path=path), cache_root(None)):
        for row, raw in each.records():
            if isinstance(raw, str) and not raw.strip():
                continue
            with naming(f"{each.name}, {each.unit} {row}"):
                prompts.append(_prompt({"prompt": raw} if isinstance(raw, str | int | float | list) else raw))
            if len(prompts) > MOST_IN_A_FILE:
                raise InputError(f"{path} has more than {MOST_IN_A_FILE:,} prompts; serve the export for that many")
    if not prompts:
        raise InputError(f"{path} holds no prompts; write one on each line")
    return prompts


def _prompt(raw: object) -> str | Conversation:
    """Read a record as a task's question is read, so that its tools and its passage reach the model."""
    record = record_of(raw, {})
    if not record.spellings.keys() & {*TASK_PROMPTS}:
        raise BadItem("there is no prompt; add a field of that name")
    prompt, system = with_its_context(record, prompt_of(record))
    if system:
        return Conversation([{"role": "system", "content": system}, {"role": "user", "content": prompt}], [])
    return prompt
