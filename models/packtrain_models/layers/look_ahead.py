"""Attention in which an image's tokens also see the later tokens of that image, as in Gemma 3.

The later keys are a second part of the keys. Read backwards, each query's later keys are its earlier ones, so the
causal kernel computes that part too, and no mask is stored.
"""

from __future__ import annotations

from torch import Tensor

from packtrain_models.batch import LookAhead
from packtrain_models.devices.segments import PartKernel, Scores, Segments, merge_


class LookingAhead:
    """A `PartKernel` that merges another's causal result with that over the later keys of each image."""

    def __init__(self, kernel: PartKernel, look_ahead: LookAhead) -> None:
        self._kernel = kernel
        self._queries, self._runs = look_ahead
        self._keys = look_ahead.queries + 1

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        queries, keys = self._queries, self._keys
        out, lse = self._kernel.forward(q, k, v, segments, scores)
        merged = out[queries].float(), lse[queries]
        merge_(*merged, *self._kernel.forward(q[queries], k[keys], v[keys], self._runs, scores._replace(window=None)))
        out[queries], lse[queries] = merged[0].to(out.dtype), merged[1]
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
        queries, keys = self._queries, self._keys
        gradients = self._kernel.backward(grad, out, lse, q, k, v, segments, scores)
        of_queries = grad[queries], out[queries], lse[queries], q[queries]
        terms = self._kernel.backward(*of_queries, k[keys], v[keys], self._runs, scores._replace(window=None))
        for gradient, rows, term in zip(gradients, (queries, keys, keys), terms, strict=True):
            gradient[rows] += term
        return gradients
