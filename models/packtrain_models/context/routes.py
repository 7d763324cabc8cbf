"""Which keys and values a tile's attention needs, and from which ranks. This is host arithmetic on a `Cutting`.

The *near* keys are those of the tile itself, and any that a window reaches back to. They come in one exchange, in which
each rank gets just those that its queries see. Without a window, a document that began in an earlier tile also needs
all of its earlier keys, the *far* keys. They come in rounds of a bounded size, so nothing that a rank holds grows with
more than its own share of the tokens.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtrain_models.context.cutting import Cutting, joined_ranges
from packtrain_models.devices.backend import to_device
from packtrain_models.devices.segments import Segments


class NearExchange(NamedTuple):
    """The all-to-all that brings a rank the near keys of one tile. Rows are indices among the rank's own tokens."""

    segments: Segments  # one for each of the rank's stretches
    sent: Tensor | slice  # the rows for each rank in turn; a slice where the rank is alone
    outgoing: list[int]
    incoming: list[int]
    order: Tensor | None  # for each key of the segments, its place among those that are received


class FarRound(NamedTuple):
    """One round of far keys, in which every rank sends the same rows of its keys to all ranks."""

    rows: slice  # the rank's keys that go to every rank
    incoming: list[int]
    queries: int  # how many of the rank's first queries in the tile see these keys


class Route(NamedTuple):
    """All exchanges that one tile's attention needs on one rank."""

    near: NearExchange
    far: list[FarRound]


class Routes:
    """One rank's routes for all tiles of one micro-batch. Each is worked out when a layer first asks for it."""

    def __init__(self, cutting: Cutting, rank: int, keys_at_once: int) -> None:
        self._cutting = cutting
        self._rank = rank
        self._keys_at_once = keys_at_once
        local = [stretches.of(rank) for stretches in cutting.stretches]
        self.tokens = [joined_ranges(stretches.start, stretches.stop) for stretches in local]  # by tile
        self._all_tokens = np.concatenate(self.tokens)
        self._routes: dict[tuple[int, int | None], Route] = {}
        self._rounds: dict[tuple[int, int], tuple[slice, list[int]]] = {}

    def of(self, tile: int, window: int | None, device: torch.device) -> Route:
        """Return the route for this tile, in a layer with this sliding window."""
        key = tile, window if window and window < self._cutting.longest else None
        if key not in self._routes:
            near = self._near(*key, lambda values: to_device(torch.from_numpy(values), device))
            self._routes[key] = Route(near, [] if key[1] else self._far(tile))
        return self._routes[key]

    def _rows(self, places: np.ndarray) -> np.ndarray:
        """Return how many of the rank's tokens come before each of these indices into the micro-batch."""
        return np.searchsorted(self._all_tokens, places)

    def _near(self, tile: int, window: int | None, on_device: Callable[[np.ndarray], Tensor]) -> NearExchange:
        cutting = self._cutting
        stretches = cutting.stretches[tile]
        reach = stretches.start - (window - 1) if window else cutting.spans[tile].start
        first_keys = np.maximum(stretches.document_start, reach)
        is_local = stretches.rank == self._rank
        queries, keys = ((stretches.stop - starts)[is_local] for starts in (stretches.start, first_keys))
        segments = Segments.of(queries, keys, on_device)
        if cutting.ranks == 1:
            rows = slice(int(first_keys[0]), int(stretches.stop[-1])) if len(first_keys) else slice(0, 0)
            return NearExchange(segments, rows, [], [], None)
        by_rank = np.argsort(stretches.rank, kind="stable")
        first_rows, last_rows = (self._rows(indices[by_rank]) for indices in (first_keys, stretches.stop))
        outgoing = np.bincount(stretches.rank[by_rank], last_rows - first_rows, cutting.ranks).astype(int)
        senders = cutting.owners[joined_ranges(first_keys[is_local], stretches.stop[is_local])]
        return self._exchange(segments, joined_ranges(first_rows, last_rows), outgoing.tolist(), senders, on_device)

    def _exchange(
        self,
        segments: Segments,
        sent: np.ndarray,
        outgoing: list[int],
        senders: np.ndarray,
        on_device: Callable[[np.ndarray], Tensor],
    ) -> NearExchange:
        """Return the exchange in which this rank receives one key from each of `senders`, and wants them in turn."""
        order = np.empty(len(senders), np.int64)
        order[np.argsort(senders, kind="stable")] = np.arange(len(senders))
        incoming = np.bincount(senders, minlength=self._cutting.ranks)
        return NearExchange(segments, on_device(sent), outgoing, incoming.tolist(), on_device(order))

    def _far(self, tile: int) -> list[FarRound]:
        """Return the rounds that bring this tile's far keys."""
        stretches = self._cutting.stretches[tile]
        if not len(stretches.start):
            return []
        document = int(stretches.document_start[0])
        edges = [document, *(edge for edge in self._round_edges(tile) if edge > document)]
        local = stretches.of(self._rank)
        queries = int((local.stop - local.start)[local.document_start == document].sum())
        return [self._round(*pair, queries) for pair in itertools.pairwise(edges)]

    def _round_edges(self, tile: int) -> list[int]:
        """Return where the rounds of far keys end. They take whole tiles, of which the ranks have equal parts."""
        spans = self._cutting.spans
        tiles_per_round = max(self._keys_at_once // len(spans[0]), 1)
        return [*(span.start for span in spans[:tile:tiles_per_round]), spans[tile].start]

    def _round(self, start: int, stop: int, queries: int) -> FarRound:
        if (start, stop) not in self._rounds:
            counts = np.bincount(self._cutting.owners[start:stop], minlength=self._cutting.ranks)
            self._rounds[start, stop] = slice(*self._rows(np.array([start, stop])).tolist()), counts.tolist()
        return FarRound(*self._rounds[start, stop], queries)
