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

# A document stays whole up to this share of a rank's mean tokens and attention work in a tile. Dealing out such
# documents leaves no rank further than that from the mean.
_LARGEST_WHOLE = 0.03


class TokenRuns(NamedTuple):
    """Runs of consecutive tokens, each within one document and on one rank, in the order of the micro-batch.

    Each array has an entry for each run. All but `rank` are indices into the whole micro-batch.
    """

    start: np.ndarray
    stop: np.ndarray
    document_start: np.ndarray
    rank: np.ndarray

    def of(self, rank: int) -> TokenRuns:
        """Return only the stretches that belong to this rank."""
        return TokenRuns(*(column[self.rank == rank] for column in self))


def joined_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, stop)` for each start and stop."""
    sizes = stops - starts
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


def _there_and_back(count: int, ranks: int) -> np.ndarray:
    """Return `count` ranks in zigzag order: 0, 1, ..., ranks - 1, ranks - 1, ..., 0, 0, 1 and so on."""
    place = np.arange(count) % (2 * ranks)
    return np.minimum(place, 2 * ranks - 1 - place)


class Cutting:
    """The assignment of a micro-batch's tokens to tiles, and to the ranks of a context-parallel group.

    `windows` has the widths of the model's sliding windows. A query's work stops growing at a window's width, so a
    document is also cut there. For a forest, `lengths` and `depths` are its branches', which take the documents' place.
    """

    def __init__(
        self, lengths: Sequence[int], ranks: int, tiles: int, windows: Collection[int] = (), depths: Sequence[int] = ()
    ) -> None:
        self.ranks = ranks
        self.bounds = np.cumsum([0, *lengths])
        self.depths = np.array(depths or [0] * len(lengths))
        self.longest = int((self.depths + lengths).max())
        self._windows = sorted(windows)
        self.spans = [even_split(int(self.bounds[-1]), tiles, number) for number in range(tiles)]
        self.stretches = [self._deal(span) for span in self.spans]

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """The rank that each token belongs to."""
        return np.concatenate(
            [np.repeat(tile.rank.astype(np.int16), tile.stop - tile.start) for tile in self.stretches]
        )

    def _deal(self, span: range) -> TokenRuns:
        """Assign the tokens of one tile to the ranks."""
        documents = self.bounds[:-1]
        start = np.maximum(documents, span.start)
        stop = np.minimum(self.bounds[1:], span.stop)
        roots = documents - self.depths  # where each would begin if its shared prefix lay just before it
        start, stop, documents, roots = (column[start < stop] for column in (start, stop, documents, roots))
        size = stop - start
        work = size.astype(float) * (start + stop - 2 * roots)
        limit = _LARGEST_WHOLE / self.ranks
        is_small = ((size <= limit * size.sum()) & (work <= limit * work.sum())) | (self.ranks == 1)
        small = np.flatnonzero(is_small)[np.argsort(-size[is_small], kind="stable")]
        parts: list[tuple[np.ndarray, ...]] = [
            (start[small], stop[small], documents[small], _there_and_back(len(small), self.ranks))
        ]
        for large in np.flatnonzero(~is_small):
            edges = np.clip(
                [start[large], *(roots[large] + w for w in self._windows), stop[large]], start[large], stop[large]
            )
            for first, last in itertools.pairwise(np.unique(edges)):
                parts.append(self._cut(first, last, documents[large], turn=len(parts)))
        fields = [np.concatenate(columns) for columns in zip(*parts, strict=True)]
        order = np.argsort(fields[0], kind="stable")
        order = order[fields[0][order] < fields[1][order]]
        return TokenRuns(*(column[order] for column in fields))

    def _cut(self, start: int, stop: int, document: int, turn: int) -> tuple[np.ndarray, ...]:
        """Cut a part of a large document into two stretches for each rank, and return them as the arrays of
        `TokenRuns`.

        The two stretches in the middle belong to one rank, and so are joined. `turn` rotates the ranks, so that the odd
        tokens do not always fall on the same ones.
        """
        ranks = self.ranks
        edges = np.delete(start + (stop - start) * np.arange(2 * ranks + 1) // (2 * ranks), ranks)
        owners = (np.delete(_there_and_back(2 * ranks, ranks), ranks) + turn) % ranks
        return edges[:-1], edges[1:], np.full(len(owners), document), owners
