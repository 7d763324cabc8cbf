"""The recipe: loading it, overriding it, and saying where it is wrong."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from packtrain.errors import InputError
from packtrain.recipe import yaml_file
from packtrain.recipe.paths import anchor_paths, find_recipe
from packtrain.recipe.sections import (
    Batch,
    Checkpoint,
    Data,
    Memory,
    Model,
    Natural,
    Optim,
    Parallel,
    Profile,
    RunSection,
    Section,
    Track,
    Train,
)
from packtrain.recipe.yaml_file import KeyPath

Overrides = Iterable[str] | Mapping[str, Any]
# Overriding one key of a set drops the others, so that `model.preset=tiny` works on any recipe.
_ALTERNATIVES = (("model", {"source", "preset"}), ("train", {"iterations", "tokens", "epochs"}))
_REVISIONS = {"source": "revision", "tokenizer": "tokenizer_revision"}  # another model's commit would mean nothing


class Recipe(Section):
    """Everything that decides a run's result, and how to lay the run out. Immutable."""

    seed: Natural = 0
    model: Model
    data: Data
    batch: Batch = Field(default_factory=Batch)
    parallel: Parallel = Field(default_factory=Parallel)
    memory: Memory = Field(default_factory=Memory)
    optim: Optim = Field(default_factory=Optim)
    train: Train
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    profile: Profile = Field(default_factory=Profile)
    track: Track = Field(default_factory=Track)
    run: RunSection = Field(default_factory=RunSection)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.parallel.replicas[0] > self.batch.global_size:
            raise ValueError(
                f"parallel.data asks for {self.parallel.replicas[0]} replicas but batch.global_size is "
                f"{self.batch.global_size}; use at most that many, or a larger batch"
            )
        if self.memory.offload and self.parallel.zero == 0:
            raise ValueError("memory.offload moves ZeRO's partition, and parallel.zero is 0; use parallel.zero=1")
        return self

    @classmethod
    def load(cls, path_or_name: str | os.PathLike[str], overrides: Overrides | None = None) -> Recipe:
        """Read a file or a shipped recipe. Overrides are `KEY=VALUE` strings, or a mapping of dotted keys."""
        path = find_recipe(os.fspath(path_or_name))
        try:
            with path.open("rb") as file:
                text = yaml_file.decode(file.read(yaml_file.MAX_BYTES + 1), str(path))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from None
        raw, lines = yaml_file.parse(text, str(path))
        if not isinstance(raw, dict):
            raise InputError(f"{path} must hold keys such as model, data and train; see the quickstart recipe")
        if path.name == "recipe.yaml" and path.with_name("run.json").is_file():  # a run's own, wherever it now lies
            _assign(raw, "run.dir", os.path.abspath(path.parent))
        return _validated(raw, overrides, str(path), lines).anchored(path)

    def override(self, overrides: Overrides) -> Recipe:
        """A copy with these keys changed."""
        raw = self.model_dump(mode="json")
        raw["data"]["sources"] = [dict(source) for source in self.data.sources]  # keeps an in-memory dataset
        if isinstance(self.data.validation, tuple):
            raw["data"]["validation"] = [dict(source) for source in self.data.validation]
        return _validated(raw, overrides, "the recipe", {})

    def anchored(self, origin: Path | None = None) -> Recipe:
        """A copy whose local paths are absolute and which names a run folder."""
        return self.override(anchor_paths(self.model, self.data, self.run, origin))

    def by_key(self) -> dict[str, Any]:
        """The values that are set, under their dotted keys."""
        return dotted(self.model_dump(mode="json", exclude_none=True))

    def to_yaml(self) -> str:
        return yaml_file.dump(self.model_dump(mode="json", exclude_none=True))


def dotted(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _validated(raw: dict[str, Any], overrides: Overrides | None, name: str, lines: dict[KeyPath, int]) -> Recipe:
    overridden = [_assign(raw, key, value) for key, value in _pairs(overrides or ())]
    try:
        return Recipe.model_validate(raw)
    except ValidationError as error:
        path, problem = _explain(error, raw)
    if any(path[: len(each)] == each or (path and each[: len(path)] == path) for each in overridden):
        where = f"{name}, with its overrides"
    else:
        line = next((lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in lines), None)
        where = f"{name}, line {line}" if line else name
    raise InputError(f"{where}: {'.'.join(map(str, path))}{': ' if path else ''}{problem}")


def _pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from overrides.items()
        return
    for text in [overrides] if isinstance(overrides, str) else overrides:
        key, mark, value = text.partition("=")
        if not mark or not key:
            raise InputError(f"the override {text!r} must be KEY=VALUE, such as train.iterations=100")
        yield key, yaml_file.parse(value, f"the override {key}")[0]


def _assign(raw: dict[str, Any], key: str, value: Any) -> KeyPath:
    *parents, last = words = key.strip().lower().split(".")
    if len(words) > yaml_file.MAX_DEPTH:
        raise InputError(f"an override's key is nested deeper than {yaml_file.MAX_DEPTH}")
    node: Any = raw
    path: list[str | int] = []
    for word in words:
        step: Any = word
        if isinstance(node, list):
            if not word.isdecimal() or int(word) >= len(node):
                raise InputError(f"the override {key}: {word} must be a position from 0 to {len(node) - 1}")
            step = int(word)
        elif not isinstance(node, dict):
            raise InputError(f"the override {key}: {'.'.join(map(str, path))} is a single value; set it whole")
        path.append(step)
        if len(path) < len(words):
            child = node[step] if isinstance(node, list) else node.get(step)
            if isinstance(child, str) and isinstance(step, int):  # a source's short form
                child = {"path": child}
            node[step] = {} if child is None else list(child) if isinstance(child, tuple) else child
            node = node[step]
    if parents == ["model"] and last in _REVISIONS and node.get(last) != value:
        node.pop(_REVISIONS[last], None)
    for section, keys in _ALTERNATIVES:
        if parents == [section] and last in keys and value is not None:
            node.update(dict.fromkeys(keys))
    node[path[-1]] = dict(value) if isinstance(value, Mapping) else value
    return tuple(path)


def _explain(error: ValidationError, raw: dict[str, Any]) -> tuple[KeyPath, str]:
    """The most telling of the complaints, with its key. A union complains once for each of its forms."""
    found = []
    for each in error.errors():
        node: Any = raw
        path: list[str | int] = []
        for step in each["loc"]:
            in_list = isinstance(node, list | tuple) and isinstance(step, int) and step < len(node)
            if in_list or (isinstance(node, dict) and step in node):
                node = node[step]
                path.append(step)
        message = each["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
        if each["type"] == "unknown_key":
            return (*path, each["ctx"]["key"]), message
        if each["type"] == "missing" and isinstance(key := each["loc"][-1], str):
            where = path if node is None else [*path, key]  # a key without a value is in the path already
            return tuple(where), "is missing; add " + ("train.iterations" if key == "train" else "it")
        if not isinstance(node, dict):
            message = message.split(", unable")[0].replace("a valid tuple", "a list")
            message = "must be a mapping of keys" if each["type"] == "model_type" else message
        found.append((tuple(path), message, node))
    deepest, _, node = max(found, key=lambda each: len(each[0]))
    problem = ", or ".join(dict.fromkeys(message for other, message, _ in found if other == deepest))
    return deepest, problem if isinstance(node, dict) else f"{problem} (found {repr(node)[:80]})"
