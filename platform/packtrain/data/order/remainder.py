"""What is left of an epoch when the sequence length changes, laid out in samples of the new length.

Conversations that have not been drawn are packed afresh. Of text, the stretches between the drawn samples are laid end
to end, so a document stays in one piece as far as no part of it has been trained.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packtrain.data.cache.corpus import Corpus
from packtrain.data.cache.files import key_of, read_entries
from packtrain.data.order.packing import Laid, in_order, lay_out_whole, open_packing, write_packing
from packtrain.data.order.shuffling import places_in_shuffle


class Drawn(NamedTuple):
    """The first `drawn` samples of a packing, in the order that `keys` shuffle it into."""

    packing: str
    seq_len: int
    samples: int
    drawn: int
    keys: tuple[int, ...]

    def holds(self, samples: np.ndarray) -> np.ndarray:
        return places_in_shuffle(samples, self.samples, *self.keys) < self.drawn


def pack_remainder(
    corpus: Corpus, taken: Sequence[Drawn], seq_len: int, share: tuple[float, float], overlong: str
) -> tuple[str, dict[str, Any]]:
    """Pack what is left of an epoch into samples of `seq_len`.

    `taken` holds what the epoch has given at each earlier length. Each packing is what the one before left.
    """

    def folder(drawn: Drawn) -> Path:
        corpus.cache.path(f"packings/{drawn.packing}/starts")
        return corpus.cache.path(f"packings/{drawn.packing}/entries").parent

    def build(draft: Path) -> dict[str, Any]:
        counts = {"truncated": 0, "dropped": 0}
        if corpus.description["format"] == "text":
            laid = _undrawn_text(folder(taken[-1]), taken[-1])
        else:
            # From the corpus, since the earlier length may have truncated or dropped what fits the new one.
            drawn = np.concatenate([keys for each in taken for keys in _drawn_keys(folder(each), each)])
            blocks = (block[~np.isin(block["key"], drawn)] for block in in_order(corpus, share, draft))
            laid = lay_out_whole(blocks, corpus, seq_len, overlong, counts)
        return write_packing(draft, laid, seq_len, corpus) | counts

    return open_packing(corpus, key_of(taken, seq_len, overlong), build)


def _blocks(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield a packing's entries in blocks, with where each starts, and where it ends or the next one starts."""
    starts = np.memmap(folder / "starts", "<i8", "r")
    done = 0
    for entries in read_entries(folder / "entries"):
        begins = np.array(starts[done : done + len(entries)])
        following = starts[done + 1 : done + len(entries) + 1]
        ends = begins + entries["length"]
        done = done + len(entries)
        ends[: len(following)] = np.minimum(ends[: len(following)], following)
        yield entries, begins, ends


def _drawn_keys(folder: Path, drawn: Drawn) -> Iterator[np.ndarray]:
    for entries, begins, _ in _blocks(folder):
        samples = np.minimum(begins // drawn.seq_len, drawn.samples - 1)
        yield entries["key"][drawn.holds(samples)]


def _undrawn_text(folder: Path, drawn: Drawn) -> Iterator[Laid]:
    """Lay the text of the samples that were not drawn end to end.

    A piece that ends inside its document has one token more than its room: its last position's target.
    """
    size = drawn.seq_len
    position = 0
    for entries, begins, ends in _blocks(folder):
        ends = np.minimum(ends, drawn.samples * size)
        # Cut each document at the samples' bounds, drop what was drawn, and join the neighbours that are left.
        spanned = np.maximum((ends - 1) // size - begins // size + 1, 0)
        document = np.repeat(np.arange(len(entries)), spanned)
        sample = (begins // size - (spanned.cumsum() - spanned))[document] + np.arange(len(document))
        left = ~drawn.holds(sample)
        document = document[left]
        sample = sample[left]
        if not len(document):
            continue
        opens = np.append(True, (np.diff(document) != 0) | (np.diff(sample) != 1))
        owner = document[opens]
        closes = np.append(opens[1:], True)
        low = np.maximum(sample[opens] * size, begins[owner])
        high = np.minimum((sample[closes] + 1) * size, ends[owner])
        pieces = entries[owner]
        skipped = low - begins[owner]
        pieces["offset"] = pieces["offset"] + skipped
        pieces["length"] = np.minimum(high - low + 1, pieces["length"] - skipped)
        after = position + (high - low).cumsum()
        yield pieces, after - (high - low)
        position = int(after[-1])
