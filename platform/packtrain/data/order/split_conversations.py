"""Keeping the documents of one conversation together, so that a sample computes their common history once.

A template that rewrites earlier turns gives a conversation one document for each answer. In such a packing a document
takes only the room of the tokens that it does not share with the one before it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from packtrain.data.cache.corpus import Corpus
from packtrain.data.cache.files import sort_by_key
from packtrain.data.documents.marks import UNTRAINED
from packtrain.data.order.selection import keyed_by_record, record_hashes, stored_tokens
from packtrain.data.order.shuffling import scramble
from packtrain_models.forest import sort_sequences


class Tree(NamedTuple):
    """Documents of one conversation that lie in one sample."""

    entries: np.ndarray
    rooms: list[int]  # the tokens that each adds to those before it


def in_order_of_records(blocks: Iterable[np.ndarray], scratch: Path) -> Iterator[np.ndarray]:
    """Sort the documents by the hash of their record. Each copy of a record gets a place of its own.

    Each document's key becomes one that no other has, by which a run can tell that it has been drawn.
    """
    by_record = sort_by_key(map(keyed_by_record, blocks), scratch)
    by_content = sort_by_key((_with_keys(block, record_hashes(block)) for block in by_record), scratch)
    for block in sort_by_key(map(_with_copies_apart, by_content), scratch):
        entries = block["entry"].copy()
        entries["key"] = scramble(entries["key"] + block["key"])
        yield entries


def _with_keys(block: np.ndarray, keys: np.ndarray) -> np.ndarray:
    block["key"] = keys
    return block


def _with_copies_apart(block: np.ndarray) -> np.ndarray:
    """Add the number of its copy to each record's hash. The copies of a record follow each other in `block`."""
    records = np.cumsum(_begins_a_record(block["entry"]))
    copies = records - records[np.searchsorted(block["key"], block["key"])]
    return _with_keys(block, scramble(block["key"] + scramble(copies.astype(np.uint64))))


def _begins_a_record(entries: np.ndarray) -> np.ndarray:
    records = entries[["file", "row"]]
    return np.append(True, records[1:] != records[:-1])[: len(entries)]


def trees_of(blocks: Iterable[np.ndarray], corpus: Corpus, seq_len: int) -> Iterator[Tree]:
    """Yield each conversation as one tree, or as several if it does not fit a sample. Each document must fit."""
    tokens_of = stored_tokens(corpus)
    for block in filter(len, blocks):
        records = np.split(block, np.flatnonzero(_begins_a_record(block))[1:])
        trees: list[list[Tree]] = [[] for _ in records]
        for number in sorted(range(len(records)), key=lambda number: records[number]["part"][0]):
            entries = records[number]
            if len(entries) == 1:
                trees[number] = [Tree(entries, entries["length"].tolist())]
                continue
            entries = entries[entries["key"].argsort()]  # documents may differ only in what they train
            tokens = np.concatenate(list(map(tokens_of, entries))) & ~UNTRAINED
            order, shared = sort_sequences(tokens, entries["length"].tolist(), corpus.prefix_limit)
            trees[number] = list(_cut(entries[order], shared, seq_len))
        yield from (tree for of_a_record in trees for tree in of_a_record)


def _cut(entries: np.ndarray, shared: list[int], seq_len: int) -> Iterator[Tree]:
    """Cut a conversation's sorted documents into trees that fit a sample. Each tree computes its history anew."""
    first = 0
    rooms: list[int] = []
    for number, length in enumerate(entries["length"].tolist()):
        room = max(length - shared[number], 1)
        if sum(rooms) + room > seq_len:
            yield Tree(entries[first:number], rooms)
            first, rooms = number, []
        rooms.append(room if rooms else length)
    yield Tree(entries[first:], rooms)
