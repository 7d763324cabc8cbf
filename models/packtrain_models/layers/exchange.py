"""A group of ranks that send each other rows, in any numbers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain_models.layers.transfers import start_all_reduce, start_all_to_all
from packtrain_models.placement import AxisPosition


@dataclass(frozen=True)
class ExchangeGroup:
    """Wraps a process group for all-to-alls of uneven sizes, as expert and context parallelism need them."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # entered around each wait, to time it

    @property
    def position(self) -> AxisPosition:
        return AxisPosition(self.size, self.rank)

    def start_exchange(self, rows: Tensor, outgoing: list[int], incoming: list[int]) -> Callable[[], Tensor]:
        """Start an all-to-all, and return the call that waits for the received rows. That call can be made once.

        `outgoing` and `incoming` count the rows to and from each rank.
        """
        if self.size == 1:
            return [rows.detach()].pop
        received = rows.new_empty(sum(incoming), *rows.shape[1:])
        # Between the CPU ranks of one node, a collective finishes before its call returns.
        with self.waiting() if rows.is_cpu else nullcontext():
            wait = start_all_to_all(received, rows.detach().contiguous(), incoming, outgoing, self.process_group)
        under_way = [(received, wait)]

        def finish() -> Tensor:
            result, wait = under_way.pop()
            with self.waiting():
                wait()
            return result

        return finish

    def sum_(self, x: Tensor) -> Tensor:
        """All-reduce `x` over the group in place, and return it."""
        if self.size > 1:
            with self.waiting():
                start_all_reduce(x, self.process_group)()
        return x

    def summed_for_all(self, x: Tensor) -> Tensor:
        """All-reduce `x` differentiably, for a result from which every rank goes on to compute the same."""
        return _SumForAll.apply(x, self) if self.size > 1 else x


class _SumForAll(torch.autograd.Function):
    """Forward: sum over the group. Backward: nothing, since each rank has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ExchangeGroup) -> Tensor:
        return group.sum_(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
