"""Which keys and values a tile's attention needs, and from which ranks. Host arithmetic on a `Cutting`.

Those of the tile itself, and any that a window reaches back to, come in one exchange, in which each rank gets just
those that its queries see. Without a window, a document that began in an earlier tile also needs all of its earlier
keys. They come a bounded number at a time, so nothing that a rank holds grows with more than its own share of the
tokens.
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


class Near(NamedTuple):
    """Rows count among the rank's own tokens, in their order."""

    segments: Segments  # one for each of the rank's stretches
    sent: Tensor | slice  # the rows for each rank in turn; a slice where the rank is alone
    outgoing: list[int]
    incoming: list[int]
    order: Tensor | None  # for each key of the segments, its place among those that are received


class Far(NamedTuple):
    rows: slice  # which go to every rank
    incoming: list[int]


class Route(NamedTuple):
    near: Near
    far: list[Far]
    far_queries: int  # the rank's first so many in the tile see all of those keys


class Routes:
    """One rank's, for one micro-batch. Each is worked out when a layer first asks for it."""

    def __init__(self, cutting: Cutting, rank: int, keys_at_once: int) -> None:
        self._cutting = cutting
        self._rank = rank
        self._keys_at_once = keys_at_once
        own = [each.of(rank) for each in cutting.stretches]
        self.tokens = [joined_ranges(each.start, each.stop) for each in own]  # the rank's, in each tile
        self._all_tokens = np.concatenate(self.tokens)
        self._routes: dict[tuple[int, int | None], Route] = {}
        self._rounds: dict[tuple[int, int], Far] = {}

    def of(self, tile: int, window: int | None, device: torch.device) -> Route:
        key = tile, window if window and window < self._cutting.longest else None
        if key not in self._routes:
            near = self._near(*key, lambda values: to_device(torch.from_numpy(values), device))
            self._routes[key] = Route(near, [], 0) if key[1] else Route(near, *self._far(tile))
        return self._routes[key]

    def _rows(self, places: np.ndarray) -> np.ndarray:
        """How many of the rank's tokens come before each of these places."""
        return np.searchsorted(self._all_tokens, places)

    def _near(self, tile: int, window: int | None, placed: Callable[[np.ndarray], Tensor]) -> Near:
        cutting = self._cutting
        stretches = cutting.stretches[tile]
        reach = stretches.start - (window - 1) if window else cutting.spans[tile].start
        first_keys = np.maximum(stretches.document_start, reach)
        own = stretches.rank == self._rank
        sizes = [(stretches.stop - each)[own] for each in (stretches.start, first_keys)]
        bounds = (placed(np.cumsum([0, *each], dtype=np.int32)) for each in sizes)
        segments = Segments(tuple(sizes[0].tolist()), tuple(sizes[1].tolist()), *bounds)
        if cutting.ranks == 1:
            rows = slice(int(first_keys[0]), int(stretches.stop[-1])) if len(first_keys) else slice(0, 0)
            return Near(segments, rows, [], [], None)
        by_rank = np.argsort(stretches.rank, kind="stable")
        first_rows, last_rows = (self._rows(each[by_rank]) for each in (first_keys, stretches.stop))
        outgoing = np.bincount(stretches.rank[by_rank], last_rows - first_rows, cutting.ranks).astype(int)
        senders = cutting.owners[joined_ranges(first_keys[own], stretches.stop[own])]
        order = np.empty(len(senders), np.int64)
        order[np.argsort(senders, kind="stable")] = np.arange(len(senders))
        incoming = np.bincount(senders, minlength=cutting.ranks)
        sent = joined_ranges(first_rows, last_rows)
        return Near(segments, placed(sent), outgoing.tolist(), incoming.tolist(), placed(order))

    def _far(self, tile: int) -> tuple[list[Far], int]:
        cutting = self._cutting
        stretches = cutting.stretches[tile]
        begin = cutting.spans[tile].start
        if not len(stretches.start) or (document := int(stretches.document_start[0])) == begin:
            return [], 0
        # In whole tiles, of which the ranks have equal parts.
        step = max(self._keys_at_once // len(cutting.spans[0]), 1)
        edges = [document, *(each.start for each in cutting.spans[:tile:step] if each.start > document), begin]
        own = stretches.of(self._rank)
        queries = (own.stop - own.start)[own.document_start == document].sum()
        return [self._round(*pair) for pair in itertools.pairwise(edges)], int(queries)

    def _round(self, start: int, stop: int) -> Far:
        if (start, stop) not in self._rounds:
            counts = np.bincount(self._cutting.owners[start:stop], minlength=self._cutting.ranks)
            self._rounds[start, stop] = Far(slice(*self._rows(np.array([start, stop])).tolist()), counts.tolist())
        return self._rounds[start, stop]
