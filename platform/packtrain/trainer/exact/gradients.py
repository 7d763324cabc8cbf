"""The gradients of `train.exact`: each micro-batch's are cut to a grid and summed as whole numbers.

Whole numbers add up alike in any order and on any rank. The grid follows a bound on every sum: each micro-batch's
largest value, added up. An iteration whose bound does not suit its grid is computed again on one that does.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.gradients import BucketAccumulator, Gradients, sum_together
from packtrain.trainer.exact.sums import DIGITS, digits_of, values_of
from packtrain_models.devices.backend import backend_of
from packtrain_models.layers.deferral import WeightProduct
from packtrain_models.layers.transfers import Wait, start_all_reduce, start_reduce_scatter

# The bits that the bound on the sums may take as a fixed-point number.
_FEWEST_BITS = 52
_USUAL_BITS = 58
_MOST_BITS = 62
_ROW = 32  # every partition begins on a multiple of this, so the rows are the same at any replica count


def _fingerprint(values: Tensor) -> Tensor:
    return values.detach().float().contiguous().view(torch.int32).sum(dtype=torch.int64)


class ExactGradients(Gradients):
    """Sums gradients as 64-bit fixed-point numbers, so that the result does not depend on the order of the sums."""

    norm_terms = 2 * DIGITS

    def __init__(self, buckets: Sequence[Bucket], mesh: Mesh, zero: int) -> None:
        super().__init__(buckets, mesh, zero, always_transient=True)
        self._integers = {
            accumulator: accumulator.partition_gradient.new_empty(
                len(accumulator.partition_gradient)
                if accumulator.is_reduced_each_micro_batch
                else accumulator.bucket.size,
                dtype=torch.int64,
            )
            for accumulator in self._accumulators
        }
        self._begun: set[BucketAccumulator] = set()  # the buckets whose integers hold a sum from this iteration
        self._sending: deque[tuple[BucketAccumulator, Tensor, Wait]] = deque()
        self._largest: list[Tensor] = []  # each bucket's extreme values in this backward pass
        self._largest_of_deferred: deque[list[Tensor]] = deque()  # the same, for each micro-batch that is not complete
        self._bound = torch.zeros(DIGITS, dtype=torch.float64, device=mesh.device)
        self._fingerprints: Tensor | None = None
        self._is_last = False

    def _partition_integers(self, accumulator: BucketAccumulator) -> Tensor:
        integers = self._integers[accumulator]
        return integers if accumulator.is_reduced_each_micro_batch else integers[accumulator.bucket.partition]

    @contextlib.contextmanager
    def fingerprinting(self) -> Iterator[Tensor]:
        """Yield a tensor that gets the fingerprints of the outputs and gradients.

        Meanwhile nothing is summed or sent.
        """
        self._fingerprints = torch.zeros(2, dtype=torch.int64, device=self._mesh.device)
        yield self._fingerprints
        self._fingerprints = None

    def backward(self, output: Tensor, grad: Tensor, last: bool, defers: bool = False) -> None:
        self._is_last, self._largest = last, [torch.zeros((), device=self._mesh.device)]
        if self._fingerprints is not None:
            self._fingerprints[0] += _fingerprint(output)
        super().backward(output, grad, last, defers)
        for accumulator in self._accumulators:
            if not accumulator.transient:
                self._add_as_integers(accumulator, accumulator.close())
        if defers:
            self._largest_of_deferred.append(self._largest)
        else:
            self._add_to_bound()

    def add_deferred(self, products: list[WeightProduct], last: bool) -> None:
        self._is_last, self._largest = last, self._largest_of_deferred.popleft()
        super().add_deferred(products, last)
        self._add_to_bound()

    def _add_to_bound(self) -> None:
        if self._fingerprints is None:
            self._bound += digits_of(torch.stack(self._largest).abs().max())

    def _start_next_reduction(self) -> None:
        full_gradient = self._unreduced[-1].close()
        accumulator = self._unreduced.pop()
        accumulator.full_gradient = None
        self._add_as_integers(accumulator, full_gradient)

    @torch.no_grad()
    def _add_as_integers(self, accumulator: BucketAccumulator, full_gradient: Tensor) -> None:
        """Add one micro-batch's gradient to the bucket's fixed-point sum."""
        if self._fingerprints is not None:
            self._fingerprints[1] += _fingerprint(full_gradient)
            return
        self._largest += torch.aminmax(full_gradient)
        if accumulator.is_reduced_each_micro_batch:
            self._finish_reductions()
            integers = torch.empty_like(full_gradient, dtype=torch.int64)
            adds = False
        else:
            integers = self._integers[accumulator]
            adds = accumulator in self._begun
            self._begun.add(accumulator)
        chunk_size = backend_of(full_gradient).SIZES.exact_at_once
        for values, sums in zip(full_gradient.split(chunk_size), integers.split(chunk_size), strict=True):
            values.mul_(2.0**self.grid_exponent)
            if adds:
                sums.add_(values.long())
            else:
                sums.copy_(values)
        is_due_at_the_end = accumulator.transient and accumulator.holders.size > 1 and self._is_last
        if accumulator.is_reduced_each_micro_batch or is_due_at_the_end:
            group = accumulator.holders.group
            partition = integers[accumulator.bucket.partition]
            with self._mesh.clock.waiting():
                if self._zero:
                    wait = start_reduce_scatter(partition, integers, group)
                else:
                    wait = start_all_reduce(integers, group)
            self._sending.append((accumulator, partition, wait))

    def _finish_reductions(self) -> None:
        while self._sending:
            accumulator, partition, wait = self._sending.popleft()
            with self._mesh.clock.waiting():
                wait()
            if accumulator.is_reduced_each_micro_batch:
                if accumulator in self._begun:
                    self._integers[accumulator].add_(partition)
                else:
                    self._integers[accumulator].copy_(partition)
                self._begun.add(accumulator)

    @torch.no_grad()
    def finish(self) -> Tensor:
        """Complete every sum. Return the digits of this rank's contributions to the squared norm and to the bound."""
        mesh = self._mesh
        partitions = {accumulator: self._partition_integers(accumulator) for accumulator in self._accumulators}
        self._finish_reductions()
        self._begun.clear()
        with mesh.clock.waiting():
            sum_together(
                [self._integers[accumulator] for accumulator in partitions if not accumulator.transient],
                mesh.dense_holders,
            )
            self._sum_within_the_replica(partitions)
        square = torch.zeros_like(self._bound)
        for accumulator, integers in partitions.items():
            gradient = accumulator.partition_gradient
            gradient.copy_(integers).mul_(2.0**-self.grid_exponent)
            if self._counts_in_norm(accumulator):
                square += digits_of(backend_of(gradient).squares_by_row(gradient.view(-1, _ROW)), summed=True)
        terms = torch.cat((square, self._bound))
        self._bound = torch.zeros_like(square)
        return terms

    def squared_norm(self, terms: Sequence[float]) -> float | None:
        """Return the squared norm, or None if the grid did not suit the bound. Also choose the next grid."""
        square, bound = values_of(terms)
        if not bound > 0:  # a value that is not finite has no place on the grid, so only the bound shows it
            return square + bound
        used = self.grid_exponent
        magnitude = math.frexp(bound)[1]
        self.grid_exponent = min(_USUAL_BITS - magnitude, 126)
        suits = _FEWEST_BITS <= used + magnitude <= _MOST_BITS or used == self.grid_exponent
        return square if suits else None
