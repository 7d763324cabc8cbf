"""The tensor-parallel group, and its collectives as autograd functions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that share each layer. With `sequence`, they also split the tokens between layers."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    sequence: bool = False
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # entered around each wait, to time it

    def sum_(self, x: Tensor) -> Tensor:
        if self.size > 1:
            with self.waiting():
                dist.all_reduce(x, group=self.process_group)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's rows, in rank order."""
        if self.size == 1:
            return x
        whole = x.new_empty(self.size * x.shape[0], *x.shape[1:])
        with self.waiting():
            dist.all_gather_single(whole, x.contiguous(), group=self.process_group)
        return whole

    def all_tokens(self, x: Tensor) -> Tensor:
        """From the activations as they are kept between layers, those of every token."""
        return self.gather(x) if self.sequence else x

    def start_combine(self, partial: Tensor) -> Callable[[], Tensor]:
        """Start summing partial results into activations as they are kept between layers; call to finish."""
        if self.size == 1:
            return lambda: partial
        with self.waiting():
            if self.sequence:
                result = partial.new_empty(partial.shape[0] // self.size, *partial.shape[1:])
                work = dist.reduce_scatter_single(result, partial, group=self.process_group, async_op=True)
            else:
                result, work = partial, dist.all_reduce(partial, group=self.process_group, async_op=True)

        def finish() -> Tensor:
            assert work is not None
            with self.waiting():
                work.wait()
            return result

        return finish


class _SumGradient(torch.autograd.Function):
    """Forward: identity. Backward: sum over the group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return x.clone()  # not a view: ZeRO-3 frees a parameter's storage after the forward pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum_(grad.clone(memory_format=torch.contiguous_format)), None


class _Share(torch.autograd.Function):
    """Forward and backward: sum over the group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.sum_(x.clone(memory_format=torch.contiguous_format))

    backward = _SumGradient.backward


def sum_gradient(weight: Tensor, group: TensorGroup) -> Tensor:
    """For a weight that every rank holds but applies to different tokens or heads."""
    return _SumGradient.apply(weight, group) if group.size > 1 else weight


def share(x: Tensor, group: TensorGroup) -> Tensor:
    """For values that one rank computes (the others give zeros) and several go on to use."""
    return _Share.apply(x, group)
