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
from packtrain_models.context.routes import FarRound, NearExchange, Route
from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.fast_paths import FastPaths
from packtrain_models.devices.segments import Scores, add_sinks_, merge_, sinks_gradient
from packtrain_models.layers.ancestors import part_kernel
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.layers.execution import Execution


class KeyStore:
    """One layer's keys and values for all of a rank's tiles, with their gradient.

    The backward pass goes through the tiles from the last, so a tile's gradient is complete by the time that it is
    reached.
    """

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._values: Tensor | None = None
        self._gradient: Tensor | None = None

    def put(self, tile: Tile, k: Tensor, v: Tensor) -> Tensor:
        """Store one tile's keys and values, and return the tensor that holds those of all tiles."""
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


class _AttentionSettings(NamedTuple):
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
    """Attend as `Backend.attend` does, for a batch that is one tile of a rank's share of the tokens.

    `sinks` has a further score for each head, with no value.
    """
    route = tile.routes.of(tile.number, scores.window, q.device)
    settings = _AttentionSettings(
        tile, route, key_store, execution.context_group, scores, execution.report_progress, execution.fast_paths
    )
    return _ContextAttention.apply(q, k, v, sinks, settings)


def _near_keys(local_keys: Tensor, near: NearExchange, group: ExchangeGroup) -> Tensor:
    """Exchange the near keys with the other ranks, and return them in the order of `near.segments`."""
    if isinstance(near.sent, slice):
        return local_keys[near.sent]
    assert near.order is not None
    return group.start_exchange(local_keys.index_select(0, near.sent), near.outgoing, near.incoming)().index_select(
        0, near.order
    )


def _far_keys(
    local_keys: Tensor, rounds: Sequence[FarRound], group: ExchangeGroup
) -> Iterator[tuple[FarRound, Tensor]]:
    """Yield each round's far keys. The next round's are sent while the caller computes with these."""

    def start(far: FarRound) -> Callable[[], Tensor]:
        rows = local_keys[far.rows]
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


class _ContextAttention(torch.autograd.Function):
    """Forward: attend to the near keys, and merge in each round of far keys.

    Backward: fetch the same keys again, and send their gradients to the ranks that own them.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, settings: _AttentionSettings
    ) -> Tensor:
        tile, route, store, group, scores, report_progress, fast_paths = settings
        unpadded = tile.keys.stop - tile.keys.start
        local_keys = store.put(tile, k, v) if store else torch.cat((k[:unpadded], v[:unpadded]), -1)
        kernel = part_kernel(q, scores, fast_paths)
        keys = _near_keys(local_keys, route.near, group)
        if unpadded:
            out, lse = kernel.forward(q[:unpadded], *_halves(keys), route.near.segments, scores)
        else:
            out = q[:0].clone()
            lse = q.new_empty(0, q.shape[1], dtype=torch.float32)
        del keys
        report_progress()
        if route.far:
            out = out.float()
        for far, keys in _far_keys(local_keys, route.far, group):
            if seeing := far.queries:
                merge_(out[:seeing], lse[:seeing], *kernel.forward(q[:seeing], *_halves(keys), None, scores))
            del keys
            report_progress()
        if sinks is not None:
            add_sinks_(out, lse, sinks)
        out = _padded(out.to(q.dtype), len(q))
        ctx.save_for_backward(q, None if store else local_keys, out, lse, sinks)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tile, route, store, group, scores, report_progress, fast_paths = ctx.settings
        ctx.settings = None
        q, local_keys, out, lse, sinks = ctx.saved_tensors
        local_keys = store.values if store else local_keys
        kernel = part_kernel(q, scores, fast_paths)
        grad = grad.contiguous()

        def gradients(queries: int, keys: Tensor, segments: Any) -> tuple[Tensor, Tensor]:
            report_progress()
            if not queries:
                return q[:0].clone(), torch.zeros_like(keys)
            grad_q, *grad_k_and_v = kernel.backward(
                grad[:queries], out[:queries], lse[:queries], q[:queries], *_halves(keys), segments, scores
            )
            del keys
            return grad_q, torch.cat(grad_k_and_v, -1)

        grad_q, grad_keys = gradients(len(lse), _near_keys(local_keys, route.near, group), route.near.segments)
        key_gradient = store.gradient if store else torch.zeros_like(local_keys, dtype=torch.float32)
        near = route.near
        if isinstance(near.sent, slice):
            key_gradient[near.sent] += grad_keys
        else:
            grad_keys = torch.empty_like(grad_keys).index_copy_(0, near.order, grad_keys)
            grad_keys = group.start_exchange(grad_keys, near.incoming, near.outgoing)()
            for rows, terms in zip(near.sent.split(near.outgoing), grad_keys.split(near.outgoing), strict=True):
                backend_of(q).add_rows_(key_gradient, rows, terms.float())
            del terms
        del grad_keys

        if route.far:
            grad_q = grad_q.float()
        returning: list[tuple[FarRound, Callable[[], Tensor]]] = []
        for far, keys in _far_keys(local_keys, route.far, group):
            term, grad_keys = gradients(far.queries, keys, None)
            del keys
            grad_q[: len(term)] += term
            _add_returned(key_gradient, returning, group)
            if group.size == 1:
                key_gradient[far.rows] += grad_keys
            else:
                rows = [far.incoming[group.rank]] * group.size
                returning.append((far, group.start_exchange(grad_keys, far.incoming, rows)))
            del term, grad_keys
        _add_returned(key_gradient, returning, group)

        grad_sinks = sinks_gradient(grad[: len(lse)], out[: len(lse)], lse, sinks) if ctx.needs_input_grad[3] else None
        grad_k, grad_v = _padded(key_gradient[tile.keys].to(q.dtype, copy=store is not None), len(q)).chunk(2, -1)
        return _padded(grad_q.to(q.dtype), len(q)), grad_k, grad_v, grad_sinks, None


def _add_returned(
    key_gradient: Tensor, returning: list[tuple[FarRound, Callable[[], Tensor]]], group: ExchangeGroup
) -> None:
    """Wait for the gradients that other ranks have computed for this rank's far keys, and add them up."""
    while returning:
        far, finish = returning.pop()
        key_gradient[far.rows] += (
            finish().unflatten(0, (group.size, far.incoming[group.rank])).sum(0, dtype=torch.float32)
        )
