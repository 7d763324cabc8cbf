"""Expert parallelism: tokens travel to the ranks that hold their experts, and the results come back.

A token travels once to a rank, however many of its experts are there, and one sum returns. Each all-to-all is two
autograd functions, its start and its end, so whatever is computed between them overlaps it in both passes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain_models.devices.grouped import TokenCopies
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.layers.transfers import start_all_gather
from packtrain_models.placement import even_split
from packtrain_models.routing import Router


class DispatchSizes(NamedTuple):
    """Of one chunk of a micro-batch. The host needs them to allocate, which is why it must wait for the device."""

    outgoing: list[int]  # tokens, for each rank
    incoming: list[int]
    assignments: int  # pairs of an incoming token and one of this rank's experts


class ExpertGroup(ExchangeGroup):
    """The ranks, one of each of several replicas, that share one copy of the experts."""

    def capacity(self, experts: int) -> int:
        """Return how many experts a rank has room for.

        Where the count does not divide, some ranks leave the last place unused. ZeRO-3 decides what to gather by
        the parameters' sizes, and all replicas must decide alike.
        """
        return -(-experts // self.size)

    def assignments_by_rank(self, router: Router, chosen: Tensor) -> Tensor:
        """[tokens, ranks]: how many of each token's experts lie on each rank."""
        size, extra = divmod(router.experts, self.size)
        ranks = torch.maximum(chosen // (size + 1), (chosen - extra) // size)  # the inverse of `even_split`
        return chosen.new_zeros(len(chosen), self.size).scatter_add_(1, ranks, torch.ones_like(ranks))

    def agree_on_sizes(self, router: Router, chunks: Sequence[Tensor]) -> list[DispatchSizes]:
        """`chunks` holds `assignments_by_rank` of each. This is the layer's one wait for the device."""
        own = torch.stack([torch.stack(((each > 0).sum(0), each.sum(0))) for each in chunks])
        everyones = own.new_empty(self.size, *own.shape)  # [senders, chunks, tokens or assignments, receivers]
        with self.waiting():
            start_all_gather(everyones.flatten(0, 1), own, self.process_group)()
            incoming = everyones[..., self.rank].permute(1, 2, 0)
            read = torch.cat((own[:, :1], incoming), 1).cpu().tolist()
        return [DispatchSizes(outgoing, incoming, sum(assignments)) for outgoing, incoming, assignments in read]

    def assumed_sizes(self, router: Router, chunks: Sequence[Tensor]) -> list[DispatchSizes]:
        """For passes on tensors without values."""
        traffic = router.assumed_traffic(self.position)

        def from_each_rank(total: float) -> list[int]:
            return [len(even_split(int(total), self.size, rank)) for rank in range(self.size)]

        return [
            DispatchSizes(
                from_each_rank(len(each) * traffic.sent),
                from_each_rank(len(each) * traffic.received),
                int(len(each) * traffic.assignments),
            )
            for each in chunks
        ]


class _Flight:
    """One all-to-all of the forward pass, and its reverse in the backward pass."""

    def __init__(self, group: ExpertGroup, outgoing: list[int], incoming: list[int]) -> None:
        self._group = group
        self._sizes = outgoing, incoming

    def start(self, rows: Tensor, backward: bool) -> None:
        outgoing, incoming = reversed(self._sizes) if backward else self._sizes
        self.finish = self._group.start_exchange(rows, outgoing, incoming)


class _Start(torch.autograd.Function):
    """Forward: start sending the rows. Backward: wait for their gradients. Its result only orders the two passes."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        flight.start(rows, backward=False)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.flight.finish(), None


class _Finish(torch.autograd.Function):
    """Forward: wait for the rows. Backward: start sending their gradients back."""

    @staticmethod
    def forward(ctx: Any, started: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        return flight.finish().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.flight.start(grad, backward=True)
        return grad.new_empty(0), None


def _send(rows: Tensor, group: ExpertGroup, outgoing: list[int], incoming: list[int]) -> Callable[[], Tensor]:
    flight = _Flight(group, outgoing, incoming)
    started = _Start.apply(rows, flight)
    return lambda: _Finish.apply(started, flight)


class _Copy(torch.autograd.Function):
    """Forward: copy the tokens. Backward: sum each one's copies. With `is_reversed`, the other way round."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, copies: TokenCopies, is_reversed: bool) -> Tensor:
        ctx.save_for_backward(*copies)
        ctx.is_reversed = is_reversed
        return copies.summed(x) if is_reversed else copies.made_of(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        copies = TokenCopies(*ctx.saved_tensors)
        return copies.made_of(grad) if ctx.is_reversed else copies.summed(grad.contiguous()), None, None


class Dispatch:
    """A chunk's tokens, on their way from when it is made. `by_rank` is as `assignments_by_rank`."""

    def __init__(
        self, group: ExpertGroup, sizes: DispatchSizes, by_rank: Tensor, x: Tensor, chosen: Tensor, weights: Tensor
    ) -> None:
        self._group = group
        self.sizes = sizes
        stays_away = by_rank == 0
        places = stays_away.T.flatten().byte().argsort(stable=True)[: sum(sizes.outgoing)]
        self._copies = TokenCopies.of(places % max(len(x), 1), group.size - stays_away.sum(1))
        routes = torch.cat((chosen.float(), weights), 1)  # fp32 holds the experts' numbers exactly
        self._arrivals = [
            _send(_Copy.apply(each, self._copies, False), group, sizes.outgoing, sizes.incoming) for each in (x, routes)
        ]

    def arrive(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that have come to this rank, with their experts and their weights."""
        x, routes = (each() for each in self._arrivals)
        chosen, weights = routes.chunk(2, 1)
        return x, chosen.long(), weights

    def start_back(self, results: Tensor) -> Callable[[], Tensor]:
        """Returns the call that waits for the results of this rank's own tokens."""
        finish = _send(results, self._group, self.sizes.incoming, self.sizes.outgoing)
        return lambda: _Copy.apply(finish(), self._copies, True)
