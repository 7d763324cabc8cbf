"""The experts' load over the whole global batch: what is recorded of it, and what the balancing makes of it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtrain.metrics.fields import EXPERT_TOKENS_EVERY
from packtrain.node.launch import RunSpec
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.exact.sums import DIGITS, digits_of, values_of
from packtrain_models.batch import TokenBatch
from packtrain_models.layers.model import ModelShard
from packtrain_models.layers.routers import RouterSums


class RoutingTotals(NamedTuple):
    """Holds the routers' statistics for a whole global batch."""

    counts: list[np.ndarray]  # for each sparse layer, the tokens that chose each expert
    terms: float  # the balancing loss, summed over all of those layers and tokens


class Balance:
    """Collects the experts' load in each iteration, and balances it. For a model without experts it does nothing."""

    def __init__(self, run: RunSpec, mesh: Mesh, model: ModelShard) -> None:
        self._run = run
        self._mesh = mesh
        self._model = model
        self._routers = run.config.routers
        self._kind = run.config.balance
        self._has_a_loss = self._kind in ("sample", "global")

    def begin(self, batches: Sequence[TokenBatch], factor: float) -> None:
        """Start collecting an iteration's load.

        `factor` is the balancing loss's weight, times everything that the summed loss is multiplied by.
        """
        if self._routers:
            self._model.routers.sums = RouterSums(
                self._loss_weight_per_token(batches, factor) if self._has_a_loss else None
            )

    def _loss_weight_per_token(self, batches: Sequence[TokenBatch], factor: float) -> Tensor:
        """Return the factor for each token's term of the balancing loss.

        The gradients will be divided by the objective's weight, but this loss is a mean over all tokens. Every rank of
        a tensor-parallel group computes it, and their gradients are summed, except in exact mode.
        """
        mesh = self._mesh
        weight = sum(map(self._objective_weight, batches))
        weight_and_tokens = mesh.send_to_device([weight, 0])
        for batch in batches:
            weight_and_tokens[1] += batch.prefixes.uses.shape[1] if batch.prefixes else (batch.samples >= 0).sum()
        with mesh.clock.waiting():
            global_weight, tokens = mesh.dense_holders.sum_(weight_and_tokens).clamp(min=1)
        copies = 1 if self._run.recipe.train.exact else mesh.tensor.size
        return (global_weight / tokens * (factor / copies)).float()

    def _objective_weight(self, batch: TokenBatch) -> int:
        """Return this rank's contribution to the objective's weight: its pairs, sequences or trained tokens."""
        if pairs := batch.whole.pairs:
            return len(pairs.sources) * (self._mesh.context.index == 0)
        if self._run.objective.weighs_sequences:
            return (len(batch.sequence_bounds) - 1) * (self._mesh.context.index == 0)
        return len(batch.trained)

    def end(self) -> Tensor:
        """Stop collecting, and return this rank's contribution to the sums that `load` reads."""
        sums = self._model.routers.sums
        self._model.routers.sums = None
        zero = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        if sums is None:
            return zero.expand(0)
        counts = [sums.counts.get(router, zero.expand(router.experts)) for router in self._routers]
        terms = digits_of(torch.stack(sums.terms), summed=True) if sums.terms else zero.expand(DIGITS)
        return torch.cat((terms, *counts))

    def load(self, sums: Sequence[float]) -> RoutingTotals:
        """Unpack the result of `end`, once it has been summed over all ranks."""
        ends = itertools.accumulate(router.experts for router in self._routers)
        return RoutingTotals(np.split(np.array(sums[DIGITS:]), list(ends))[:-1], sum(values_of(sums[:DIGITS])))

    def update(self, load: RoutingTotals, rate: float) -> None:
        """Update the routers' balancing buffers. Call this whenever the weights are updated.

        A bias moves by `rate`: down where its expert had more tokens than the mean, and up where it had fewer.
        """
        if self._kind not in ("global", "bias"):
            return
        excess = np.concatenate(
            [(len(counts) * counts - counts.sum()) / max(counts.sum(), 1) for counts in load.counts]
        )
        values = -rate * np.sign(excess) if self._kind == "bias" else excess
        parts = self._mesh.to_device(torch.from_numpy(values).float()).split(
            [router.experts for router in self._routers]
        )
        buffers = self._model.stored_buffers
        if self._kind == "bias":
            torch._foreach_add_([buffers[router.bias] for router in self._routers], parts)
        else:
            torch._foreach_copy_([buffers[router.excess_load] for router in self._routers], parts)
        self._model.take_buffers()

    def fields(self, load: RoutingTotals, iteration: int) -> dict[str, Any]:
        """Return the metrics record's fields on the experts' load."""
        if not self._routers:
            return {}
        layers = list(zip(self._routers, load.counts, strict=True))
        tokens = sum(counts.sum() / router.chosen for router, counts in layers)
        fields: dict[str, Any] = {"max_expert_load": None, "idle_experts": None}
        if self._has_a_loss:
            fields["balance_loss"] = float(load.terms / tokens) if tokens else None
        if not tokens:
            return fields
        fields["max_expert_load"] = max(float(counts.max() / counts.mean()) for counts in load.counts)
        fields["idle_experts"] = sum(int((counts == 0).sum()) for counts in load.counts)
        is_due = iteration in (1, self._run.iterations) or iteration % EXPERT_TOKENS_EVERY == 0
        if is_due and self._mesh.rank == 0:  # the first rank's fields are the ones that are kept
            fields["expert_tokens"] = {str(router.layer): counts.astype(int).tolist() for router, counts in layers}
        return fields
