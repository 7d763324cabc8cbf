"""The public interface of an objective. The built-in objectives use nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from packtrain.plugins.objectives import Scorer
from packtrain_models.layers.output import Outputs

__all__ = ["Loss", "Objective", "Outputs", "Scorer"]


class Loss(NamedTuple):
    """The loss of a micro-batch, which may have nothing to train. Each tensor may have any shape, and is summed.

    The sums of the whole global batch are divided by its summed weight, however it falls on ranks and micro-batches.
    """

    total: Tensor
    weight: float  # such as the number of trained tokens, or of pairs
    metrics: Mapping[str, Tensor] = {}


class Objective(Protocol):
    """What a run minimises. It needs no knowledge of the layout, and keeps no state from one call to the next.

    Its class is called with the recipe's `objective.options`, on the driver and on each rank.
    """

    data: Literal["documents", "pairs"] = "documents"
    scorer: Scorer | None = None  # a frozen model whose log-probabilities it reads
    needs_reference: bool = False  # for pairs, a short form of `scorer = Scorer("initial")`
    fields: Sequence[str] = ()  # the names of the numbers that it reads from each record, with `Outputs.field`
    metrics: Sequence[str] = ()  # the names of those that it returns, which become fields of each iteration's record

    def __call__(self, outputs: Outputs) -> Loss:
        """Return the loss of one micro-batch, from the model's outputs."""
