"""The tensors of column- and row-parallel linear layers."""

from __future__ import annotations

from collections.abc import Sequence

from packtrain_models.parameters import TensorSpec
from packtrain_models.placement import WHOLE_BETWEEN_LAYERS, Units, cut_along


def column_tensors(module: str, inputs: int, outputs: Sequence[Units], bias: bool) -> dict[str, TensorSpec]:
    """Return the tensors of a column-parallel layer, in which each rank computes its share of the outputs."""
    rows = sum(section.size for section in outputs)
    placement = cut_along(0, *outputs)
    tensors = {f"{module}.weight": TensorSpec((rows, inputs), placement)}
    if bias:
        tensors[f"{module}.bias"] = TensorSpec((rows,), placement, initial="zeros")
    return tensors


def row_tensors(module: str, inputs: Units, outputs: int, bias: bool) -> dict[str, TensorSpec]:
    """Return the tensors of a row-parallel layer.

    Each rank has its share of the inputs, and the bias is added after the ranks' results are summed.
    """
    tensors = {f"{module}.weight": TensorSpec((outputs, inputs.size), cut_along(1, inputs))}
    if bias:
        tensors[f"{module}.bias"] = TensorSpec((outputs,), WHOLE_BETWEEN_LAYERS, initial="zeros")
    return tensors
