"""What a run minimises: from a micro-batch's hidden states to a summed loss, its weight and further metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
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


class Means(NamedTuple):
    """Of a whole batch."""

    values: dict[str, float]  # `loss` and each of the objective's metrics
    weight: float  # that they were divided by
    by_source: dict[str, float | None]  # the loss of each named source; None if it had no part in the batch


class LossSums:
    """An objective's results as one vector, the loss first, which can be summed over micro-batches and ranks."""

    def __init__(self, objective: Objective, sources: Sequence[str]) -> None:
        self._objective, self._sources = objective, sources
        self.size = 2 + len(objective.metrics) + 2 * len(sources)

    def __call__(self, outputs: Outputs) -> Tensor:
        total, weight, metrics = self._objective(outputs)
        extras = (metrics[name].detach().float() for name in self._objective.metrics)
        sums = torch.stack((total.float(), torch.full((), float(weight), device=total.device), *extras))
        if not self._sources:
            return sums
        if outputs.scored is None:
            return F.pad(sums, (0, 2 * len(self._sources)))
        belongs = outputs.batch.sources == torch.arange(len(self._sources), device=sums.device)[:, None]
        return torch.cat((sums, outputs.scored.where(belongs, 0).sum(1), belongs.sum(1)))

    def means(self, sums: Sequence[float]) -> Means:
        total, weight, *rest = sums
        metrics, by_source = rest[: len(self._objective.metrics)], rest[len(self._objective.metrics) :]
        named = zip(("loss", *self._objective.metrics), (total, *metrics), strict=True)
        parts = zip(self._sources, by_source, by_source[len(self._sources) :], strict=False)
        losses = {name: loss / count if count else None for name, loss, count in parts}
        return Means({name: value / (weight or 1) for name, value in named}, weight, losses)
