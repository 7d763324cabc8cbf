"""The recipe keys that name a model, a tokenizer or an adapter.

Each such input is anchored, checked, shipped with a job, pinned to a revision and kept with the run in the same way.
A key that names a further model needs only an entry here.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

INITIAL_WEIGHTS = "model.source"
INITIAL_ADAPTER = "lora.source"
TEACHER = "objective.teacher"


class InputKey(NamedTuple):
    """A recipe key whose value is a folder, a hub id or a run's checkpoint."""

    key: str
    revision_key: str  # the key that holds it to one commit or checkpoint
    content: Literal["model", "tokenizer", "adapter"]
    difference: str | None  # how a message says that the content has changed


INPUT_KEYS = {
    input_key.key: input_key
    for input_key in (
        InputKey(INITIAL_WEIGHTS, "model.revision", "model", "the initial weights differ"),
        InputKey("model.tokenizer", "model.tokenizer_revision", "tokenizer", None),
        InputKey(INITIAL_ADAPTER, "lora.revision", "adapter", "the initial adapter differs"),
        InputKey(TEACHER, "objective.revision", "model", "the teacher's weights differ"),
    )
}


class NamedInput(NamedTuple):
    """An input as one recipe names it."""

    key: str
    name: str
    revision_key: str
    revision: str | None
    content: Literal["model", "tokenizer", "adapter"]


def named_inputs(recipe: object) -> Iterator[NamedInput]:
    """Yield each input that the recipe names. The built-in byte tokenizer is not one."""

    def value_of(key: str) -> str | None:
        section, _, name = key.partition(".")
        return getattr(getattr(recipe, section), name, None)

    for key, revision_key, content, _ in INPUT_KEYS.values():
        name = value_of(key)
        if name and (content, name) != ("tokenizer", "bytes"):
            yield NamedInput(key, name, revision_key, value_of(revision_key), content)
