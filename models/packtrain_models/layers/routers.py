"""What a model's routers have in common, whoever computes their scores: padding, counting, and the balancing loss.

A token's term of the Switch loss is the sum over the experts of its probability times the expert's load, as a multiple
of the mean load. The loads come from the token's own sample or from the last global batch, never from the micro-batch,
so the terms add up to the same at any layout. A token of a shared prefix counts once for each document that has it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from packtrain_models.batch import PADDING, TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.devices.grouped import counts_of
from packtrain_models.layers.dispatch import DispatchSizes
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.routing import Router


@dataclass
class RouterSums:
    """What the routers add up over a rank's micro-batches of one iteration."""

    factor: Tensor | None  # the gradient of the loss with respect to each token's term; None without such a loss
    counts: dict[Router, Tensor] = field(default_factory=dict)  # of the tokens that chose each expert
    terms: list[Tensor] = field(default_factory=list)  # one for each layer and micro-batch


class Routers:
    """The state that all of a rank's routers share, from one pass to the next."""

    def __init__(self, config: ModelConfig, buffers: Mapping[str, Tensor], context_group: ExchangeGroup) -> None:
        self.context_group = context_group
        self.balance = config.balance
        self.buffers = buffers
        self.sums: RouterSums | None = None  # while an iteration's gradients are computed
        self._has_any = bool(config.routers)

    def begin_pass(self, tiles: Sequence[TokenBatch]) -> Sequence[Routing | None]:
        """Return the routing of each of a micro-batch's tiles, or None for each if the model has no experts."""
        loads: dict[Router, _LayerLoad] = defaultdict(_LayerLoad)
        return [Routing(self, tile, loads, tile is tiles[-1]) if self._has_any else None for tile in tiles]


@dataclass
class _LayerLoad:
    """One layer's sums over the tiles of a micro-batch. Each is [samples, experts], or has one row for all samples."""

    counts: Any = 0
    probabilities: Any = 0
    load: Tensor | None = None  # once the last tile has passed


class Routing:
    """One tile's pass through the routers.

    It remembers enough that recomputing a layer neither counts its tokens twice nor waits for the device again.
    """

    def __init__(
        self, routers: Routers, tile: TokenBatch, loads: Mapping[Router, _LayerLoad], is_last_tile: bool
    ) -> None:
        self._routers = routers
        self._tile = tile
        self._loads = loads
        self._is_last_tile = is_last_tile
        self._counted: set[Router] = set()
        self.sizes: dict[Router, list[DispatchSizes]] = {}

    def bias(self, router: Router) -> Tensor | None:
        """Return the bias that is added to this router's scores before the experts are chosen, if it has one."""
        return self._routers.buffers.get(router.bias)

    def mask_padding_and_add_balance_loss(
        self, router: Router, chosen: Tensor, weights: Tensor, probabilities: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the experts and the weights to compute with, each [tokens, chosen].

        The weights' backward pass also starts that of the balancing loss. Padding gets each expert in turn, with no
        weight, since it would otherwise all fall on the same few.
        """
        is_real = self._tile.samples[:, None] != PADDING
        if sums := self._routers.sums:
            weights = self._count_and_add_loss(sums, router, chosen, weights, probabilities)
        in_turn = torch.arange(chosen.numel(), device=chosen.device).view(chosen.shape) % router.experts
        return chosen.where(is_real, in_turn), weights.where(is_real, 0)

    def _count_and_add_loss(
        self, sums: RouterSums, router: Router, chosen: Tensor, weights: Tensor, probabilities: Callable[[], Tensor]
    ) -> Tensor:
        by_sample = self._routers.balance == "sample"
        groups = self._tile.sample_count if by_sample else 1
        prefixes = self._tile.prefixes
        samples = prefixes.uses[1] if prefixes else self._tile.samples
        chosen_by_use = chosen[prefixes.uses[0]] if prefixes else chosen
        group = samples.clamp(PADDING, None if by_sample else 0)
        counts = counts_of((group[:, None] + 1) * router.experts + chosen_by_use, (groups + 1) * router.experts)
        counts = counts.view(-1, router.experts)[1:]  # without the padding's
        is_first_pass = router not in self._counted
        self._counted.add(router)
        if is_first_pass:
            sums.counts[router] = counts.sum(0) + sums.counts.get(router, 0)
        if sums.factor is None:
            return weights
        if prefixes:  # how often each sample has each token
            belongs = counts_of(group * len(chosen) + prefixes.uses[0], groups * len(chosen)).view(groups, len(chosen))
        else:
            belongs = group == torch.arange(groups, device=group.device)[:, None]
        summed = belongs.float() @ probabilities()
        layer = self._loads[router]
        if is_first_pass:
            layer.counts = layer.counts + counts
            layer.probabilities = layer.probabilities + summed.detach()
        if is_first_pass and self._is_last_tile:
            layer.load = self._load(router, layer.counts)
            sums.terms.append((layer.probabilities * layer.load).sum())
        if not torch.is_grad_enabled():  # as in the first pass through several tiles
            return weights
        assert layer.load is not None
        return _WithLoss.apply(weights, (summed * layer.load).sum(), sums.factor)

    def _load(self, router: Router, counts: Tensor) -> Tensor:
        """Return each expert's load as a multiple of the mean, in the last global batch or in each sample."""
        if self._routers.balance == "global":
            return self._routers.buffers[router.excess_load] + 1
        counts = self._routers.context_group.sum_(counts)
        return counts.float() * router.experts / counts.sum(1, keepdim=True).clamp(min=1)


class _WithLoss(torch.autograd.Function):
    """Forward: pass the weights on. Backward: also start a backward pass from `term`, on whichever stage this is."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, term: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.factor, None
