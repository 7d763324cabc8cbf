"""A rank's gradients: accumulated in fp32, and summed over the replicas in fp32 on the rank that optimises them.

The layers add their products straight into a bucket's buffer. Up to ZeRO-1 that buffer lasts, and is reduced once an
iteration, during the last backward pass. From ZeRO-2 on it exists only while a backward pass fills it, and is then
reduced into the rank's own part. A pipeline stage may run the weights' products later, as a pass of their own.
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


class BucketSum:
    """One bucket's gradient. Nothing is cleared between uses: the first to write to a member overwrites it."""

    def __init__(self, bucket: Bucket, holders: Axis, zero: int, always_transient: bool) -> None:
        self.bucket = bucket
        self.holders = holders  # the ranks that it is summed over
        self.is_sent_each_time = zero > 1 and holders.size > 1 and not bucket.holds_vectors
        self.transient = self.is_sent_each_time or (always_transient and not bucket.holds_vectors)
        self.whole = None if self.transient else self.allocate()
        self.own = (
            torch.empty_like(bucket.working, dtype=torch.float32) if self.whole is None else self.whole[bucket.own]
        )
        self.own_is_set = False
        self.written: set[int] = set()  # members, by their number
        self.complete: set[int] = set()  # those that this backward pass is done with

    def allocate(self) -> Tensor:
        whole = self.bucket.working.new_empty(self.bucket.size, dtype=torch.float32)
        for gap in self.bucket.padding():
            whole[gap].zero_()
        return whole

    def close(self) -> Tensor:
        """The buffer, with zeros for the members that got no gradient."""
        for number, member in enumerate(self.bucket.members):
            if number not in self.written:
                gradient_sum(member.parameter)
        self.written.clear()
        assert self.whole is not None
        return self.whole


class Gradients:
    norm_terms = 1  # the numbers that `finish` returns
    grid_exponent = 0  # of exact sums

    def __init__(self, buckets: Sequence[Bucket], mesh: Mesh, zero: int, always_transient: bool = False) -> None:
        self._mesh = mesh
        self._zero = zero
        self._every_micro_batch = always_transient or (zero > 1 and mesh.dense_holders.size > 1)
        self._sums = [
            BucketSum(bucket, mesh.holders[bucket.kind.holder_axes], zero, always_transient) for bucket in buckets
        ]
        self._overlap = mesh.dense_holders.sends_in_the_background  # otherwise reducing early would only add waits
        self._unsent: list[BucketSum] = []  # every replica sends them in this order, from the end
        self._in_flight: deque[tuple[BucketSum, Wait]] = deque()
        self._places: dict[Tensor, tuple[BucketSum, int]] = {}  # each parameter's bucket, and its number there
        for each in self._sums:
            for number, member in enumerate(each.bucket.members):
                self._places[member.parameter] = each, number
                set_main_grad(member.parameter, functools.partial(self._main_grad, each, number))
                # Autograd calls these after a parameter's last use: the first with None if the layers added it all.
                member.parameter.register_hook(functools.partial(self._after_last_use, each, number))
                member.parameter.register_post_accumulate_grad_hook(functools.partial(self._take_grad, each, number))

    @property
    def own(self) -> dict[Bucket, Tensor]:
        """For each bucket, the gradient of this rank's part. It is complete after `finish`."""
        return {each.bucket: each.own for each in self._sums}

    def _main_grad(self, total: BucketSum, number: int) -> tuple[Tensor, bool]:
        if total.transient and not total.written:
            if not self._unsent or any(each is total for each, _ in self._in_flight):
                self._receive()  # what the last micro-batch left in flight
            total.whole = total.allocate()
        assert total.whole is not None
        member = total.bucket.members[number]
        first = number not in total.written
        total.written.add(number)
        return total.whole[member.offset : member.end].view(member.shape), first

    def _after_last_use(self, total: BucketSum, number: int, grad: Tensor | None) -> None:
        if grad is None:
            self._complete(total, number)

    def _take_grad(self, total: BucketSum, number: int, parameter: Tensor) -> None:
        if parameter.grad is not None:
            gradient_sum(parameter).add_(parameter.grad)
            parameter.grad = None
            self._complete(total, number)

    def _complete(self, total: BucketSum, number: int) -> None:
        total.complete.add(number)
        if self._overlap or self._every_micro_batch:
            while self._unsent and len(self._unsent[-1].complete) == len(self._unsent[-1].bucket.members):
                self._send_next()

    def backward(self, output: Tensor, grad: Tensor, last: bool, defers: bool = False) -> None:
        """`last`: of this replica's micro-batches in the iteration. `defers`: `add_deferred` completes this one."""
        with self._filling([each for each in self._sums if not (defers and each.bucket.kind.deferrable)], last):
            if output.requires_grad:  # a first stage may have nothing that trains
                output.backward(grad)

    @torch.no_grad()
    def add_deferred(self, products: list[WeightProduct], last: bool) -> None:
        """Run the products of the earliest micro-batch that still lacks them. The list is emptied as they run."""
        left = Counter(product.weight for product in products)
        products.reverse()
        with self._filling([each for each in self._sums if each.bucket.kind.deferrable], last):
            while products:
                weight, run = products.pop()
                run()
                left[weight] -= 1
                if not left[weight]:
                    self._complete(*self._places[weight])

    @contextlib.contextmanager
    def _filling(self, sums: list[BucketSum], last: bool) -> Iterator[None]:
        """Around a pass that fills these buckets. If they are due, each is sent as soon as it is complete."""
        if self._every_micro_batch:
            self._receive()  # the last micro-batch's final bucket has had this one's forward pass to travel in
        for each in sums:
            each.complete.clear()
        matrices = (each for each in sums if not each.bucket.holds_vectors)
        self._unsent = [each for each in matrices if each.transient or (last and each.holders.size > 1)]
        yield
        while self._unsent:
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        total = self._unsent[-1]
        group = total.holders.group
        whole = total.close()
        self._unsent.pop()
        if total.transient:
            self._receive()
        with self._mesh.clock.waiting():
            if self._zero == 0:
                wait = start_all_reduce(whole, group)
            else:
                wait = start_reduce_scatter(whole[total.bucket.own], whole, group)
        self._in_flight.append((total, wait))
        if not self._overlap:
            self._receive()

    @torch.no_grad()
    def _receive(self) -> None:
        while self._in_flight:
            total, wait = self._in_flight.popleft()
            with self._mesh.clock.waiting():
                wait()
            if total.transient and total.whole is not None:
                part = total.whole[total.bucket.own]
                if total.own_is_set:
                    total.own.add_(part)
                else:
                    total.own.copy_(part)
                total.whole = None
                total.own_is_set = True

    @torch.no_grad()
    def finish(self) -> Tensor:
        """Complete every sum. Returns this rank's term of the squared norm, in which each value counts once."""
        mesh = self._mesh
        self._receive()
        unsent = {each: each.close() for each in self._sums if each.bucket.holds_vectors or each.holders.size == 1}
        with mesh.clock.waiting():
            sum_together([whole for each, whole in unsent.items() if each.bucket.holds_vectors], mesh.dense_holders)
            self._sum_within_the_replica({each: each.own for each in self._sums})
        for each in self._sums:
            each.own_is_set = False
        return _square_sum([each.own for each in self._sums if self._counts_here(each)], mesh.device)

    def _counts_here(self, total: BucketSum) -> bool:
        """Whether this rank's part of it is the one that counts in the norm."""
        is_partitioned_or_first = self._zero > 0 or total.holders.index == 0
        return is_partitioned_or_first and total.bucket.kind.counts_on(self._mesh.tensor.index)

    def _sum_within_the_replica(self, parts: Mapping[BucketSum, Tensor]) -> None:
        """Sums each bucket's gradient over the axes, beside the replicas', that its placement names."""
        for name, axis in self._mesh.axes.items():
            summed = {each: part for each, part in parts.items() if name in each.bucket.kind.summed_over}
            sum_together([part for each, part in summed.items() if not each.bucket.kind.is_cut], axis)
            for each, part in summed.items():
                if each.bucket.kind.is_cut:  # too large to copy
                    axis.sum_(part)

    def squared_norm(self, terms: Sequence[float]) -> float | None:
        """The gradient's squared norm, from all ranks' summed terms. None if the iteration must be repeated."""
        return terms[0]


def sum_together(tensors: list[Tensor], axis: Axis) -> None:
    """Small tensors in one collective."""
    if tensors and axis.size > 1:
        sums = axis.sum_(torch.cat(tensors)).split([len(each) for each in tensors])
        torch._foreach_copy_(tensors, sums)


def _square_sum(tensors: list[Tensor], device: torch.device) -> Tensor:
    norms = [torch.zeros(1, device=device), *backend_of(device).norms(tensors)]
    return torch.cat(norms).double().square().sum()
