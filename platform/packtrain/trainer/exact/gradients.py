"""The gradients of `train.exact`: each term is cut to a grid, and the terms are summed as whole numbers.

A term is what one use of a parameter adds to its gradient: one micro-batch or tile, in one leaf of one layer. The terms
are the same at every layout, and whole numbers add up alike in any order and on any rank. The grid follows a bound on
every sum, which is each term's largest value, added up. An iteration whose bound does not suit its grid is computed
again on one that does.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.gradients import BucketAccumulator, Gradients, sum_together
from packtrain.trainer.exact.norm import VALUE_BITS, SquaredNorm
from packtrain.trainer.exact.sums import DIGITS, digits_of, values_of
from packtrain_models.devices.backend import backend_of
from packtrain_models.layers.execution import sharding_of
from packtrain_models.layers.transfers import Wait, start_all_reduce, start_reduce_scatter

# The bits that the bound on the sums may take as a fixed-point number. The most are `VALUE_BITS`.
_FEWEST_BITS = 52
_USUAL_BITS = 58


def _fingerprint(values: Tensor) -> Tensor:
    return values.detach().float().contiguous().view(torch.int32).sum(dtype=torch.int64)


class ExactGradients(Gradients):
    """Sums gradients as 64-bit fixed-point numbers, so that the result does not depend on the order of the sums."""

    def __init__(self, buckets: Sequence[Bucket], mesh: Mesh, zero: int) -> None:
        super().__init__(buckets, mesh, zero, always_transient=True)
        self._chunk_size = backend_of(mesh.device).SIZES.exact_at_once
        self._norm = SquaredNorm(self._chunk_size, mesh.device)
        self.norm_terms = self._norm.size + DIGITS
        # The sums that the terms are added to. A bucket that is reduced in each micro-batch has one only during a pass.
        self._bucket_sums: dict[BucketAccumulator, Tensor] = {}
        self._partition_sums: dict[BucketAccumulator, Tensor] = {}
        for accumulator in self._accumulators:
            if accumulator.is_reduced_each_micro_batch:
                self._partition_sums[accumulator] = torch.empty_like(accumulator.partition_gradient, dtype=torch.int64)
            else:
                self._bucket_sums[accumulator] = accumulator.allocate(torch.int64)
                self._partition_sums[accumulator] = self._bucket_sums[accumulator][accumulator.bucket.partition]
        self._begun = defaultdict[BucketAccumulator, set[int]](set)  # the members that have a term in the bucket's sum
        self._sending: deque[tuple[BucketAccumulator, Tensor, Wait]] = deque()
        self._extremes: list[Tensor] = []  # the lowest and the highest value of each term that the bound still lacks
        self._bound = torch.zeros(DIGITS, dtype=torch.float64, device=mesh.device)
        self._fingerprints: Tensor | None = None
        self._is_last = False

    @contextlib.contextmanager
    def fingerprinting(self) -> Iterator[Tensor]:
        """Yield a tensor that gets the fingerprints of the outputs and gradients.

        Meanwhile nothing is summed or sent.
        """
        self._fingerprints = torch.zeros(2, dtype=torch.int64, device=self._mesh.device)
        yield self._fingerprints
        self._fingerprints = None

    def _main_grad(self, accumulator: BucketAccumulator, number: int) -> tuple[Tensor, bool]:
        """Move any earlier term of this member to the fixed-point sum, and return its buffer to be overwritten."""
        if number in accumulator.written:
            assert accumulator.full_gradient is not None
            self._add_term(accumulator, number, accumulator.full_gradient)
        buffer, _ = super()._main_grad(accumulator, number)
        return buffer, True

    def backward(self, output: Tensor, grad: Tensor, last: bool, defers: bool = False) -> None:
        if self._fingerprints is not None:
            self._fingerprints[0] += _fingerprint(output)
        super().backward(output, grad, last, defers)

    @contextlib.contextmanager
    def _filling(self, accumulators: list[BucketAccumulator], last: bool) -> Iterator[None]:
        self._is_last = last
        with super()._filling(accumulators, last):
            yield
        for accumulator in accumulators:
            if not accumulator.transient:
                self._add_last_terms(accumulator)
        if self._extremes:
            lowest, highest = (torch.cat(self._extremes[side::2]) for side in (0, 1))
            self._bound += digits_of(torch.maximum(-lowest, highest), summed=True)
            self._extremes.clear()

    def _start_next_reduction(self) -> None:
        accumulator = self._unreduced[-1]
        self._add_last_terms(accumulator)
        self._unreduced.pop()
        accumulator.full_gradient = None
        if self._fingerprints is not None:
            return
        if accumulator.is_reduced_each_micro_batch:
            del self._begun[accumulator]
            self._start_reduction(accumulator, self._bucket_sums.pop(accumulator))
        elif accumulator.holders.size > 1 and self._is_last:
            self._start_reduction(accumulator, self._bucket_sums[accumulator])

    def _add_last_terms(self, accumulator: BucketAccumulator) -> None:
        """Move the term that each of the bucket's members holds to the fixed-point sum."""
        full_gradient = accumulator.close()
        if accumulator.is_reduced_each_micro_batch:
            self._finish_reductions()  # this frees the bucket that was sent before
        for number in range(len(accumulator.bucket.members)):
            self._add_term(accumulator, number, full_gradient)

    @torch.no_grad()
    def _add_term(self, accumulator: BucketAccumulator, number: int, full_gradient: Tensor) -> None:
        member = accumulator.bucket.members[number]
        term = full_gradient[member.offset : member.end]
        if self._fingerprints is not None:
            self._fingerprints[1] += _fingerprint(term)
            return
        kind = accumulator.bucket.kind
        if sharding_of(member.parameter).spec.is_by_expert:  # each expert counts by itself, wherever it lies
            by_expert = term.view(member.shape[0], -1)
            self._extremes += by_expert.amin(1), by_expert.amax(1)
        elif kind.is_cut or "tensor" in kind.summed_over or self._mesh.tensor.index == 0:  # the others repeat it
            self._extremes += (extreme[None] for extreme in torch.aminmax(term))
        if accumulator not in self._bucket_sums:
            self._bucket_sums[accumulator] = accumulator.allocate(torch.int64)
        total = self._bucket_sums[accumulator][member.offset : member.end]
        is_first = number not in self._begun[accumulator]
        self._begun[accumulator].add(number)
        for values, sums in zip(term.split(self._chunk_size), total.split(self._chunk_size), strict=True):
            values.mul_(2.0**self.grid_exponent)
            if is_first:
                sums.copy_(values)
            else:
                sums.add_(values.long())

    def _start_reduction(self, accumulator: BucketAccumulator, sums: Tensor) -> None:
        group = accumulator.holders.group
        partition = sums[accumulator.bucket.partition]
        with self._mesh.clock.waiting():
            wait = start_reduce_scatter(partition, sums, group) if self._zero else start_all_reduce(sums, group)
        self._sending.append((accumulator, partition, wait))

    def _finish_reductions(self) -> None:
        while self._sending:
            accumulator, partition, wait = self._sending.popleft()
            with self._mesh.clock.waiting():
                wait()
            if accumulator.is_reduced_each_micro_batch:
                if accumulator.partition_is_set:
                    self._partition_sums[accumulator].add_(partition)
                else:
                    self._partition_sums[accumulator].copy_(partition)
                accumulator.partition_is_set = True

    @torch.no_grad()
    def finish(self) -> Tensor:
        """Complete every sum. Return this rank's contributions to the squared norm and to the bound."""
        mesh = self._mesh
        self._finish_reductions()
        self._begun.clear()
        with mesh.clock.waiting():
            vectors = [sums for accumulator, sums in self._bucket_sums.items() if not accumulator.transient]
            sum_together(vectors, mesh.dense_holders)
            self._sum_within_the_replica(self._partition_sums)
        for accumulator, sums in self._partition_sums.items():
            accumulator.partition_is_set = False
            chunks = accumulator.partition_gradient.split(self._chunk_size), sums.split(self._chunk_size)
            for gradient, integers in zip(*chunks, strict=True):
                gradient.copy_(integers)
                if self._counts_in_norm(accumulator):
                    self._norm.add(gradient)
                gradient.mul_(2.0**-self.grid_exponent)
        terms = torch.cat((self._norm.take_terms(), self._bound))
        self._bound = torch.zeros_like(self._bound)
        return terms

    def squared_norm(self, terms: Sequence[float]) -> float | None:
        """Return the squared norm, or None if the grid did not suit the bound. Also choose the next grid."""
        (bound,) = values_of(terms[self._norm.size :])
        if not bound > 0:  # a value that is not finite has no place on the grid, so only the bound shows it
            return bound
        used = self.grid_exponent
        magnitude = math.frexp(bound)[1]
        self.grid_exponent = min(_USUAL_BITS - magnitude, 126)
        suits = _FEWEST_BITS <= used + magnitude <= VALUE_BITS or used == self.grid_exponent
        return math.ldexp(self._norm.value_of(terms), -2 * used) if suits else None
