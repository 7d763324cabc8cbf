"""A phase: changes to a recipe that hold from an iteration on."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field, field_serializer, field_validator

from packtrain.recipe.data import IN_MEMORY, is_dataset
from packtrain.recipe.layout import Memory, Parallel
from packtrain.recipe.learning import Optim
from packtrain.recipe.sections import Count, Section

MOST_PHASES = 1000
LENGTH_KEYS = ("train.iterations", "train.tokens", "train.epochs")
# These decide only how fast the run goes. Where a phase changes one, or the RoPE settings, the ranks start anew.
LAYOUT_KEYS = (*(f"parallel.{key}" for key in Parallel.model_fields), *(f"memory.{key}" for key in Memory.model_fields))
# With `parallel.devices`, the run chooses those of these keys that the recipe omits.
CHOOSABLE_KEYS = tuple(key for key in LAYOUT_KEYS if key not in ("parallel.devices", "parallel.accelerators"))
ROPE_KEYS = tuple(
    f"model.config.{key}" for key in ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
)
CHANGEABLE = (
    "batch.global_size",
    "batch.micro_size",
    "data.seq_len",
    *(f"optim.{key}" for key in Optim.model_fields if key not in ("kind", "options", "path")),
    "objective.z_loss",
    "objective.lm_weight",
    *LENGTH_KEYS,
    "train.skip_spikes",
    "moe.balance_weight",
    *LAYOUT_KEYS,
    *ROPE_KEYS,
)
SOURCE_KEY = re.compile(r"data\.sources\.([0-9]{1,6})(?:\.(.+))?")


class Phase(Section):
    start: Count
    set: dict[str, Any] = Field(min_length=1)

    @field_validator("set")
    @classmethod
    def _by_dotted_key(cls, changes: dict[str, Any]) -> dict[str, Any]:
        return dict(_flattened(changes, ""))

    @field_serializer("set")
    def _without_datasets(self, changes: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in changes.items() if not key.endswith(".dataset")}


def _flattened(changes: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in changes.items():
        key = prefix + str(name).strip().lower()
        if isinstance(value, Mapping) and key not in (*ROPE_KEYS, "optim.groups"):
            yield from _flattened(value, f"{key}.")
            continue
        if (found := SOURCE_KEY.fullmatch(key)) and not found[2]:  # a source's short form
            key += ".path"
        if is_dataset(value):
            source = key.rpartition(".")[0]
            yield from ((f"{source}.path", IN_MEMORY), (f"{source}.dataset", value))
        else:
            yield key, os.fspath(value) if isinstance(value, os.PathLike) else value


def refusal(key: str, sources: int) -> str | None:
    """Return why a phase cannot set this key, or None if it can. The phases before it have `sources` sources."""
    if found := SOURCE_KEY.fullmatch(key):
        if int(found[1]) < sources and found[2] != "weight":
            return f"a phase can change only a source's weight; to add one, set data.sources.{sources}"
        return None
    if key in CHANGEABLE:
        return None
    if whole := next((each for each in ROPE_KEYS if key.startswith(f"{each}.")), None):
        return f"a phase sets {whole} whole, as a mapping of all of its keys"
    if key.startswith("optim.groups."):
        return "a phase sets optim.groups whole, as a list of all groups"
    if close := difflib.get_close_matches(key, CHANGEABLE, n=1, cutoff=0.85):
        return f"unknown key; did you mean {close[0]}?"
    return (
        "a phase cannot set this key. It can set batch.global_size, batch.micro_size, data.seq_len, "
        "data.sources.N.weight, a new data.sources.N, the keys of parallel and memory, those of optim but its kind, "
        "objective.z_loss and lm_weight, moe.balance_weight, train.skip_spikes, the run's length, and in "
        "model.config rope_theta, rope_scaling, "
        "rope_parameters and max_position_embeddings"
    )
