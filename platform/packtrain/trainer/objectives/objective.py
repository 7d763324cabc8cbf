"""The public interface of an objective. The built-in objectives use nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from packtrain.plugins.objectives import Scorer
from packtrain_models.batch import TokenBatch
from packtrain_models.layers.output import Outputs

__all__ = ["Loss", "Objective", "Outputs", "Scorer", "TokenBatch"]


class Loss(NamedTuple):
    """The loss of a micro-batch, which may have nothing to train. Each tensor may have any shape, and is summed.

    The sums of the whole global batch are divided by its summed weight, however it falls on ranks and micro-batches.
    """

    total: Tensor
    weight: float  # such as the number of trained tokens, or of pairs
    metrics: Mapping[str, Tensor] = {}


class Objective(Protocol):
    """An objective computes the loss. It needs no knowledge of the layout, and keeps no state between calls.

    Its class is called with the recipe's `objective.options`, on the driver and on each rank. It may also have a method
    `count(batch)`, which returns tensors of whole numbers by name. Their sums over the whole global batch are then in
    `outputs.totals`.
    """

    data: Literal["documents", "pairs", "labelled"] = "documents"  # labelled answers have the field `is_desirable`
    scorer: Scorer | None = None  # a frozen model whose log-probabilities it reads
    needs_reference: bool = False  # for pairs, a short form of `scorer = Scorer("initial")`
    fields: Sequence[str] = ()  # the names of the numbers that it reads from each record, with `Outputs.field`
    trains_prompts: bool = False  # for pairs, whether `batch.trained` also has the chosen conversation's other tokens
    estimates_kl: bool = False  # whether `outputs.totals["kl"]` is to have the global batch's KL, as KTO estimates it
    metrics: Sequence[str] = ()  # the names of those that it returns, which become fields of each iteration's record

    def __call__(self, outputs: Outputs) -> Loss:
        """Return the loss of one micro-batch, from the model's outputs."""


def checked_loss(loss: Loss, names: Sequence[str]) -> Loss:
    """Refuse a result that is no `Loss`, has no gradient, or has other metrics than those with these names."""
    if not isinstance(loss, Loss) or not isinstance(loss.total, Tensor):
        raise TypeError(
            f"an objective returns packtrain.Loss(a tensor, its weight), and this one a {type(loss).__name__}"
        )
    if loss.metrics.keys() != set(names) or not all(isinstance(metric, Tensor) for metric in loss.metrics.values()):
        raise TypeError(f"the objective's metrics are {list(names)}, so it must return a tensor for just those")
    if torch.is_grad_enabled() and not loss.total.requires_grad:
        raise TypeError(
            "the objective's loss has no gradient; compute it from `outputs`, even for an empty micro-batch"
        )
    return loss._replace(weight=float(loss.weight))
