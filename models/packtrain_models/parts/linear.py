"""A linear layer's tensors, and the rule for what it keeps for the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from packtrain_models.parameters import ParameterTable, TensorSpec, lora_names, trains
from packtrain_models.placement import WHOLE_BETWEEN_LAYERS, Units, cut_along


def column_tensors(module: str, inputs: int, outputs: Sequence[Units], bias: bool) -> dict[str, TensorSpec]:
    """Of a column-parallel layer: each rank computes its own share of the outputs."""
    rows = sum(section.size for section in outputs)
    placement = cut_along(0, *outputs)
    tensors = {f"{module}.weight": TensorSpec((rows, inputs), placement)}
    if bias:
        tensors[f"{module}.bias"] = TensorSpec((rows,), placement, initial="zeros")
    return tensors


def row_tensors(module: str, inputs: Units, outputs: int, bias: bool) -> dict[str, TensorSpec]:
    """Of a row-parallel layer: each rank has its own share of the inputs, and the bias is added after their sum."""
    tensors = {f"{module}.weight": TensorSpec((outputs, inputs.size), cut_along(1, inputs))}
    if bias:
        tensors[f"{module}.bias"] = TensorSpec((outputs,), WHOLE_BETWEEN_LAYERS, initial="zeros")
    return tensors


class LinearUse(NamedTuple):
    """What the backward pass needs of a linear layer. The layer and the memory estimate both go by this.

    It follows from the parameter table, so every rank of a group decides alike.
    """

    trains: bool  # any of its tensors
    weight_trains: bool
    reads_input: bool  # in the backward pass, for the gradient of a matrix
    keeps_input: bool  # otherwise it computes the input again from what came before, if it reads it at all
    lora_columns: int

    @classmethod
    def of(cls, table: ParameterTable, modules: Sequence[str], recompute: str) -> LinearUse:
        """`modules` are the projections that the layer fuses."""
        downs, ups = zip(*map(lora_names, modules), strict=True)
        weight_trains = any(trains(table, f"{module}.weight") for module in modules)
        reads_input = weight_trains or any(trains(table, name) for name in downs)
        others = (*ups, *(f"{module}.bias" for module in modules))
        return cls(
            trains=reads_input or any(trains(table, name) for name in others),
            weight_trains=weight_trains,
            reads_input=reads_input,
            # An input is not worth keeping for the small gradient of a LoRA matrix alone.
            keeps_input=weight_trains and recompute != "selective",
            lora_columns=sum(table[name].shape[0] for name in downs if name in table),
        )

    @property
    def recomputes_input(self) -> bool:
        return self.reads_input and not self.keeps_input
