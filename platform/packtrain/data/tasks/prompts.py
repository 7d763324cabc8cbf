"""A file of prompts: a line each, or records."""

from __future__ import annotations

from typing import Any

from packtrain.data.cache.files import cache_root
from packtrain.data.documents.records import Broken, Message, fold
from packtrain.data.documents.sources import list_inputs
from packtrain.data.tasks.items import is_a_conversation
from packtrain.errors import InputError
from packtrain.recipe.evaluation import TaskSource

MOST_IN_A_FILE = 100_000


def read_prompts(path: str) -> list[str | list[Message]]:
    prompts: list[str | list[Message]] = []
    for each in list_inputs("--prompts", TaskSource(path=path), cache_root(None)):
        for row, record in each.records():
            if isinstance(record, str) and not record.strip():
                continue
            if (prompt := _prompt(record)) is None:
                problem = (
                    record.problem if isinstance(record, Broken) else "there is no prompt; add a field of that name"
                )
                raise InputError(f"{each.name}, {each.unit} {row}: {problem}")
            prompts.append(prompt)
            if len(prompts) > MOST_IN_A_FILE:
                raise InputError(f"{path} has more than {MOST_IN_A_FILE:,} prompts; serve the export for that many")
    if not prompts:
        raise InputError(f"{path} holds no prompts; write one on each line")
    return prompts


def _prompt(record: Any) -> str | list[Message] | None:
    system = None
    if isinstance(record, dict):
        fields = {fold(key): value for key, value in record.items() if value not in (None, "")}
        system = fields.get("system")
        record = next((fields[key] for key in ("prompt", "question", "messages") if key in fields), None)
    if isinstance(record, int | float) and not isinstance(record, bool):
        record = str(record)
    if not (isinstance(record, str) or is_a_conversation(record)):
        return None
    if not system:
        return record
    turns = [{"role": "user", "content": record}] if isinstance(record, str) else record
    return [{"role": "system", "content": str(system)}, *turns]
