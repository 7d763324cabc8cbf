"""The parameter table: each whole tensor of a model, once. Imports no torch, so that the driver need not either.

The layers make their parameters from it, and initialising, loading, saving, exporting, clipping and the memory
estimate all read it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

EMBEDDING, FINAL_NORM, OUTPUT = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
# By a frozen table, the rows of its new tokens. The names are PEFT's.
NEW_ROWS = {table: table.replace("weight", "token_adapter.trainable_tokens_delta") for table in (EMBEDDING, OUTPUT)}
ADAMW_SLOTS = ("exp_avg", "exp_avg_sq")


def lora_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def is_adapter(name: str) -> bool:
    """Whether it is a tensor that an export merges into the model's own."""
    return name.endswith(lora_names("")) or name in NEW_ROWS.values()


class Split(enum.StrEnum):
    """How tensor parallelism divides a tensor. Of the kinds that stay whole, some need their gradients summed."""

    WHOLE = enum.auto()  # every rank applies it to the same values
    WHOLE_BETWEEN_LAYERS = enum.auto()  # under sequence parallelism, each rank applies it to other tokens
    WHOLE_FOR_HEADS = enum.auto()  # each rank applies it to its own attention heads, or its own part of the MLP
    WHOLE_FOR_VOCABULARY = enum.auto()  # each rank uses the rows of its own tokens
    VOCABULARY_ROWS = enum.auto()
    QUERY_ROWS = enum.auto()
    KV_ROWS = enum.auto()
    MLP_ROWS = enum.auto()
    QUERY_COLUMNS = enum.auto()
    MLP_COLUMNS = enum.auto()

    @property
    def is_whole(self) -> bool:
        return self.startswith(Split.WHOLE)


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    split: Split = Split.WHOLE
    layer: int | Literal["input", "output"] = "output"  # it lives on the pipeline stage that has this
    initial: Literal["normal", "ones", "zeros", "uniform"] = "normal"  # uniform: as torch's Linear
    trains: bool = True
    slots: tuple[str, ...] = ADAMW_SLOTS  # the optimiser's tensors of the same shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kinds(self) -> tuple[str, ...]:
        """What a saved state holds of it. A frozen tensor is read from the initial weights again."""
        return ("weight", *self.slots) if self.trains else ()

    def frozen(self) -> TensorSpec:
        return replace(self, trains=False, slots=())


def is_deferrable(name: str, spec: TensorSpec) -> bool:
    """Whether a pipeline stage may put its gradient off: that of a projection's or the output layer's own matrix."""
    return len(spec.shape) > 1 and not spec.split.is_whole and not is_adapter(name)


ParameterTable = Mapping[str, TensorSpec]  # by Hugging Face name, in the order of the forward pass


def table_to_json(table: ParameterTable) -> dict[str, Any]:
    return {name: asdict(spec) for name, spec in table.items()}


def table_from_json(stored: Mapping[str, Any]) -> ParameterTable:
    return {
        name: TensorSpec(
            **each | {"shape": tuple(each["shape"]), "split": Split(each["split"]), "slots": tuple(each["slots"])}
        )
        for name, each in stored.items()
    }
