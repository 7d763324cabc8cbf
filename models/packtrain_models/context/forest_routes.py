"""The routes of a micro-batch that is a forest, in which a query's keys are not one run of consecutive tokens."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from packtrain_models.context.cutting import Cutting, joined_ranges
from packtrain_models.context.routes import FarRound, NearExchange, Routes
from packtrain_models.devices.segments import Segments


class ForestRoutes(Routes):
    """One rank's routes through a forest. `paths` is as `Forest.paths`, for the branches that `cutting` was given.

    A rank receives each key once, however many of its branches see it.
    """

    def __init__(self, cutting: Cutting, rank: int, keys_at_once: int, paths: np.ndarray) -> None:
        super().__init__(cutting, rank, keys_at_once)
        self._paths = paths
        self._path_bounds = cutting.bounds + np.cumsum([0, *cutting.depths])

    def _on_the_paths(self, tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return three indices into `paths` for each of the tile's stretches.

        They are those of its sequence's first token, of that sequence's first token in this tile, and of its own first.
        """
        cutting = self._cutting
        stretches = cutting.stretches[tile]
        branches = np.searchsorted(cutting.bounds, stretches.document_start)
        roots = self._path_bounds[branches]
        firsts = roots + cutting.depths[branches] + stretches.start - stretches.document_start
        begin = cutting.spans[tile].start
        earlier = [np.searchsorted(self._paths[root:first], begin) for root, first in zip(roots, firsts, strict=True)]
        return roots, roots + np.array(earlier, np.int64), firsts

    def _near(self, tile: int, window: int | None, on_device: Callable[[np.ndarray], Tensor]) -> NearExchange:
        cutting = self._cutting
        stretches = cutting.stretches[tile]
        roots, in_the_tile, firsts = self._on_the_paths(tile)
        starts = np.maximum(roots, firsts - (window - 1)) if window else in_the_tile
        stops = firsts + stretches.stop - stretches.start
        keys = [
            self._paths[joined_ranges(starts[stretches.rank == rank], stops[stretches.rank == rank])]
            for rank in range(cutting.ranks)
        ]
        needed = [np.flatnonzero(np.bincount(of_a_rank)) for of_a_rank in keys]
        sent = [self._rows(tokens[cutting.owners[tokens] == self._rank]) for tokens in needed]
        senders = cutting.owners[needed[self._rank]]
        is_local = stretches.rank == self._rank
        segments = Segments.of((stops - firsts)[is_local], (stops - starts)[is_local], on_device)
        segments = segments._replace(key_rows=on_device(np.searchsorted(needed[self._rank], keys[self._rank])))
        return self._exchange(segments, np.concatenate(sent), list(map(len, sent)), senders, on_device)

    def _far(self, tile: int) -> list[FarRound]:
        """Return a round for each run of the ancestors that lie before the tile.

        The tokens are in depth-first order, so all of those are ancestors of the tile's first token, and each is seen
        by some number of the tile's first queries.
        """
        stretches = self._cutting.stretches[tile]
        roots, in_the_tile, _ = self._on_the_paths(tile)
        seen = in_the_tile - roots
        if not seen.any():
            return []
        ancestors = self._paths[roots[0] : in_the_tile[0]]
        gaps = np.flatnonzero(np.diff(ancestors) != 1) + 1
        edges = np.unique(np.concatenate(([0], gaps, seen, np.searchsorted(ancestors, self._round_edges(tile)))))
        local_sizes = (stretches.stop - stretches.start) * (stretches.rank == self._rank)
        return [
            self._round(int(ancestors[start]), int(ancestors[stop - 1]) + 1, int(local_sizes[seen >= stop].sum()))
            for start, stop in itertools.pairwise(edges)
        ]
