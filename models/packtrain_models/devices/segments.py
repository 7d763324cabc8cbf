"""Attention over a part of the keys. Each part gives a log-sum-exp, by which the parts' results are merged.

The backward pass of a part takes the merged output and log-sum-exp, and gives that part's terms of the gradients.
Queries are [tokens, heads, head_dim], keys and values [keys, a divisor of heads, head_dim], and a log-sum-exp
[tokens, heads] in fp32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

_NO_KEY = -1e30  # the score of a key that is not seen; minus infinity would give NaN where none is


class Segments(NamedTuple):
    """Runs of queries, each with a run of keys of its own, whose last keys are those of the queries themselves."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    query_bounds: Tensor  # their running sums from 0, in int32 on the device
    key_bounds: Tensor
    key_rows: Tensor | None = None  # in a forest, each key's row in k and v. Only `layers/ancestors.py` takes this.

    @classmethod
    def of(cls, queries: np.ndarray, keys: np.ndarray, on_device: Callable[[np.ndarray], Tensor]) -> Segments:
        bounds = (on_device(np.cumsum([0, *sizes], dtype=np.int32)) for sizes in (queries, keys))
        return cls(tuple(queries.tolist()), tuple(keys.tolist()), *bounds)


class Scores(NamedTuple):
    """How attention makes its scores from the queries and keys: a scale, a sliding window and a soft cap."""

    scale: float
    window: int | None = None
    cap: float | None = None


class PartKernel(Protocol):
    """Attention over a part of the keys, which returns the output and the log-sum-exp.

    With `segments` attention is causal, and without them every query sees every key.
    """

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None, scores: Scores
    ) -> tuple[Tensor, Tensor]: ...

    def backward(
        self,
        grad: Tensor,
        out: Tensor,
        lse: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments | None,
        scores: Scores,
    ) -> tuple[Tensor, Tensor, Tensor]: ...


def merge_(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
    """Merge the result over another part of the keys into `out` and `lse`, which are in fp32."""
    out.lerp_(other.float(), torch.sigmoid(other_lse - lse)[..., None])
    lse.copy_(torch.logaddexp(lse, other_lse))


def add_sinks_(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """Give each head a further score that has no value, as gpt-oss does. It only takes its share of the softmax."""
    out.mul_(torch.sigmoid(lse - sinks)[..., None])
    lse.copy_(torch.logaddexp(lse, sinks.float()))


def sinks_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of the sinks. `out` and `lse` are the results with the sinks added."""
    return -((sinks - lse).exp() * torch.linalg.vecdot(grad, out)).sum(0).to(sinks.dtype)


class Rectangle(NamedTuple):
    """A range of queries and a range of keys, whose scores are computed together."""

    queries: slice
    keys: slice
    ahead: int | None  # the first query's position less the first key's, or None if every key is seen

    def unseen(self, window: int | None, device: torch.device) -> Tensor:
        """Return a mask [queries, keys] that is true where the query must not see the key."""
        assert self.ahead is not None
        rows, columns = (torch.arange(side.stop - side.start, device=device) for side in self[:2])
        distance = rows[:, None] + self.ahead - columns
        return (distance < 0) | (distance >= window) if window else distance < 0


class InRectangles:
    """A `PartKernel` of plain products, one rectangle of scores at a time. It runs on any device and in any type."""

    def __init__(self, most_queries: int, most_keys: int) -> None:
        self._most_queries = most_queries
        self._most_keys = most_keys

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        out = q.new_zeros(*q.shape[:2], v.shape[-1], dtype=torch.float32)
        lse = q.new_full(q.shape[:2], _NO_KEY, dtype=torch.float32)
        for rectangle in self._rectangles(len(q), len(k), segments, scores.window):
            found = self.attend(q[rectangle.queries], k[rectangle.keys], v[rectangle.keys], rectangle, scores)
            merge_(out[rectangle.queries], lse[rectangle.queries], *found)
        return out.to(q.dtype), lse

    def backward(
        self,
        grad: Tensor,
        out: Tensor,
        lse: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments | None,
        scores: Scores,
    ) -> tuple[Tensor, Tensor, Tensor]:
        gradients = [torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v)]
        for rectangle in self._rectangles(len(q), len(k), segments, scores.window):
            query_tensors = (x[rectangle.queries] for x in (grad, out, lse, q))
            terms = self.attend_backward(*query_tensors, k[rectangle.keys], v[rectangle.keys], rectangle, scores)
            for gradient, rows, term in zip(
                gradients, (rectangle.queries, rectangle.keys, rectangle.keys), terms, strict=True
            ):
                gradient[rows] += term
        return gradients[0].to(q.dtype), gradients[1].to(q.dtype), gradients[2].to(q.dtype)

    def _rectangles(
        self, queries: int, keys: int, segments: Segments | None, window: int | None
    ) -> Iterator[Rectangle]:
        """Yield rectangles that together cover every key that each query sees."""
        sizes = zip(segments.queries, segments.keys, strict=True) if segments else [(queries, keys)]
        first_query = first_key = 0
        for count, seen in sizes:
            query_to_key = first_key + seen - count - first_query  # from a query's row to that of its own key
            for rows in _cut(first_query, first_query + count, self.most_queries(window)):
                if segments is None:
                    yield from (Rectangle(rows, key_range, None) for key_range in _cut(0, keys, self._most_keys))
                    continue
                diagonal = slice(rows.start + query_to_key, rows.stop + query_to_key)
                begin = max(first_key, diagonal.start - window + 1) if window else first_key
                seen_by_all = min(max(begin, diagonal.stop - window), diagonal.start) if window else begin
                if seen_by_all > begin:
                    yield Rectangle(rows, slice(begin, seen_by_all), diagonal.start - begin)
                yield from (
                    Rectangle(rows, key_range, None) for key_range in _cut(seen_by_all, diagonal.start, self._most_keys)
                )
                yield Rectangle(rows, diagonal, 0)
            first_query += count
            first_key += seen

    def most_queries(self, window: int | None) -> int:
        return self._most_queries

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rectangle: Rectangle, scores: Scores) -> tuple[Tensor, Tensor]:
        products = self._scores(q, k, rectangle, scores)[0]
        lse = products.logsumexp(-1, keepdim=True)
        out = products.sub_(lse).exp_() @ v.float().transpose(0, 1)
        return _by_token(out, len(q)), _by_token(lse, len(q))[..., 0]

    def attend_backward(self, *tensors: Any) -> tuple[Tensor, ...]:
        grad, out, lse, q, k, v, rectangle, scores = tensors
        products, slope = self._scores(q, k, rectangle, scores)
        offset = torch.linalg.vecdot(grad.float(), out.float())
        grad, lse, offset, by_group = (_by_group(x, k) for x in (grad, lse[..., None], offset[..., None], q))
        probabilities = products.sub_(lse).exp_()
        grad_scores = (grad @ v.float().permute(1, 2, 0)).sub_(offset).mul_(probabilities).mul_(slope * scores.scale)
        grad_q = _by_token(grad_scores @ k.float().transpose(0, 1), len(q))
        return grad_q, (grad_scores.mT @ by_group).transpose(0, 1), (probabilities.mT @ grad).transpose(0, 1)

    def _scores(self, q: Tensor, k: Tensor, rectangle: Rectangle, scores: Scores) -> tuple[Tensor, Tensor | float]:
        """Return the rectangle's scores as [KV heads, group x queries, keys], and the slope of the cap at each."""
        products = (_by_group(q, k) @ k.float().permute(1, 2, 0)).mul_(scores.scale)
        slope: Tensor | float = 1.0
        if scores.cap:
            slope = 1 - products.div_(scores.cap).tanh_().square()
            products *= scores.cap
        if rectangle.ahead is not None:
            products.unflatten(1, (-1, len(q))).masked_fill_(rectangle.unseen(scores.window, q.device), _NO_KEY)
        return products, slope


def _cut(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))


def _by_group(x: Tensor, k: Tensor) -> Tensor:
    """Rearrange [tokens, heads, columns] as [KV heads, group x tokens, columns], in fp32."""
    return x.float().transpose(0, 1).reshape(k.shape[1], -1, x.shape[-1])


def _by_token(x: Tensor, tokens: int) -> Tensor:
    return x.reshape(-1, tokens, x.shape[-1]).transpose(0, 1)


class _ByPartKernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        kernel: PartKernel,
        segments: Segments,
        scores: Scores,
    ) -> Tensor:
        out, lse = kernel.forward(q, k, v, segments, scores)
        if sinks is not None:
            add_sinks_(out, lse, sinks)
        ctx.save_for_backward(out, lse, q, k, v, sinks)
        ctx.settings = kernel, segments, scores
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel, segments, scores = ctx.settings
        out, lse, q, k, v, sinks = ctx.saved_tensors
        grad = grad.contiguous()
        grad_sinks = sinks_gradient(grad, out, lse, sinks) if ctx.needs_input_grad[3] else None
        return *kernel.backward(grad, out, lse, q, k, v, segments, scores), grad_sinks, None, None, None


def attend_by_part_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Segments,
    scores: Scores,
    kernel: PartKernel,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend within whole documents, where `Backend.attend` will not do.

    That is so in a forest, with a cap or sinks, and under a window on documents that are too long for a mask.
    """
    return _ByPartKernel.apply(q, k, v, sinks, kernel, documents, scores)
