"""The tensor-parallel group, and its collectives overlapped with the matrix products around them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain_models.devices.backend import backend_of
from packtrain_models.layers.transfers import Wait, start_all_gather, start_all_reduce, start_reduce_scatter


class ChunkProduct(NamedTuple):
    """Multiplies any chunk of tokens by one matrix. Whatever form of the matrix that takes lives as long as this."""

    columns: int  # of the result
    run: Callable[[Tensor, Tensor | None], Tensor]  # is given the chunk, and a tensor to write the result to or None


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that share each layer. With `sequence`, they also split the tokens between layers.

    A micro-batch's tokens travel in a few chunks, so that one chunk is sent while the next is multiplied. Under
    sequence parallelism a rank therefore holds its share of every chunk, and not one run of tokens.
    """

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    sequence: bool = False
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # entered around each wait, to time it

    def sum_(self, x: Tensor) -> Tensor:
        return self._once_done(x, [self._start(start_all_reduce, x)]) if self.size > 1 else x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's rows, in rank order."""
        if self.size == 1:
            return x
        whole = x.new_empty(self.size * len(x), *x.shape[1:])
        return self._once_done(whole, [self._start(start_all_gather, whole, x.contiguous())])

    def start_all_tokens(self, x: Tensor) -> Callable[[], Tensor]:
        """From the activations as they are kept between layers, start getting those of every token."""
        if not self.sequence:
            return lambda: x
        whole, waits = self._start_gathers(x)
        return lambda: self._once_done(whole, waits)

    def start_combine(self, partial: Tensor) -> Callable[[], Tensor]:
        """Start summing the ranks' partial results into activations as they are kept between layers."""
        return self._start_sums(partial, lambda *_: None)

    def gather_and_multiply(self, x: Tensor, product: ChunkProduct) -> tuple[Tensor, Tensor]:
        """Every token's `x`, and the product for every token."""
        if not self.sequence:
            return x, product.run(x, None)
        whole, waits = self._start_gathers(x)
        if len(waits) == 1:
            return whole, product.run(self._once_done(whole, waits), None)
        result = x.new_empty(len(whole), product.columns)
        for wait, rows, out in zip(waits, whole.chunk(len(waits)), result.chunk(len(waits)), strict=True):
            product.run(self._once_done(rows, [wait]), out)
        return whole, result

    def multiply_and_combine(self, x: Tensor, product: ChunkProduct, add: Callable[[slice, Tensor], None]) -> Tensor:
        """The sum of the ranks' products, as activations are kept between layers.

        `add` is given each range of rows and this rank's term of them, to add to before it is sent.
        """
        if self._chunks(len(x), x) == 1:
            partial = product.run(x, None)
            add(slice(None), partial)
            return self.start_combine(partial)()
        partial = x.new_empty(len(x), product.columns)
        return self._start_sums(partial, lambda rows: add(rows, product.run(x[rows], partial[rows])))()

    def own_tokens(self, whole: Tensor) -> Tensor:
        """Of every token's values, those that this rank keeps between layers."""
        if not self.sequence:
            return whole
        return whole.unflatten(0, (self._chunks(len(whole), whole), self.size, -1))[:, self.rank].flatten(0, 1)

    def _chunks(self, tokens: int, x: Tensor) -> int:
        return backend_of(x).SIZES.overlap_chunks(tokens, self.size)

    def _start_gathers(self, x: Tensor) -> tuple[Tensor, list[Wait]]:
        whole = x.new_empty(self.size * len(x), *x.shape[1:])
        count = self._chunks(len(whole), x)
        pairs = zip(whole.chunk(count), x.contiguous().chunk(count), strict=True)
        return whole, [self._start(start_all_gather, *pair) for pair in pairs]

    def _start_sums(self, partial: Tensor, fill: Callable[[slice], object]) -> Callable[[], Tensor]:
        """`fill` computes the given rows of `partial`, just before they are sent."""
        count = self._chunks(len(partial), partial)
        result = partial.new_empty(len(partial) // self.size, *partial.shape[1:]) if self.sequence else partial
        step = len(partial) // count
        waits = []
        for start, part in zip(range(0, len(partial), step), result.chunk(count), strict=True):
            rows = slice(start, start + step)
            fill(rows)
            if self.sequence:
                waits.append(self._start(start_reduce_scatter, part, partial[rows]))
            elif self.size > 1:
                waits.append(self._start(start_all_reduce, part))
        return lambda: self._once_done(result, waits)

    def _start(self, collective: Callable[..., Wait], *tensors: Tensor) -> Wait:
        # Between the CPU ranks of one node, a collective finishes before its call returns.
        with self.waiting() if tensors[0].is_cpu else nullcontext():
            return collective(*tensors, self.process_group)

    def _once_done(self, result: Tensor, waits: list[Wait]) -> Tensor:
        if waits:
            with self.waiting():
                for wait in waits:
                    wait()
        return result


class _Share(torch.autograd.Function):
    """Forward and backward: sum over the group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.sum_(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum_(grad.clone(memory_format=torch.contiguous_format)), None


class _AllTokens(torch.autograd.Function):
    """Forward: gather the tokens. Backward: keep this rank's, since every rank went on to compute the same."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.start_all_tokens(x)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.own_tokens(grad), None


class _Enter(torch.autograd.Function):
    """Forward: gather the tokens. Backward: sum the ranks' terms of their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.start_all_tokens(x)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.start_combine(grad.contiguous())(), None


class _Leave(torch.autograd.Function):
    """Forward: sum the ranks' terms, in place where it can. Backward: gather the tokens' gradients."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.start_combine(partial.detach())()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.start_all_tokens(grad)(), None


def summed_over_the_group(term: Callable[[Tensor], Tensor], x: Tensor, group: TensorGroup) -> Tensor:
    """For a computation on all of a micro-batch's tokens, of whose result each rank has a `term`."""
    return _Leave.apply(term(_Enter.apply(x, group)), group) if group.size > 1 else term(x)


def all_tokens(x: Tensor, group: TensorGroup) -> Tensor:
    """For a computation that every rank repeats on all of a micro-batch's tokens."""
    return _AllTokens.apply(x, group) if group.sequence else x


def share(x: Tensor, group: TensorGroup) -> Tensor:
    """For values that one rank computes (the others give zeros) and several go on to use."""
    return _Share.apply(x, group)
