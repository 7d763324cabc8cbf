"""Which of a corpus's documents a packing takes: its side of the validation split, and no pair that a cut spoils.

A run that began under `data.selection_version` 1 holds out single documents, and keeps such pairs. One that
began under 1 or 2 packs the documents of a conversation apart.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from packtrain.data.cache.corpus import Corpus
from packtrain.data.cache.files import ENTRY, listed_keys, read_entries, sort_by_key
from packtrain.data.documents.chat import SPLIT
from packtrain.data.documents.marks import REJECTED, UNTRAINED, cut_pair
from packtrain.data.order.shuffling import scramble

SelectionRange = tuple[float, float]
EVERYTHING = (0.0, 1.0)
_BY_RECORD = np.dtype([("key", "<u8"), ("entry", ENTRY)])


def holds_out_records(corpus: Corpus, share: SelectionRange) -> bool:
    """Return whether the validation split goes by record. It does not where that is the same as by document."""
    return corpus.selection_version > 1 and share != EVERYTHING and SPLIT in corpus.description["notes"]


def packs_records_together(corpus: Corpus) -> bool:
    """Return whether the corpus has conversations of several documents, which are to share their history."""
    about = corpus.description
    is_split = about["format"] == "chat" and SPLIT in about["notes"]
    return corpus.selection_version > 2 and corpus.prefix_limit is not None and is_split


def looks_at_cut_pairs(corpus: Corpus, seq_len: int) -> bool:
    about = corpus.description
    return corpus.selection_version > 1 and about["format"] == "pairs" and about["longest"] > seq_len


def in_share(corpus: Corpus, share: SelectionRange, scratch: Path) -> Iterator[np.ndarray]:
    """Return, sorted by key, the documents whose record's hash, as a fraction, lies in `share`.

    Adding files to the source moves no document in or out of a share.
    """
    blocks = read_entries(corpus.file("entries"))
    if corpus.held_apart:
        held = _keys_held_apart(corpus)
        blocks = (block[~_is_among(block["key"], held)] for block in blocks)
    if holds_out_records(corpus, share):
        by_record = sort_by_key(map(keyed_by_record, blocks), scratch)
        return sort_by_key((block["entry"][_lies_in(record_hashes(block), share)] for block in by_record), scratch)
    return (chosen for block in blocks if len(chosen := block[_lies_in(block["key"], share)]))


def shared_with_validation(corpus: Corpus) -> dict[str, int]:
    """Count the corpus's documents that a validation source has too, and sum their hashes to identify them."""
    count = checksum = 0
    held = _keys_held_apart(corpus)
    for block in read_entries(corpus.file("entries")):
        shared = block["key"][_is_among(block["key"], held)]
        count += len(shared)
        checksum = (checksum + int(shared.sum())) % (1 << 64)
    return {"in_validation": count, "in_validation_checksum": checksum}


def _keys_held_apart(corpus: Corpus) -> np.ndarray:
    blocks = (block for each in corpus.held_apart for block in read_entries(each.file("entries")))
    return np.unique(np.concatenate([block["key"].copy() for block in blocks]))


def _is_among(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    return sorted_keys[np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)] == keys


def _lies_in(keys: np.ndarray, share: SelectionRange) -> np.ndarray:
    fraction = (keys >> np.uint64(11)) / (1 << 53)
    return (fraction >= share[0]) & (fraction < share[1])


def keyed_by_record(entries: np.ndarray) -> np.ndarray:
    """Give each entry a second key, which is the same for all documents of its record."""
    keyed = np.empty(len(entries), _BY_RECORD)
    keyed["key"] = scramble(scramble(entries["row"]) + entries["file"].astype(np.uint64))
    keyed["entry"] = entries
    return keyed


def record_hashes(block: np.ndarray) -> np.ndarray:
    """Return, for each document, the sum of the hashes of its record's documents."""
    _, starts, counts = np.unique(block["key"], return_index=True, return_counts=True)
    return np.repeat(np.add.reduceat(block["entry"]["key"], starts), counts)


def stored_tokens(corpus: Corpus) -> Callable[[np.void], np.ndarray]:
    """Return a function that reads an entry's tokens with their marks. It is fastest for entries in order of part."""
    keys = listed_keys(corpus.file("parts"))
    tokens_of = functools.lru_cache(1)(lambda part: np.load(corpus.cache.path(f"parts/{keys[part]}.npy"), "r"))

    def read(entry: np.void) -> np.ndarray:
        part, offset, length = (int(entry[name]) for name in ("part", "offset", "length"))
        return np.asarray(tokens_of(part)[offset : offset + length], np.uint32).reshape(length, -1)[:, 0]

    return read


def are_equal_once_cut(corpus: Corpus, pairs: np.ndarray, seq_len: int) -> np.ndarray:
    """Return, for each pair, whether its two answers begin to differ only after the cut."""
    tokens_of = stored_tokens(corpus)
    equal = np.zeros(len(pairs), bool)
    for index in np.argsort(pairs["part"]):
        sides = cut_pair(tokens_of(pairs[index]), seq_len)
        equal[index] = np.array_equal(*(side[: min(map(len, sides))] & ~(UNTRAINED | REJECTED) for side in sides))
    return equal
