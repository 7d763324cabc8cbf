"""What a model's routers have in common, whoever computes their scores: padding, counting, and the balancing loss.

A token's term of the Switch loss is the sum over the experts of its probability times the expert's load, as a multiple
of the mean load. The loads come from the token's own sample or from the last global batch, never from the micro-batch,
so the terms add up to the same at any layout.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from packtrain_models.batch import PADDING, TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.devices.grouped import counts_of
from packtrain_models.layers.dispatch import Sizes
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.routing import Router


@dataclass
class RouterSums:
    """Over a rank's micro-batches of one iteration."""

    factor: Tensor | None  # the gradient of the loss with respect to each token's term; None without such a loss
    counts: dict[Router, Tensor] = field(default_factory=dict)  # of the tokens that chose each expert
    terms: list[Tensor] = field(default_factory=list)  # one for each layer and micro-batch


class Routers:
    def __init__(self, config: ModelConfig, buffers: Mapping[str, Tensor], context: ExchangeGroup) -> None:
        self.context = context
        self.balance = config.balance
        self.buffers = buffers
        self.sums: RouterSums | None = None  # while an iteration's gradients are computed
        self._has_any = bool(config.routers)

    def for_a_pass(self, batch: TokenBatch) -> TokenBatch:
        return replace(batch, routing=Routing(self, batch.samples, batch.sample_count)) if self._has_any else batch


@dataclass
class _Totals:
    """One layer's, over the tiles of a micro-batch. Each is [samples, experts], or has one row for all samples."""

    counts: Any = 0
    probabilities: Any = 0
    load: Tensor | None = None  # once the last tile has passed


class Routing:
    """The pass of one micro-batch, or of one tile. Recomputing a layer neither counts twice nor waits again."""

    def __init__(self, routers: Routers, samples: Tensor, sample_count: int) -> None:
        self._routers = routers
        self._samples = samples
        self._sample_count = sample_count
        self._counted: set[Router] = set()
        self._totals: dict[Router, _Totals] = defaultdict(_Totals)
        self._is_last_tile = True
        self.sizes: dict[Router, list[Sizes]] = {}

    def of_tile(self, tokens: slice, is_last: bool) -> Routing:
        routing = Routing(self._routers, self._samples[tokens], self._sample_count)
        routing._totals = self._totals
        routing._is_last_tile = is_last
        return routing

    def bias(self, router: Router) -> Tensor | None:
        return self._routers.buffers.get(router.bias)

    def settled(
        self, router: Router, chosen: Tensor, weights: Tensor, probabilities: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The experts and weights to compute with, each [tokens, chosen]. The balancing loss goes with the weights.

        Padding gets each expert in turn, with no weight. It would otherwise all fall on the same few.
        """
        is_real = self._samples[:, None] != PADDING
        if sums := self._routers.sums:
            weights = self._with_sums(sums, router, chosen, weights, probabilities)
        in_turn = torch.arange(chosen.numel(), device=chosen.device).view(chosen.shape) % router.experts
        return chosen.where(is_real, in_turn), weights.where(is_real, 0)

    def _with_sums(
        self, sums: RouterSums, router: Router, chosen: Tensor, weights: Tensor, probabilities: Callable[[], Tensor]
    ) -> Tensor:
        by_sample = self._routers.balance == "sample"
        groups = self._sample_count if by_sample else 1
        group = self._samples.clamp(PADDING, None if by_sample else 0)
        counts = counts_of((group[:, None] + 1) * router.experts + chosen, (groups + 1) * router.experts)
        counts = counts.view(-1, router.experts)[1:]  # without the padding's
        is_first_pass = router not in self._counted
        self._counted.add(router)
        if is_first_pass:
            sums.counts[router] = counts.sum(0) + sums.counts.get(router, 0)
        if sums.factor is None:
            return weights
        belongs = group == torch.arange(groups, device=group.device)[:, None]
        summed = belongs.float() @ probabilities()
        totals = self._totals[router]
        if is_first_pass:
            totals.counts = totals.counts + counts
            totals.probabilities = totals.probabilities + summed.detach()
        if is_first_pass and self._is_last_tile:
            totals.load = self._load(router, totals.counts)
            sums.terms.append((totals.probabilities * totals.load).sum())
        if not torch.is_grad_enabled():  # as in the first pass through several tiles
            return weights
        assert totals.load is not None
        return _WithLoss.apply(weights, (summed * totals.load).sum(), sums.factor)

    def _load(self, router: Router, counts: Tensor) -> Tensor:
        if self._routers.balance == "global":
            return self._routers.buffers[router.excess_load] + 1
        counts = self._routers.context.sum_(counts)
        return counts.float() * router.experts / counts.sum(1, keepdim=True).clamp(min=1)


class _WithLoss(torch.autograd.Function):
    """Forward: nothing. Backward: also starts a backward pass from `term`, on whichever stage this layer lies."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, term: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.factor, None
