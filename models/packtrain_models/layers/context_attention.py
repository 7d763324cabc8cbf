"""Attention for one tile of a rank's share of the tokens, whose keys may lie in earlier tiles and on other ranks.

A rank keeps only its own keys and values for the backward pass, and fetches the others again. Their gradients go back
to their owners, and add up there in fp32. Keys and values travel as one tensor, [keys, heads, 2 x head_dim].
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import Tile
from packtrain_models.context.routes import Far, Near, Route
from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.fast_paths import FastPaths
from packtrain_models.devices.segments import Scores, add_sinks_, merge_, sinks_gradient
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.layers.execution import Execution


class KeyStore:
    """One layer's keys and values of all of a rank's tiles. The backward pass goes through the tiles from the last, so
    a tile's gradient is complete by the time that it is reached."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._values: Tensor | None = None
        self._gradient: Tensor | None = None

    def put(self, tile: Tile, k: Tensor, v: Tensor) -> Tensor:
        """Returns those of all tiles."""
        if self._values is None:
            self._values = k.new_empty(self._tokens, k.shape[1], 2 * k.shape[2])
        for half, x in zip(self._values[tile.keys].chunk(2, -1), (k, v), strict=True):
            half.copy_(x.detach()[: len(half)])
        return self._values

    @property
    def values(self) -> Tensor:
        assert self._values is not None
        return self._values

    @property
    def gradient(self) -> Tensor:
        if self._gradient is None:
            self._gradient = torch.zeros_like(self.values, dtype=torch.float32)
        return self._gradient


class _Call(NamedTuple):
    tile: Tile
    route: Route
    store: KeyStore | None  # None if there is one tile
    group: ExchangeGroup
    scores: Scores
    report_progress: Callable[[], None]
    fast_paths: FastPaths


def attend_in_context(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tile: Tile,
    key_store: KeyStore | None,
    scores: Scores,
    execution: Execution,
    sinks: Tensor | None = None,
) -> Tensor:
    """As `Backend.attend`, for a batch that is a tile. `sinks` has a further score for each head, with no value."""
    route = tile.routes.of(tile.number, scores.window, q.device)
    call = _Call(
        tile, route, key_store, execution.context_group, scores, execution.report_progress, execution.fast_paths
    )
    return _Attend.apply(q, k, v, sinks, call)


def _near_keys(own: Tensor, near: Near, group: ExchangeGroup) -> Tensor:
    if isinstance(near.sent, slice):
        return own[near.sent]
    assert near.order is not None
    return group.start_exchange(own.index_select(0, near.sent), near.outgoing, near.incoming)().index_select(
        0, near.order
    )


def _far_keys(own: Tensor, rounds: Sequence[Far], group: ExchangeGroup) -> Iterator[tuple[Far, Tensor]]:
    """Each round travels while the one before is computed."""

    def start(far: Far) -> Callable[[], Tensor]:
        rows = own[far.rows]
        if group.size == 1:
            return lambda: rows
        return group.start_exchange(rows.repeat(group.size, 1, 1), [len(rows)] * group.size, far.incoming)

    arriving = [start(far) for far in rounds[:1]]
    for number, far in enumerate(rounds):
        arrived = [arriving.pop()()]
        arriving += map(start, rounds[number + 1 : number + 2])
        yield far, arrived.pop()


def _halves(keys: Tensor) -> tuple[Tensor, Tensor]:
    k, v = keys.chunk(2, -1)
    return k, v


def _padded(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else F.pad(x, (0, 0, 0, 0, 0, rows - len(x)))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _Call) -> Tensor:
        tile, route, store, group, scores, report_progress, fast_paths = call
        real = tile.keys.stop - tile.keys.start
        own = store.put(tile, k, v) if store else torch.cat((k[:real], v[:real]), -1)
        kernel = backend_of(q).part_kernel(q, scores, fast_paths)
        keys = _near_keys(own, route.near, group)
        if real:
            out, lse = kernel.forward(q[:real], *_halves(keys), route.near.segments, scores)
        else:
            out = q[:0].clone()
            lse = q.new_empty(0, q.shape[1], dtype=torch.float32)
        del keys
        report_progress()
        if route.far:
            out = out.float()
        seeing = route.far_queries
        for _, keys in _far_keys(own, route.far, group):
            if seeing:
                merge_(out[:seeing], lse[:seeing], *kernel.forward(q[:seeing], *_halves(keys), None, scores))
            del keys
            report_progress()
        if sinks is not None:
            add_sinks_(out, lse, sinks)
        out = _padded(out.to(q.dtype), len(q))
        ctx.save_for_backward(q, None if store else own, out, lse, sinks)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tile, route, store, group, scores, report_progress, fast_paths = ctx.call
        ctx.call = None
        q, own, out, lse, sinks = ctx.saved_tensors
        own = store.values if store else own
        kernel = backend_of(q).part_kernel(q, scores, fast_paths)
        grad = grad.contiguous()

        def gradients(queries: int, keys: Tensor, segments: Any) -> tuple[Tensor, Tensor]:
            report_progress()
            if not queries:
                return q[:0].clone(), torch.zeros_like(keys)
            grad_q, *of_keys = kernel.backward(
                grad[:queries], out[:queries], lse[:queries], q[:queries], *_halves(keys), segments, scores
            )
            del keys
            return grad_q, torch.cat(of_keys, -1)

        grad_q, grad_keys = gradients(len(lse), _near_keys(own, route.near, group), route.near.segments)
        total = store.gradient if store else torch.zeros_like(own, dtype=torch.float32)
        near = route.near
        if isinstance(near.sent, slice):
            total[near.sent] += grad_keys
        else:
            grad_keys = torch.empty_like(grad_keys).index_copy_(0, near.order, grad_keys)
            grad_keys = group.start_exchange(grad_keys, near.incoming, near.outgoing)()
            for rows, terms in zip(near.sent.split(near.outgoing), grad_keys.split(near.outgoing), strict=True):
                backend_of(q).add_rows_(total, rows, terms.float())
            del terms
        del grad_keys

        if route.far:
            grad_q = grad_q.float()
        returning: list[tuple[Far, Callable[[], Tensor]]] = []
        for far, keys in _far_keys(own, route.far, group):
            term, grad_keys = gradients(route.far_queries, keys, None)
            del keys
            grad_q[: len(term)] += term
            _add_returned(total, returning, group)
            if group.size == 1:
                total[far.rows] += grad_keys
            else:
                rows = [far.incoming[group.rank]] * group.size
                returning.append((far, group.start_exchange(grad_keys, far.incoming, rows)))
            del term, grad_keys
        _add_returned(total, returning, group)

        grad_sinks = sinks_gradient(grad[: len(lse)], out[: len(lse)], lse, sinks) if ctx.needs_input_grad[3] else None
        grad_k, grad_v = _padded(total[tile.keys].to(q.dtype, copy=store is not None), len(q)).chunk(2, -1)
        return _padded(grad_q.to(q.dtype), len(q)), grad_k, grad_v, grad_sinks, None


def _add_returned(total: Tensor, returning: list[tuple[Far, Callable[[], Tensor]]], group: ExchangeGroup) -> None:
    while returning:
        far, finish = returning.pop()
        total[far.rows] += finish().unflatten(0, (group.size, far.incoming[group.rank])).sum(0, dtype=torch.float32)
