"""Attention through a forest, in which each token attends to its own ancestors.

A branch is a run of queries whose keys are those of its whole sequence. Flash attention takes such runs as they are,
with the causal mask aligned to the last key, so no mask is ever stored. The sequences' keys are gathered for a few
branches at a time, and again in the backward pass, so a layer keeps only one key for each computed token.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.fast_paths import FastPaths
from packtrain_models.devices.segments import PartKernel, Scores, Segments


def part_kernel(q: Tensor, scores: Scores, fast_paths: FastPaths) -> PartKernel:
    """Return the device's fastest `PartKernel` for these queries, in a form that also takes `Segments.key_rows`."""
    return _Gathering(backend_of(q).part_kernel(q, scores, fast_paths))


class _Gathering:
    """A `PartKernel` that gathers each segment's keys, and passes them to another kernel."""

    def __init__(self, kernel: PartKernel) -> None:
        self._kernel = kernel

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        if segments is None or segments.key_rows is None:
            return self._kernel.forward(q, k, v, segments, scores)
        out = q.new_empty(*q.shape[:2], v.shape[-1])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        for queries, rows, group in _groups(segments, len(k)):
            gathered = k.index_select(0, rows), v.index_select(0, rows)
            out[queries], lse[queries] = self._kernel.forward(q[queries], *gathered, group, scores)
            del gathered
        return out, lse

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
        if segments is None or segments.key_rows is None:
            return self._kernel.backward(grad, out, lse, q, k, v, segments, scores)
        grad_q = q.new_empty(q.shape)
        sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v)]
        for queries, rows, group in _groups(segments, len(k)):
            gathered = k.index_select(0, rows), v.index_select(0, rows)
            of_queries = grad[queries], out[queries], lse[queries], q[queries]
            grad_q[queries], *terms = self._kernel.backward(*of_queries, *gathered, group, scores)
            del gathered
            for summed in sums:
                backend_of(q).add_rows_(summed, rows, terms.pop(0).float())
        return grad_q, sums[0].to(k.dtype), sums[1].to(v.dtype)


def _groups(segments: Segments, most_keys: int) -> Iterator[tuple[slice, Tensor, Segments]]:
    """Cut the segments into groups of up to `most_keys` keys. Yield each one's queries, keys' rows and segments."""
    assert segments.key_rows is not None
    first = first_query = first_key = queries = keys = 0
    for last, (query_count, key_count) in enumerate(zip(segments.queries, segments.keys, strict=True), 1):
        queries += query_count
        keys += key_count
        if last < len(segments.keys) and keys + segments.keys[last] <= most_keys:
            continue
        group = Segments(
            segments.queries[first:last],
            segments.keys[first:last],
            segments.query_bounds[first : last + 1] - first_query,
            segments.key_bounds[first : last + 1] - first_key,
        )
        yield slice(first_query, first_query + queries), segments.key_rows[first_key : first_key + keys], group
        first, first_query, first_key = last, first_query + queries, first_key + keys
        queries = keys = 0
