"""A rank's gradients: accumulated in fp32, and summed over the replicas in fp32 on the rank that optimises them.

The layers add their products straight into a bucket's buffer. Up to ZeRO-1 that buffer lasts, and is reduced once an
iteration, during the last backward pass. From ZeRO-2 on it exists only while a backward pass fills it, and is then
reduced into the rank's partition. A pipeline stage may run the weights' products later, as a pass of their own.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from packtrain.trainer.communication.mesh import Axis, Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain_models.devices.backend import backend_of
from packtrain_models.layers.deferral import WeightProduct
from packtrain_models.layers.gradient_buffers import gradient_sum, set_main_grad
from packtrain_models.layers.transfers import Wait, start_all_reduce, start_reduce_scatter


class BucketAccumulator:
    """Accumulates one bucket's gradient in fp32.

    Nothing is cleared between uses: the first to write to a member overwrites it.
    """

    def __init__(self, bucket: Bucket, holders: Axis, zero: int, always_transient: bool) -> None:
        self.bucket = bucket
        self.holders = holders  # the ranks that it is summed over
        self.is_reduced_each_micro_batch = zero > 1 and holders.size > 1 and not bucket.holds_vectors
        # A transient bucket has a full gradient only while a backward pass fills it, and until it has been reduced.
        self.transient = self.is_reduced_each_micro_batch or (always_transient and not bucket.holds_vectors)
        self.full_gradient = None if self.transient else self.allocate()
        self.partition_gradient = (
            torch.empty_like(bucket.working, dtype=torch.float32)
            if self.full_gradient is None
            else self.full_gradient[bucket.partition]
        )
        self.partition_is_set = False
        self.written: set[int] = set()  # members, by their number
        self.complete: set[int] = set()  # those that this backward pass is done with

    def allocate(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialised buffer for the whole bucket's gradient, with zeros in its padding."""
        full_gradient = self.bucket.working.new_empty(self.bucket.size, dtype=dtype)
        for gap in self.bucket.padding():
            full_gradient[gap].zero_()
        return full_gradient

    def close(self) -> Tensor:
        """Return the full gradient, with zeros for the members that got none. The next write starts afresh."""
        for number, member in enumerate(self.bucket.members):
            if number not in self.written:
                gradient_sum(member.parameter)
        self.written.clear()
        assert self.full_gradient is not None
        return self.full_gradient


class Gradients:
    """Accumulates a rank's gradients bucket by bucket, and reduces each bucket as soon as it is complete and due."""

    norm_terms = 1  # how many numbers `finish` returns
    grid_exponent = 0  # exact mode multiplies gradients by two to this power before it truncates them to integers

    def __init__(self, buckets: Sequence[Bucket], mesh: Mesh, zero: int, always_transient: bool = False) -> None:
        self._mesh = mesh
        self._zero = zero
        self._every_micro_batch = always_transient or (zero > 1 and mesh.dense_holders.size > 1)
        self._accumulators = [
            BucketAccumulator(bucket, mesh.holders[bucket.kind.holder_axes], zero, always_transient)
            for bucket in buckets
        ]
        self._overlap = mesh.dense_holders.sends_in_the_background  # otherwise reducing early would only add waits
        self._unreduced: list[BucketAccumulator] = []  # every replica sends them in this order, from the end
        self._in_flight: deque[tuple[BucketAccumulator, Wait]] = deque()
        self._places: dict[Tensor, tuple[BucketAccumulator, int]] = {}  # each parameter's bucket and number in it
        for accumulator in self._accumulators:
            for number, member in enumerate(accumulator.bucket.members):
                self._places[member.parameter] = accumulator, number
                set_main_grad(member.parameter, functools.partial(self._main_grad, accumulator, number))
                # Autograd calls these after a parameter's last use: the first with None if the layers added it all.
                member.parameter.register_hook(functools.partial(self._after_last_use, accumulator, number))
                member.parameter.register_post_accumulate_grad_hook(
                    functools.partial(self._take_grad, accumulator, number)
                )

    @property
    def partition_gradients(self) -> dict[Bucket, Tensor]:
        """Maps each bucket to the gradient of this rank's partition, which is complete after `finish`."""
        return {accumulator.bucket: accumulator.partition_gradient for accumulator in self._accumulators}

    def _main_grad(self, accumulator: BucketAccumulator, number: int) -> tuple[Tensor, bool]:
        """Return the buffer that a layer adds a member's gradient to, and whether this is the first write to it."""
        if accumulator.transient and not accumulator.written:
            if not self._unreduced or any(other is accumulator for other, _ in self._in_flight):
                self._finish_reductions()  # what the last micro-batch left in flight
            accumulator.full_gradient = accumulator.allocate()
        assert accumulator.full_gradient is not None
        member = accumulator.bucket.members[number]
        first = number not in accumulator.written
        accumulator.written.add(number)
        return accumulator.full_gradient[member.offset : member.end].view(member.shape), first

    def _after_last_use(self, accumulator: BucketAccumulator, number: int, grad: Tensor | None) -> None:
        if grad is None:
            self._complete(accumulator, number)

    def _take_grad(self, accumulator: BucketAccumulator, number: int, parameter: Tensor) -> None:
        """Move a gradient that autograd has computed into the bucket's buffer."""
        if parameter.grad is not None:
            gradient_sum(parameter).add_(parameter.grad)
            parameter.grad = None
            self._complete(accumulator, number)

    def _complete(self, accumulator: BucketAccumulator, number: int) -> None:
        """Note that this pass is done with a member, and start reducing the buckets that are now ready."""
        accumulator.complete.add(number)
        if self._overlap or self._every_micro_batch:
            while self._unreduced and len(self._unreduced[-1].complete) == len(self._unreduced[-1].bucket.members):
                self._start_next_reduction()

    def backward(self, output: Tensor, grad: Tensor, last: bool, defers: bool = False) -> None:
        """Run one micro-batch's backward pass into the buckets.

        `last` marks this replica's last micro-batch of the iteration. With `defers`, `add_deferred` completes it later.
        """
        filled_now = [acc for acc in self._accumulators if not (defers and acc.bucket.kind.deferrable)]
        with self._filling(filled_now, last):
            if output.requires_grad:  # a first stage may have nothing that trains
                output.backward(grad)

    @torch.no_grad()
    def add_deferred(self, products: list[WeightProduct], last: bool) -> None:
        """Run the products of the earliest micro-batch that still lacks them. The list is emptied as they run."""
        products_left = Counter(product.weight for product in products)
        products.reverse()
        deferrable = [accumulator for accumulator in self._accumulators if accumulator.bucket.kind.deferrable]
        with self._filling(deferrable, last):
            while products:
                weight, run = products.pop()
                run()
                products_left[weight] -= 1
                if not products_left[weight]:
                    self._complete(*self._places[weight])

    @contextlib.contextmanager
    def _filling(self, accumulators: list[BucketAccumulator], last: bool) -> Iterator[None]:
        """Wrap a pass that fills these buckets. If they are due, each is reduced as soon as it is complete."""
        if self._every_micro_batch:
            # The last micro-batch's final bucket has had this one's forward pass to travel in.
            self._finish_reductions()
        for accumulator in accumulators:
            accumulator.complete.clear()
        matrices = (accumulator for accumulator in accumulators if not accumulator.bucket.holds_vectors)
        self._unreduced = [
            accumulator for accumulator in matrices if accumulator.transient or (last and accumulator.holders.size > 1)
        ]
        yield
        while self._unreduced:
            self._start_next_reduction()

    @torch.no_grad()
    def _start_next_reduction(self) -> None:
        accumulator = self._unreduced[-1]
        group = accumulator.holders.group
        full_gradient = accumulator.close()
        self._unreduced.pop()
        if accumulator.transient:
            self._finish_reductions()
        with self._mesh.clock.waiting():
            if self._zero == 0:
                wait = start_all_reduce(full_gradient, group)
            else:
                wait = start_reduce_scatter(full_gradient[accumulator.bucket.partition], full_gradient, group)
        self._in_flight.append((accumulator, wait))
        if not self._overlap:
            self._finish_reductions()

    @torch.no_grad()
    def _finish_reductions(self) -> None:
        """Wait for the reductions in flight, and add each transient bucket's result to its partition's gradient."""
        while self._in_flight:
            accumulator, wait = self._in_flight.popleft()
            with self._mesh.clock.waiting():
                wait()
            if accumulator.transient and accumulator.full_gradient is not None:
                part = accumulator.full_gradient[accumulator.bucket.partition]
                if accumulator.partition_is_set:
                    accumulator.partition_gradient.add_(part)
                else:
                    accumulator.partition_gradient.copy_(part)
                accumulator.full_gradient = None
                accumulator.partition_is_set = True

    @torch.no_grad()
    def finish(self) -> Tensor:
        """Complete every sum. Return this rank's contribution to the squared norm, in which each value counts once."""
        mesh = self._mesh
        self._finish_reductions()
        unreduced = {
            accumulator: accumulator.close()
            for accumulator in self._accumulators
            if accumulator.bucket.holds_vectors or accumulator.holders.size == 1
        }
        with mesh.clock.waiting():
            sum_together(
                [full_gradient for accumulator, full_gradient in unreduced.items() if accumulator.bucket.holds_vectors],
                mesh.dense_holders,
            )
            self._sum_within_the_replica(
                {accumulator: accumulator.partition_gradient for accumulator in self._accumulators}
            )
        for accumulator in self._accumulators:
            accumulator.partition_is_set = False
        counted = filter(self._counts_in_norm, self._accumulators)
        return _square_sum([accumulator.partition_gradient for accumulator in counted], mesh.device)

    def _counts_in_norm(self, accumulator: BucketAccumulator) -> bool:
        """Return whether this rank's copy of the bucket's partition is the one that counts in the gradient norm."""
        is_partitioned_or_first = self._zero > 0 or accumulator.holders.index == 0
        return is_partitioned_or_first and accumulator.bucket.kind.counts_on(self._mesh.tensor.index)

    def _sum_within_the_replica(self, parts: Mapping[BucketAccumulator, Tensor]) -> None:
        """Sum each bucket's gradient over the axes, other than the replicas', that its placement names."""
        for name, axis in self._mesh.axes.items():
            summed = {
                accumulator: part for accumulator, part in parts.items() if name in accumulator.bucket.kind.summed_over
            }
            sum_together([part for accumulator, part in summed.items() if not accumulator.bucket.kind.is_cut], axis)
            for accumulator, part in summed.items():
                if accumulator.bucket.kind.is_cut:  # too large to copy
                    axis.sum_(part)

    def squared_norm(self, terms: Sequence[float]) -> float | None:
        """Return the squared gradient norm from all ranks' summed terms, or None to have the iteration repeated."""
        return terms[0]


def sum_together(tensors: list[Tensor], axis: Axis) -> None:
    """All-reduce several small tensors in place, in one collective."""
    if tensors and axis.size > 1:
        sums = axis.sum_(torch.cat(tensors)).split([len(tensor) for tensor in tensors])
        torch._foreach_copy_(tensors, sums)


def _square_sum(tensors: list[Tensor], device: torch.device) -> Tensor:
    norms = [torch.zeros(1, device=device), *backend_of(device).norms(tensors)]
    return torch.cat(norms).double().square().sum()
