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
from packtrain.trainer.engine.gradients import BucketSum, Gradients, sum_together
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
    norm_terms = 2 * DIGITS

    def __init__(self, buckets: Sequence[Bucket], mesh: Mesh, zero: int) -> None:
        super().__init__(buckets, mesh, zero, always_transient=True)
        self._integers = {
            each: each.own.new_empty(len(each.own) if each.is_sent_each_time else each.bucket.size, dtype=torch.int64)
            for each in self._sums
        }
        self._begun: set[BucketSum] = set()  # in this iteration
        self._sending: deque[tuple[BucketSum, Tensor, Wait]] = deque()
        self._largest: list[Tensor] = []  # of each bucket, in this backward pass
        self._largest_of_deferred: deque[list[Tensor]] = deque()  # the same, for each micro-batch that is not complete
        self._bound = torch.zeros(DIGITS, dtype=torch.float64, device=mesh.device)
        self._fingerprints: Tensor | None = None
        self._is_last = False

    def _own_integers(self, total: BucketSum) -> Tensor:
        return self._integers[total] if total.is_sent_each_time else self._integers[total][total.bucket.own]

    @contextlib.contextmanager
    def fingerprinting(self) -> Iterator[Tensor]:
        """Meanwhile nothing is summed or sent. The tensor gets the fingerprints of the outputs and the gradients."""
        self._fingerprints = torch.zeros(2, dtype=torch.int64, device=self._mesh.device)
        yield self._fingerprints
        self._fingerprints = None

    def backward(self, output: Tensor, grad: Tensor, last: bool, defers: bool = False) -> None:
        self._is_last, self._largest = last, [torch.zeros((), device=self._mesh.device)]
        if self._fingerprints is not None:
            self._fingerprints[0] += _fingerprint(output)
        super().backward(output, grad, last, defers)
        for each in self._sums:
            if not each.transient:
                self._take(each, each.close())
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

    def _send_next(self) -> None:
        whole = self._unsent[-1].close()
        total = self._unsent.pop()
        total.whole = None
        self._take(total, whole)

    @torch.no_grad()
    def _take(self, total: BucketSum, whole: Tensor) -> None:
        """Adds one micro-batch's gradient to the bucket's fixed-point sum."""
        if self._fingerprints is not None:
            self._fingerprints[1] += _fingerprint(whole)
            return
        self._largest += torch.aminmax(whole)
        if total.is_sent_each_time:
            self._receive()
            integers = torch.empty_like(whole, dtype=torch.int64)
            adds = False
        else:
            integers = self._integers[total]
            adds = total in self._begun
            self._begun.add(total)
        step = backend_of(whole).SIZES.exact_at_once
        for values, sums in zip(whole.split(step), integers.split(step), strict=True):
            values.mul_(2.0**self.grid_exponent)
            if adds:
                sums.add_(values.long())
            else:
                sums.copy_(values)
        if total.is_sent_each_time or (total.transient and total.holders.size > 1 and self._is_last):
            group = total.holders.group
            own = integers[total.bucket.own]
            with self._mesh.clock.waiting():
                wait = start_reduce_scatter(own, integers, group) if self._zero else start_all_reduce(integers, group)
            self._sending.append((total, own, wait))

    def _receive(self) -> None:
        while self._sending:
            total, own, wait = self._sending.popleft()
            with self._mesh.clock.waiting():
                wait()
            if total.is_sent_each_time:
                if total in self._begun:
                    self._integers[total].add_(own)
                else:
                    self._integers[total].copy_(own)
                self._begun.add(total)

    @torch.no_grad()
    def finish(self) -> Tensor:
        """Returns the digits of this rank's term of the squared norm, and those of its term of the bound."""
        mesh = self._mesh
        own = {each: self._own_integers(each) for each in self._sums}
        self._receive()
        self._begun.clear()
        with mesh.clock.waiting():
            sum_together([self._integers[each] for each in own if not each.transient], mesh.dense_holders)
            self._sum_within_the_replica(own)
        square = torch.zeros_like(self._bound)
        for each, integers in own.items():
            each.own.copy_(integers).mul_(2.0**-self.grid_exponent)
            if self._counts_here(each):
                square += digits_of(backend_of(each.own).squares_by_row(each.own.view(-1, _ROW)), summed=True)
        terms = torch.cat((square, self._bound))
        self._bound = torch.zeros_like(square)
        return terms

    def squared_norm(self, terms: Sequence[float]) -> float | None:
        square, bound = values_of(terms)
        if not bound > 0:  # a value that is not finite has no place on the grid, so only the bound shows it
            return square + bound
        used = self.grid_exponent
        magnitude = math.frexp(bound)[1]
        self.grid_exponent = min(_USUAL_BITS - magnitude, 126)
        suits = _FEWEST_BITS <= used + magnitude <= _MOST_BITS or used == self.grid_exponent
        return square if suits else None
