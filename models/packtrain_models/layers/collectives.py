"""The tensor-parallel group, and its collectives overlapped with the matrix products around them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain_models.devices.backend import backend_of
from packtrain_models.layers.transfers import Wait, start_all_gather, start_all_reduce, start_reduce_scatter


class ChunkProduct(NamedTuple):
    """Multiplies any chunk of tokens by one matrix. It keeps alive whatever form of the matrix the product needs."""

    columns: int  # the width of the result
    run: Callable[[Tensor, Tensor | None], Tensor]  # is given the chunk, and a tensor to write the result to or None


class PartialProduct(NamedTuple):
    """One leaf's term of a row-parallel layer's output."""

    x: Tensor
    product: ChunkProduct
    add: Callable[[slice, Tensor], None]  # is given each range of rows and their product, to add to before it is sent

    def whole(self) -> Tensor:
        """Compute the term for all tokens at once."""
        partial = self.product.run(self.x, None)
        self.add(slice(None), partial)
        return partial


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that share each layer. With `sequence`, they also split the tokens between layers.

    A micro-batch's tokens travel in a few chunks, so that one chunk is sent while the next is multiplied. Under
    sequence parallelism a rank therefore holds its share of every chunk, and not one run of tokens.

    A *leaf* is one share of a layer: some heads, some columns of the MLP, or some rows of the vocabulary. Here each
    rank has one leaf. In exact mode's `FixedOrderGroup` it may have several, so the layers pass a value for each.
    """

    has_fixed_order: ClassVar[bool] = False

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    sequence: bool = False
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # entered around each wait, to time it

    @property
    def leaves_per_rank(self) -> int:
        return 1

    def token_leaves(self, x: Tensor) -> Sequence[Tensor]:
        """Cut the activations between layers into the runs of tokens that must each be computed by themselves."""
        return (x,)

    def sum_leaves(self, terms: Iterable[Tensor]) -> Tensor:
        """Return the sum of all ranks' leaves' terms on every rank. It may overwrite the terms."""
        (term,) = terms
        return self.sum_(term)

    def start_combine_leaves(self, terms: Iterable[Tensor]) -> Callable[[], Tensor]:
        """Do as `start_combine` does, with a term for each of this rank's leaves."""
        (term,) = terms
        return self.start_combine(term)

    def sum_(self, x: Tensor) -> Tensor:
        """All-reduce `x` over the group in place, and return it."""
        return self._wait_for(x, [self._start(start_all_reduce, x)]) if self.size > 1 else x

    def gather(self, x: Tensor) -> Tensor:
        """All-gather every rank's rows, in rank order."""
        if self.size == 1:
            return x
        gathered = x.new_empty(self.size * len(x), *x.shape[1:])
        return self._wait_for(gathered, [self._start(start_all_gather, gathered, x.contiguous())])

    def start_all_tokens(self, x: Tensor) -> Callable[[], Tensor]:
        """Start all-gathering the tokens that sequence parallelism has split. Return the call that waits for them."""
        if not self.sequence:
            return lambda: x
        gathered, waits = self._start_gathers(x)
        return lambda: self._wait_for(gathered, waits)

    def start_combine(self, partial: Tensor) -> Callable[[], Tensor]:
        """Start summing the ranks' partial results, and return the call that waits for the sum.

        This is a reduce-scatter under sequence parallelism, and otherwise an all-reduce.
        """
        return self._start_sums(partial, lambda *_: None)

    def gather_and_multiply(self, x: Tensor, products: Iterable[ChunkProduct]) -> tuple[Tensor, list[Tensor]]:
        """All-gather `x` and multiply it, chunk by chunk. Return the gathered `x`, and each leaf's product."""
        (product,) = products
        if not self.sequence:
            return x, [product.run(x, None)]
        gathered, waits = self._start_gathers(x)
        if len(waits) == 1:
            return gathered, [product.run(self._wait_for(gathered, waits), None)]
        result = x.new_empty(len(gathered), product.columns)
        for wait, rows, out in zip(waits, gathered.chunk(len(waits)), result.chunk(len(waits)), strict=True):
            product.run(self._wait_for(rows, [wait]), out)
        return gathered, [result]

    def multiply_and_combine(self, terms: Iterable[PartialProduct]) -> Tensor:
        """Compute each leaf's product and sum them over the group, chunk by chunk, as `start_combine` sums them."""
        (term,) = terms
        x, product, add = term
        if self._chunks(len(x), x) == 1:
            return self.start_combine(term.whole())()
        partial = x.new_empty(len(x), product.columns)
        return self._start_sums(partial, lambda rows: add(rows, product.run(x[rows], partial[rows])))()

    def local_tokens(self, full: Tensor) -> Tensor:
        """Select, from the values of all tokens, those that this rank keeps under sequence parallelism."""
        if not self.sequence:
            return full
        return full.unflatten(0, (self._chunks(len(full), full), self.size, -1))[:, self.rank].flatten(0, 1)

    def _chunks(self, tokens: int, x: Tensor) -> int:
        return backend_of(x).SIZES.overlap_chunks(tokens, self.size)

    def _start_gathers(self, x: Tensor) -> tuple[Tensor, list[Wait]]:
        gathered = x.new_empty(self.size * len(x), *x.shape[1:])
        count = self._chunks(len(gathered), x)
        pairs = zip(gathered.chunk(count), x.contiguous().chunk(count), strict=True)
        return gathered, [self._start(start_all_gather, *pair) for pair in pairs]

    def _start_sums(self, partial: Tensor, fill: Callable[[slice], object]) -> Callable[[], Tensor]:
        """Start summing `partial` chunk by chunk. `fill` computes each chunk's rows just before they are sent."""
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
        return lambda: self._wait_for(result, waits)

    def _start(self, collective: Callable[..., Wait], *tensors: Tensor) -> Wait:
        # Between the CPU ranks of one node, a collective finishes before its call returns.
        with self.waiting() if tensors[0].is_cpu else nullcontext():
            return collective(*tensors, self.process_group)

    def _wait_for(self, result: Tensor, waits: list[Wait]) -> Tensor:
        if waits:
            with self.waiting():
                for wait in waits:
                    wait()
        return result


def _sum_for_each_leaf(terms: Sequence[Tensor], group: TensorGroup) -> tuple[Tensor, ...]:
    total = group.sum_leaves(term.clone(memory_format=torch.contiguous_format) for term in terms)
    return tuple(total.detach() for _ in terms)


class _AllReduceBothWays(torch.autograd.Function):
    """Forward: all-reduce the leaves' values. Backward: all-reduce their gradients."""

    @staticmethod
    def forward(ctx: Any, group: TensorGroup, *terms: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return _sum_for_each_leaf(terms, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_sum_for_each_leaf(grads, ctx.group)


class _AllTokens(torch.autograd.Function):
    """Forward: gather the tokens. Backward: keep this rank's, since every rank went on to compute the same."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.start_all_tokens(x)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.local_tokens(grad), None


class _LocalTokens(torch.autograd.Function):
    """Forward: keep this rank's tokens of a result that every rank has. Backward: gather the tokens' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.local_tokens(x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.start_all_tokens(grad)(), None


class _EnterParallelRegion(torch.autograd.Function):
    """Forward: gather the tokens for each leaf. Backward: sum the leaves' terms of their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> tuple[Tensor, ...]:
        ctx.group = group
        gathered = group.start_all_tokens(x)()
        return tuple(gathered.detach() for _ in range(group.leaves_per_rank))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.group.start_combine_leaves(grad.contiguous() for grad in grads)(), None


class _LeaveParallelRegion(torch.autograd.Function):
    """Forward: sum the leaves' terms, in place where it can. Backward: gather the tokens' gradients."""

    @staticmethod
    def forward(ctx: Any, group: TensorGroup, *terms: Tensor) -> Tensor:
        ctx.group = group
        return group.start_combine_leaves(term.detach() for term in terms)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[ctx.group.start_all_tokens(grad)()] * ctx.group.leaves_per_rank


def for_each_leaf(x: Tensor, group: TensorGroup) -> Sequence[Tensor]:
    """Return all of a micro-batch's tokens once for each of this rank's leaves. Their gradients are summed."""
    return _EnterParallelRegion.apply(x, group)


def sum_of_leaves(terms: Sequence[Tensor], group: TensorGroup) -> Tensor:
    """Sum the partial results of all ranks' leaves, differentiably."""
    return _LeaveParallelRegion.apply(group, *terms)


def summed_over_the_group(term: Callable[[Tensor], Tensor], x: Tensor, group: TensorGroup) -> Tensor:
    """Give all of a micro-batch's tokens to `term`, which returns this rank's partial result, and sum those."""
    return sum_of_leaves([term(*for_each_leaf(x, group))], group) if group.size > 1 else term(x)


def repeated_by_the_group(function: Callable[[Tensor], Tensor], x: Tensor, group: TensorGroup) -> Tensor:
    """Give all of a micro-batch's tokens to `function`, which returns the same whole result on every rank."""
    return _LocalTokens.apply(function(_AllTokens.apply(x, group)), group)


def local_tokens(x: Tensor, group: TensorGroup) -> Tensor:
    """Keep this rank's tokens of a result that every rank has computed. Every rank gets the whole gradient."""
    return _LocalTokens.apply(x, group) if group.sequence else x


def all_tokens(x: Tensor, group: TensorGroup) -> Tensor:
    """All-gather a micro-batch's tokens for a computation that every rank then repeats."""
    return _AllTokens.apply(x, group) if group.sequence else x


def share(terms: Sequence[Tensor], group: TensorGroup) -> Sequence[Tensor]:
    """Give all leaves the values that one computes while the others pass zeros. Their gradients are summed."""
    return _AllReduceBothWays.apply(group, *terms)
