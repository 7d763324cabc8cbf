"""The seam for a linear layer's weight: how it is stored, and its three products."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import matmul
from packtrain_models.layers.collectives import Product
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.gradient_buffers import add_weight_gradient


class Weight(Protocol):
    """A rank's part of a matrix [outputs, inputs], which may be several of the parameter table's stacked by rows.

    ZeRO-3 swaps a parameter's data between the passes, so a weight must read its parameters anew for each product.
    """

    @property
    def parameters(self) -> Sequence[Tensor]: ...

    def matrix(self) -> Tensor:
        """In the orientation that it is stored in."""

    def forward(self) -> Product:
        """From the layer's input to its output."""

    def backward(self) -> Product:
        """From the output's gradient to the input's."""

    def add_gradient(self, grad: Tensor, x: Tensor) -> None:
        """Add the product of the output's gradient and the input to the gradient of whatever trains."""


def register_stacked(
    owner: nn.Module, attribute: str, config: ModelConfig, execution: Execution, names: Sequence[str]
) -> list[nn.Parameter]:
    """Gives `owner` one parameter for each run of tensors that train alike. A rank may have no rows of a run."""
    runs = [list(run) for _, run in itertools.groupby(names, lambda name: config.parameters[name].training)]
    held = [run for run in runs if any(execution.rows(config, name) for name in run)]
    parameters = [execution.parameter(config, *run) for run in held]
    for number, parameter in enumerate(parameters):
        owner.register_parameter(f"{attribute}_{number}" if number else attribute, parameter)
    return parameters


def stacked(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), dim)


class StackedWeight:
    """In the training precision, or in four bits and widened for each product. It has several parameters only where
    some of its tensors are frozen."""

    def __init__(self, owner: nn.Module, config: ModelConfig, execution: Execution, names: Sequence[str]) -> None:
        self.parameters = register_stacked(owner, "weight", config, execution, names)
        self._execution = execution

    def matrix(self) -> Tensor:
        return stacked([self._execution.values(each) for each in self.parameters])

    def forward(self) -> Product:
        return _by(self.matrix().T)

    def backward(self) -> Product:
        return _by(self.matrix())

    def add_gradient(self, grad: Tensor, x: Tensor) -> None:
        rows = [blocks.shape[0] if (blocks := sharding_of(each).blocks) else len(each) for each in self.parameters]
        for parameter, part in zip(self.parameters, grad.split(rows, 1), strict=True):
            if parameter.requires_grad:
                self._execution.deferral.add(parameter, functools.partial(add_weight_gradient, parameter, part, x))


class TransposedWeight(StackedWeight):
    """Stored as [inputs, outputs], as in GPT-2."""

    def forward(self) -> Product:
        return _by(self.matrix())

    def backward(self) -> Product:
        return _by(self.matrix().T)

    def add_gradient(self, grad: Tensor, x: Tensor) -> None:
        if self.parameters[0].requires_grad:
            add_weight_gradient(self.parameters[0], x, grad)


def _by(matrix: Tensor) -> Product:
    return Product(matrix.shape[1], lambda x, out: matmul(x, matrix, out))
