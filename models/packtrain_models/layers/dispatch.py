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
    """Holds the sizes of one chunk's all-to-all. The host needs them to allocate, so it must wait for the device."""

    outgoing: list[int]  # the tokens that go to each rank
    incoming: list[int]  # the tokens that come from each rank
    assignments: int  # pairs of an incoming token and one of this rank's experts


class ExpertGroup(ExchangeGroup):
    """An expert-parallel group has one rank from each of several replicas, which share one copy of the experts."""

    def capacity(self, experts: int) -> int:
        """Return how many experts a rank has room for.

        Where the count does not divide, some ranks leave the last place unused. ZeRO-3 decides what to gather by
        the parameters' sizes, and all replicas must decide alike.
        """
        return -(-experts // self.size)

    def assignments_by_rank(self, router: Router, chosen: Tensor) -> Tensor:
        """Return [tokens, ranks]: how many of each token's chosen experts lie on each rank."""
        size, extra = divmod(router.experts, self.size)
        ranks = torch.maximum(chosen // (size + 1), (chosen - extra) // size)  # the inverse of `even_split`
        return chosen.new_zeros(len(chosen), self.size).scatter_add_(1, ranks, torch.ones_like(ranks))

    def agree_on_sizes(self, router: Router, chunks: Sequence[Tensor]) -> list[DispatchSizes]:
        """Exchange the token counts with the other ranks. This is the layer's one wait for the device.

        `chunks` holds the result of `assignments_by_rank` for each chunk.
        """
        local_counts = torch.stack([torch.stack(((chunk > 0).sum(0), chunk.sum(0))) for chunk in chunks])
        # [senders, chunks, tokens or assignments, receivers]
        all_counts = local_counts.new_empty(self.size, *local_counts.shape)
        with self.waiting():
            start_all_gather(all_counts.flatten(0, 1), local_counts, self.process_group)()
            incoming = all_counts[..., self.rank].permute(1, 2, 0)
            read = torch.cat((local_counts[:, :1], incoming), 1).cpu().tolist()
        return [DispatchSizes(outgoing, incoming, sum(assignments)) for outgoing, incoming, assignments in read]

    def assumed_sizes(self, router: Router, chunks: Sequence[Tensor]) -> list[DispatchSizes]:
        """Return plausible sizes without communicating, for passes on tensors that have no values."""
        traffic = router.assumed_traffic(self.position)

        def from_each_rank(tokens: float) -> list[int]:
            return [len(even_split(int(tokens), self.size, rank)) for rank in range(self.size)]

        return [
            DispatchSizes(
                from_each_rank(len(chunk) * traffic.sent),
                from_each_rank(len(chunk) * traffic.received),
                int(len(chunk) * traffic.assignments),
            )
            for chunk in chunks
        ]


class _AllToAll:
    """Tracks one all-to-all of the forward pass, and its reverse in the backward pass."""

    def __init__(self, group: ExpertGroup, outgoing: list[int], incoming: list[int]) -> None:
        self._group = group
        self._sizes = outgoing, incoming

    def start(self, rows: Tensor, backward: bool) -> None:
        outgoing, incoming = reversed(self._sizes) if backward else self._sizes
        self.finish = self._group.start_exchange(rows, outgoing, incoming)


class _Start(torch.autograd.Function):
    """Forward: start sending the rows. Backward: wait for their gradients. Its result only orders the two passes."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, all_to_all: _AllToAll) -> Tensor:
        ctx.all_to_all = all_to_all
        all_to_all.start(rows, backward=False)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.all_to_all.finish(), None


class _Finish(torch.autograd.Function):
    """Forward: wait for the rows. Backward: start sending their gradients back."""

    @staticmethod
    def forward(ctx: Any, started: Tensor, all_to_all: _AllToAll) -> Tensor:
        ctx.all_to_all = all_to_all
        return all_to_all.finish().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.all_to_all.start(grad, backward=True)
        return grad.new_empty(0), None


def _send(rows: Tensor, group: ExpertGroup, outgoing: list[int], incoming: list[int]) -> Callable[[], Tensor]:
    """Start a differentiable all-to-all, and return the call that waits for the rows that arrive."""
    all_to_all = _AllToAll(group, outgoing, incoming)
    started = _Start.apply(rows, all_to_all)
    return lambda: _Finish.apply(started, all_to_all)


class _Copy(torch.autograd.Function):
    """Forward: copy each token once for each rank that needs it. Backward: sum the copies' gradients.

    With `is_reversed`, the forward pass sums the copies and the backward pass copies the gradient.
    """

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
    """Sends one chunk's tokens to their experts' ranks, starting when it is created.

    `by_rank` is the chunk's result of `ExpertGroup.assignments_by_rank`.
    """

    def __init__(
        self, group: ExpertGroup, sizes: DispatchSizes, by_rank: Tensor, x: Tensor, chosen: Tensor, weights: Tensor
    ) -> None:
        self._group = group
        self.sizes = sizes
        is_not_sent = by_rank == 0
        places = is_not_sent.T.flatten().byte().argsort(stable=True)[: sum(sizes.outgoing)]
        self._copies = TokenCopies.of(places % max(len(x), 1), group.size - is_not_sent.sum(1))
        routes = torch.cat((chosen.float(), weights), 1)  # fp32 holds the experts' numbers exactly
        self._arrivals = [
            _send(_Copy.apply(rows, self._copies, False), group, sizes.outgoing, sizes.incoming) for rows in (x, routes)
        ]

    def arrive(self) -> tuple[Tensor, Tensor, Tensor]:
        """Wait for the tokens that come to this rank. Return them with their chosen experts and routing weights."""
        x, routes = (wait() for wait in self._arrivals)
        chosen, weights = routes.chunk(2, 1)
        return x, chosen.long(), weights

    def start_back(self, results: Tensor) -> Callable[[], Tensor]:
        """Start sending the experts' results back. Return the call that waits for those of this rank's tokens."""
        finish = _send(results, self._group, self.sizes.incoming, self.sizes.outgoing)
        return lambda: _Copy.apply(finish(), self._copies, True)
