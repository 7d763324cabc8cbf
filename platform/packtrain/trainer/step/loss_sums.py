"""An objective's results as numbers that can be summed over micro-batches and ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain.plugins.objectives import ObjectiveCode
from packtrain.plugins.user_code import users_call
from packtrain.recipe.learning import ObjectiveSection
from packtrain.trainer.exact.sums import DIGITS, digits_of, values_of
from packtrain.trainer.objectives.objective import Outputs, checked_loss
from packtrain_models.batch import TokenBatch


class LossMeans(NamedTuple):
    """Holds an objective's results for a whole global batch."""

    values: dict[str, float]  # `loss` and each of the objective's metrics
    weight: float  # what the values were divided by
    by_source: dict[str, float | None]  # the loss of each named source; None if it had no part in the batch
    tokens: int  # the number of trained tokens
    pairs: int


class LossSums:
    """Calls the objective and packs its results into one vector, which can be summed over micro-batches and ranks.

    The vector has the loss, its weight, the trained tokens, the pairs, each metric, each source's loss, and each
    source's count.
    """

    def __init__(
        self, code: ObjectiveCode, sources: Sequence[str], exact: bool = False, section: ObjectiveSection | None = None
    ) -> None:
        self.section = section
        self._objective = code.create(section)
        self._code = code
        self._sources = sources
        self._metrics = tuple(getattr(self._objective, "metrics", ()))
        self._exact = exact
        self.totals: Mapping[str, Tensor] = {}  # of the global batch in hand
        self.size = (4 + len(self._metrics) + 2 * len(sources)) * (DIGITS if exact else 1)

    @property
    def cross_entropy(self) -> str | None:
        """This names the mean that is the cross-entropy, and so gives a perplexity. It is None if there is none."""
        if self._code.is_built_in and "cross_entropy" in self._metrics:
            return "cross_entropy"
        return "loss" if self._code.kind == "lm" else None

    def term(self, result: Tensor) -> Tensor:
        """Return a micro-batch's result in the form that is summed."""
        return digits_of(result.detach()).flatten() if self._exact else result.detach()

    def _calling(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._code.is_built_in else users_call("objective", self._code.modules)

    def counts(self, shares: Sequence[TokenBatch]) -> dict[str, Tensor]:
        """Return what the objective counts in these micro-batches, summed in fp64. Most objectives count nothing."""
        if not hasattr(self._objective, "count"):
            return {}
        with self._calling():
            counted = [self._objective.count(share.whole) for share in shares]
        return {name: torch.stack([each[name].double().sum() for each in counted]).sum() for name in counted[0]}

    def __call__(self, outputs: Outputs) -> Tensor:
        """Call the objective, and return its results for this micro-batch as a vector."""
        outputs.totals = self.totals
        with self._calling():
            summed_loss, weight, metrics = checked_loss(self._objective(outputs), self._metrics)
        batch = outputs.batch
        counts = weight, len(batch.trained), len(batch.pairs.sources) if batch.pairs else 0
        extras = (metrics[name].detach().float().sum() for name in self._metrics)
        sums = torch.stack(
            (
                summed_loss.float().sum(),
                *(summed_loss.new_full((), count, dtype=torch.float32) for count in counts),
                *extras,
            )
        )
        if not self._sources:
            return sums
        parts = outputs.scored
        sources = batch.sources
        if batch.pairs and summed_loss.shape == batch.pairs.sources.shape:
            parts = summed_loss.detach().float()
            sources = batch.pairs.sources
        elif self._code.weighs_sequences:
            parts = summed_loss.detach().float()
            sources = sources[batch.sequence_bounds[:-1]]
        if parts is None:
            return F.pad(sums, (0, 2 * len(self._sources)))
        belongs = sources == torch.arange(len(self._sources), device=sums.device)[:, None]
        return torch.cat((sums, parts.where(belongs, 0).sum(1), belongs.sum(1)))

    def means(self, sums: Sequence[float]) -> LossMeans:
        """Turn the vector that was summed over the global batch into means."""
        summed_loss, weight, tokens, pairs, *rest = values_of(sums) if self._exact else sums
        metrics = rest[: len(self._metrics)]
        by_source = rest[len(self._metrics) :]
        named = zip(("loss", *self._metrics), (summed_loss, *metrics), strict=True)
        parts = zip(self._sources, by_source, by_source[len(self._sources) :], strict=False)
        losses = {name: loss / count if count else None for name, loss, count in parts}
        return LossMeans(
            {name: value / (weight or 1) for name, value in named}, weight, losses, round(tokens), round(pairs)
        )
