"""The seam between a layer and the way that its matrix is stored.

Linear layers, experts, routers, the embeddings and the output layer all hold a `Weight`. `lora.py` wraps any of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packtrain_models.blocks import Blocks, Runs
from packtrain_models.config import ModelConfig
from packtrain_models.devices.products import ALL, Products
from packtrain_models.layers.deferral import Deferral
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.gradient_buffers import GradientBuffers
from packtrain_models.quantization import SCALE_BYTES


class Weight(Protocol):
    """A rank's part of a matrix [outputs, inputs], or of a stack [experts, outputs, inputs].

    ZeRO-3 swaps a parameter's data between the passes, so a weight must read its parameters anew for each product.
    """

    @property
    def parameters(self) -> Sequence[Tensor]: ...

    def matrix(self, part: slice = ALL) -> Tensor:
        """Return this range of the first dimension in the training precision. It may be a copy, so do not keep it."""

    def add_gradient(self, products: Products, buffers: GradientBuffers, grad: Any, x: Any, scale: float = 1.0) -> None:
        """Add to the gradient of whatever trains, given the input `x` and the gradient of `scale * x @ matrix.T`."""


class DenseWeight:
    """One parameter in the training precision."""

    def __init__(self, parameter: Tensor, deferral: Deferral) -> None:
        self.parameters = [parameter]
        self._deferral = deferral if sharding_of(parameter).kind.deferrable else Deferral()

    def matrix(self, part: slice = ALL) -> Tensor:
        return self.parameters[0] if part == ALL else self.parameters[0][part]

    def add_gradient(self, products: Products, buffers: GradientBuffers, grad: Any, x: Any, scale: float = 1.0) -> None:
        (parameter,) = self.parameters

        def add() -> None:
            accumulator, overwrite = buffers.part_of(parameter, products.part)
            products.add_outer_(accumulator, grad, x, scale, overwrite)

        if parameter.requires_grad:
            self._deferral.add(parameter, add)


class QuantizedWeight:
    """One frozen parameter of bytes, in any `Quantization`. It is dequantised for each product."""

    def __init__(self, parameter: Tensor, blocks: Blocks, dtype: torch.dtype) -> None:
        self.parameters = [parameter]
        self._blocks = blocks
        self._dtype = dtype

    def matrix(self, part: slice = ALL) -> Tensor:
        blocks = self._blocks
        length, *inner, columns = blocks.shape
        top, bottom = (math.prod(inner) * index for index in part.indices(length)[:2])
        if blocks.rows_have_one_offset:
            runs = blocks.runs[0]
            rows = _values_in(runs, self._dequantized(slice(top * runs.blocks_per_run, bottom * runs.blocks_per_run)))
        else:
            by_runs = zip(blocks.runs, self._dequantized(ALL).split([runs.blocks for runs in blocks.runs]), strict=True)
            rows = torch.cat([_values_in(runs, values).reshape(-1, columns) for runs, values in by_runs])[top:bottom]
        if len(rows) < bottom - top:  # the rank has room for one more expert than it holds
            rows = F.pad(rows, (0, 0, 0, bottom - top - len(rows)))
        return rows.unflatten(0, (-1, *inner))

    def _dequantized(self, wanted: slice) -> Tensor:
        """Return [blocks, block_size] for this range of the parameter's blocks."""
        quantization = self._blocks.quantization
        packed = self.parameters[0].detach()
        sizes = self._blocks.count * quantization.code_bytes, self._blocks.count * SCALE_BYTES
        codes, scales, _ = packed.split((*sizes, len(packed) - sum(sizes)))
        scales = scales.view(-1, SCALE_BYTES)[wanted]
        if not len(scales):
            return scales.new_empty(0, quantization.block_size, dtype=self._dtype)
        if scales.storage_offset() % SCALE_BYTES:  # a format's codes need not end where an fp32 number can begin
            scales = scales.clone()
        scales = scales.view(torch.float32)[:, 0]
        return quantization.dequantize(codes.view(-1, quantization.code_bytes)[wanted], scales, self._dtype)

    def add_gradient(self, products: Products, buffers: GradientBuffers, grad: Any, x: Any, scale: float = 1.0) -> None:
        """Do nothing, since a quantised weight is frozen."""


def _values_in(runs: Runs, dequantized: Tensor) -> Tensor:
    """Return [runs, length], leaving out the values that a run's first and last blocks have of its neighbours."""
    values = dequantized.view(-1, runs.blocks_per_run * runs.block_size)
    if runs.have_one_offset:
        return values.narrow(1, runs.start % runs.block_size, runs.length)
    offsets = (runs.start + runs.step * torch.arange(runs.count, device=values.device)) % runs.block_size
    return values.gather(1, offsets[:, None] + torch.arange(runs.length, device=values.device))


class TransposedWeight:
    """A weight that is stored as [inputs, outputs], as in GPT-2, in gpt-oss's experts and in every embedding."""

    def __init__(self, stored: Weight) -> None:
        self.parameters = stored.parameters
        self._stored = stored

    def matrix(self, part: slice = ALL) -> Tensor:
        """Return the stored weight transposed. Only a stack of experts can be taken in parts."""
        return self._stored.matrix(part).mT

    def add_gradient(self, products: Products, buffers: GradientBuffers, grad: Any, x: Any, scale: float = 1.0) -> None:
        self._stored.add_gradient(products, buffers, x, grad, scale)


class FusedWeight:
    """Weights joined by rows, for fused projections that cannot share a parameter since only some are frozen."""

    def __init__(self, weights: Sequence[Weight], rows: Sequence[int]) -> None:
        self.parameters = [parameter for weight in weights for parameter in weight.parameters]
        self._weights = weights
        self._rows = rows

    def matrix(self, part: slice = ALL) -> Tensor:
        return torch.cat([weight.matrix() for weight in self._weights])[part]

    def add_gradient(self, products: Products, buffers: GradientBuffers, grad: Any, x: Any, scale: float = 1.0) -> None:
        for weight, columns in zip(self._weights, grad.split(self._rows, 1), strict=True):
            weight.add_gradient(products, buffers, columns, x, scale)


def weight_in(parameter: Tensor, execution: Execution) -> Weight:
    """Return the implementation for a parameter that `Execution.parameter` has made."""
    blocks = sharding_of(parameter).blocks
    return QuantizedWeight(parameter, blocks, execution.dtype) if blocks else DenseWeight(parameter, execution.deferral)


def build_weight(
    owner: nn.Module, attribute: str, config: ModelConfig, execution: Execution, names: Sequence[str]
) -> Weight:
    """Give `owner` the parameters for these tensors of the table, and return them as one weight, joined by rows."""
    parameters = register_fused(owner, attribute, config, execution, names)
    weights = [weight_in(parameter, execution) for parameter in parameters]
    if len(weights) == 1:
        return weights[0]
    return FusedWeight(
        weights, [sum(box.shape[0] for _, box in sharding_of(parameter).slices) for parameter in parameters]
    )


def register_fused(
    owner: nn.Module, attribute: str, config: ModelConfig, execution: Execution, names: Sequence[str]
) -> list[nn.Parameter]:
    """Give `owner` one parameter for each run of these tensors that are treated alike, if this rank has rows of it."""
    runs = [list(run) for _, run in itertools.groupby(names, lambda name: config.parameters[name].treatment)]
    held = [run for run in runs if any(execution.rows(config, name) for name in run)]
    return [
        execution.register(owner, f"{attribute}_{number}" if number else attribute, config, *run)
        for number, run in enumerate(held)
    ]


def joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate the tensors, without a copy if there is only one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), dim)
