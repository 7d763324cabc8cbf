"""Which rank gets which tokens of a micro-batch. Pure arithmetic, which every rank repeats with the same result.

The tokens are first cut into tiles, which a layer computes one after the other. Within a tile, small documents are
dealt out whole. A larger one is cut into twice as many stretches as there are ranks, and each rank gets one from the
front and the matching one from the back, so that all have as many tokens and as many pairs of a query and a key.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from packtrain_models.placement import even_split

# Of a rank's mean tokens and attention work in a tile. Dealing such documents leaves no rank further from the mean.
_LARGEST_WHOLE = 0.03


class Stretches(NamedTuple):
    """Runs of tokens in their order, each within one document. All but `rank` count along the whole micro-batch."""

    start: np.ndarray
    stop: np.ndarray
    document_start: np.ndarray
    rank: np.ndarray

    def of(self, rank: int) -> Stretches:
        return Stretches(*(each[self.rank == rank] for each in self))


def joined_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The numbers of each range in turn."""
    sizes = stops - starts
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


def _there_and_back(count: int, ranks: int) -> np.ndarray:
    """0, 1, ..., ranks - 1, ranks - 1, ..., 0, 0, 1 and so on."""
    place = np.arange(count) % (2 * ranks)
    return np.minimum(place, 2 * ranks - 1 - place)


class Cutting:
    """`windows` are the model's. A query's work stops growing at a window's width, so a document is also cut there."""

    def __init__(self, lengths: Sequence[int], ranks: int, tiles: int, windows: Collection[int] = ()) -> None:
        self.ranks = ranks
        self.longest = max(lengths)
        self._bounds = np.cumsum([0, *lengths])
        self._windows = sorted(windows)
        self.spans = [even_split(int(self._bounds[-1]), tiles, number) for number in range(tiles)]
        self.stretches = [self._deal(span) for span in self.spans]

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """Each token's rank."""
        return np.concatenate(
            [np.repeat(each.rank.astype(np.int16), each.stop - each.start) for each in self.stretches]
        )

    def _deal(self, span: range) -> Stretches:
        documents = self._bounds[:-1]
        start = np.maximum(documents, span.start)
        stop = np.minimum(self._bounds[1:], span.stop)
        start, stop, documents = (each[start < stop] for each in (start, stop, documents))
        size = stop - start
        work = size.astype(float) * (start + stop - 2 * documents)
        limit = _LARGEST_WHOLE / self.ranks
        is_whole = ((size <= limit * size.sum()) & (work <= limit * work.sum())) | (self.ranks == 1)
        whole = np.flatnonzero(is_whole)[np.argsort(-size[is_whole], kind="stable")]
        parts: list[tuple[np.ndarray, ...]] = [
            (start[whole], stop[whole], documents[whole], _there_and_back(len(whole), self.ranks))
        ]
        for each in np.flatnonzero(~is_whole):
            edges = np.clip(
                [start[each], *(documents[each] + w for w in self._windows), stop[each]], start[each], stop[each]
            )
            for first, last in itertools.pairwise(np.unique(edges)):
                parts.append(self._cut(first, last, documents[each], turn=len(parts)))
        fields = [np.concatenate(each) for each in zip(*parts, strict=True)]
        order = np.argsort(fields[0], kind="stable")
        order = order[fields[0][order] < fields[1][order]]
        return Stretches(*(each[order] for each in fields))

    def _cut(self, start: int, stop: int, document: int, turn: int) -> tuple[np.ndarray, ...]:
        """The two stretches in the middle are one rank's, and so one. `turn` moves the odd tokens to other ranks."""
        ranks = self.ranks
        edges = np.delete(start + (stop - start) * np.arange(2 * ranks + 1) // (2 * ranks), ranks)
        owners = (np.delete(_there_and_back(2 * ranks, ranks), ranks) + turn) % ranks
        return edges[:-1], edges[1:], np.full(len(owners), document), owners
