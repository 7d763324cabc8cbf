"""What a run minimises: from a micro-batch's hidden states to a summed loss, its weight and further metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from packtrain_models.config import ModelConfig
from packtrain_models.output import Outputs
from packtrain_models.parameters import ParameterTable


class Loss(NamedTuple):
    """Sums over a micro-batch, which may have nothing to train. The rank divides by the global batch's weight."""

    total: Tensor
    weight: float  # such as the number of trained tokens
    metrics: Mapping[str, Tensor] = {}


class Objective(Protocol):
    """It needs no knowledge of the layout. Its class is called without arguments, on the driver and on each rank."""

    metrics: Sequence[str]  # the names of those that it returns, which become fields of each iteration's record

    def parameters(self, config: ModelConfig) -> ParameterTable:
        """Tensors to add to `config.parameters`, and any of the model's own to replace, as with a frozen copy."""

    def __call__(self, outputs: Outputs) -> Loss: ...


class LanguageModelling:
    metrics = ()

    def parameters(self, config: ModelConfig) -> ParameterTable:
        return {}

    def __call__(self, outputs: Outputs) -> Loss:
        return Loss(outputs.summed_cross_entropy(), len(outputs.batch.trained))


class LossSums:
    """An objective's results as one vector, the loss first, which can be summed over micro-batches and ranks."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self.size = objective, 2 + len(objective.metrics)

    def __call__(self, outputs: Outputs) -> Tensor:
        total, weight, metrics = self._objective(outputs)
        extras = (metrics[name].detach().float() for name in self._objective.metrics)
        return torch.stack((total.float(), torch.full((), float(weight), device=total.device), *extras))

    def means(self, sums: Sequence[float]) -> tuple[dict[str, float], float]:
        """From the vector of a whole batch: `loss` and each metric, and the weight that they were divided by."""
        total, weight, *metrics = sums
        named = zip(("loss", *self._objective.metrics), (total, *metrics), strict=True)
        return {name: value / (weight or 1) for name, value in named}, weight
