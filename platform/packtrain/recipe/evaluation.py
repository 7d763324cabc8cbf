"""The recipe's `evaluation` section."""

from __future__ import annotations

import os
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from packtrain.recipe.data import Columns, Source
from packtrain.recipe.sampling import FunctionName, StopTexts
from packtrain.recipe.sections import Count, Encoding, Positive, Section, Text

MOST_PROMPTS = 100
TASK_ACCURACIES = ("accuracy", "accuracy_norm")
_OF_GENERATING = ("code_path", "max_tokens", "stop", "timeout")


class TaskSource(Source):
    """The readers give all fields of its records."""

    parts = (
        "prompt",
        "choices",
        "answer",
        "passage",
        "input",
        "context",
        "system",
        "history",
        "tools",
        "documents",
        "images",
    )


class Task(Section):
    name: Annotated[Text, Field(max_length=100)]
    path: Text | None = None
    hub: Text | None = None
    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    encoding: Encoding | None = None
    columns: Columns = Field(default_factory=dict)
    chat: bool | None = None  # by default, only a task with `score` goes through the chat template
    # With `score`, the model generates an answer to each record, and that function grades it.
    score: FunctionName | None = None
    code_path: Text | None = None  # the folder that holds the function's module
    max_tokens: Count | None = None
    stop: StopTexts = ()
    timeout: Positive | None = None  # seconds, for one call of the function

    @classmethod
    def _expand(cls, raw: Any) -> Any:
        raw = {"path": raw} if isinstance(raw, str | os.PathLike) else raw
        if isinstance(raw, dict) and not raw.get("name"):
            stem = PurePosixPath(str(raw.get("path") or raw.get("hub"))).name.partition(".")[0]
            return raw | {"name": re.sub(r"[^\w-]+", "_", stem).strip("_") or "task"}
        return raw

    @field_validator("name")
    @classmethod
    def _a_word(cls, name: str) -> str:
        if not re.fullmatch(r"[\w-]+", name):
            raise ValueError("must be made of letters, digits, _ and -, since trackers use it in their metrics' names")
        return name

    @field_validator("columns")
    @classmethod
    def _known_parts(cls, columns: dict[str, str | None]) -> dict[str, str | None]:
        return TaskSource.known_parts(columns)

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("needs either a path or a hub dataset's name")
        if self.hub and not self.split:
            raise ValueError("needs the split to score, such as split: validation")
        if self.path and (self.config or self.revision):
            raise ValueError("config and revision belong to a hub dataset; write hub instead of path")
        if not self.score and (idle := [key for key in _OF_GENERATING if getattr(self, key)]):
            raise ValueError(f"has {idle[0]}, which only a task that generates its answers uses; add score")
        return self

    @property
    def source(self) -> TaskSource:
        return TaskSource.model_validate(self.model_dump(exclude={"chat", "score", *_OF_GENERATING}))


class Evaluation(Section):
    """What the run measures at each validation, beside the loss."""

    tasks: tuple[Task, ...] = Field(default=(), max_length=200)
    """[Tasks](evaluation.md#tasks) that are scored at each validation."""
    prompts: tuple[Text, ...] = Field(default=(), max_length=MOST_PROMPTS)
    """[Prompts](evaluation.md#answers-to-prompts) that are answered at each validation."""
    max_tokens: Annotated[Count, Field(le=4096)] = 64
    """The most tokens that an answer to a prompt may have."""
    raw: bool = False
    """If it is true, the prompts do not go through the chat template."""

    @field_validator("tasks", "prompts", mode="before")
    @classmethod
    def _only_one(cls, raw: Any) -> Any:
        return raw if isinstance(raw, list | tuple) else [raw]

    @model_validator(mode="after")
    def _each_name_once(self) -> Self:
        names = [task.name for task in self.tasks]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"has two tasks named {twice[0]}; give each its own name")
        return self

    @property
    def accuracies(self) -> list[str]:
        """The names of the task accuracies that `checkpoint.best_by` can choose from."""
        return [f"{task.name}.{key}" for task in self.tasks for key in TASK_ACCURACIES]
