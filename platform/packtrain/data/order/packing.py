"""Laying a corpus out in samples.

A packing gives each document a start in one long row of tokens; sample k is positions k * seq_len onwards.
Text is laid end to end and cut anywhere. Conversations and masked token ids are kept whole, so gaps of padding lie
between samples.
"""

from __future__ import annotations

import itertools
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from packtrain.data.cache.corpus import Corpus
from packtrain.data.cache.files import key_of, sort_by_key
from packtrain.data.order.selection import (
    are_equal_once_cut,
    holds_out_records,
    in_share,
    looks_at_cut_pairs,
    packs_records_together,
    shared_with_validation,
)
from packtrain.data.order.shuffling import scramble
from packtrain.data.order.split_conversations import Tree, in_order_of_records, trees_of

_POOL = 512  # conversations that a sample is filled from
_LONG_SAMPLE = 1 << 18
_LOOKAHEAD = 32
Laid = tuple[np.ndarray, np.ndarray]  # entries, and where each starts
T = TypeVar("T")


def pack(corpus: Corpus, seq_len: int, share: tuple[float, float], overlong: str) -> tuple[str, dict[str, Any]]:
    """Pack this share of the records."""

    def build(draft: Path) -> dict[str, Any]:
        counts = {"truncated": 0, "dropped": 0}
        blocks = in_order(corpus, share, draft)
        is_text = corpus.description["format"] == "text"
        laid = _end_to_end(blocks) if is_text else lay_out_whole(blocks, corpus, seq_len, overlong, counts)
        shared = shared_with_validation(corpus) if corpus.held_apart else {}
        return write_packing(draft, laid, seq_len, corpus) | counts | shared

    about = corpus.description
    version: list[Any] = [2] * (holds_out_records(corpus, share) or looks_at_cut_pairs(corpus, seq_len))
    version = [corpus.selection_version, corpus.prefix_limit] if packs_records_together(corpus) else version
    held_apart = sorted(each.description["digest"] for each in corpus.held_apart)
    key = key_of(about["layout"], about["format"], seq_len, share, overlong, *version, *held_apart)
    return open_packing(corpus, key, build)


def open_packing(corpus: Corpus, key: str, build: Callable[[Path], dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    description = corpus.cache.folder(f"packings/{key}", build)
    if corpus.cache.publishes:
        corpus.cache.publish(f"packings/{key}", description)
    return key, description


def in_order(corpus: Corpus, share: tuple[float, float], scratch: Path) -> Iterator[np.ndarray]:
    blocks = in_share(corpus, share, scratch)
    if packs_records_together(corpus):
        return in_order_of_records(blocks, scratch)
    return sort_by_key(_rekeyed(blocks), scratch)


def lay_out_whole(
    blocks: Iterable[np.ndarray], corpus: Corpus, seq_len: int, overlong: str, counts: dict[str, int]
) -> Iterator[Laid]:
    """Lay whole documents out in samples, and add the truncated and the dropped ones to `counts`."""
    fitted = (_fitted(block, corpus, seq_len, overlong, counts) for block in blocks)
    if packs_records_together(corpus):
        return _as_trees(trees_of(fitted, corpus, seq_len), seq_len, counts)
    return _whole(fitted, seq_len)


def write_packing(draft: Path, laid: Iterable[Laid], seq_len: int, corpus: Corpus) -> dict[str, Any]:
    documents = tokens = end = 0
    is_text = corpus.description["format"] == "text"
    shutil.copyfile(corpus.file("parts"), draft / "parts")
    with (draft / "entries").open("wb") as entries_file, (draft / "starts").open("wb") as starts_file:
        for entries, starts in laid:
            entries_file.write(entries.tobytes())
            starts_file.write(starts.astype("<i8").tobytes())
            lengths = entries["length"] if is_text else np.minimum(entries["length"], seq_len)
            documents = documents + len(entries)
            tokens = tokens + int(lengths.sum())
            end = int(starts[-1]) + int(lengths[-1])
    # The very last token is never an input with a target, so it alone makes no sample.
    samples = -(-max(end - 1, 0) // seq_len)
    counts = {"documents": documents, "tokens": tokens - max(end - samples * seq_len, 0), "samples": samples}
    return counts | {"layout": corpus.description["layout"]}


def _rekeyed(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Give each copy of a document its own place in the order, so that copies do not share a sample."""
    previous = None
    seen = 0
    for block in blocks:
        keys = block["key"].copy()
        index = np.arange(len(block))
        copy = index - np.searchsorted(keys, keys) + np.where(keys == previous, seen, 0)
        previous = keys[-1]
        seen = int(copy[-1]) + 1
        block["key"] = scramble(keys + scramble(copy.astype(np.uint64)))
        yield block


def _end_to_end(blocks: Iterable[np.ndarray]) -> Iterator[Laid]:
    position = 0
    for block in blocks:
        ends = position + block["length"].cumsum(dtype=np.int64)
        yield block, ends - block["length"]
        position = int(ends[-1])


def _fitted(block: np.ndarray, corpus: Corpus, seq_len: int, policy: str, counts: dict[str, int]) -> np.ndarray:
    """Drop or truncate the documents that are longer than a sample, as the policy says.

    An overlong pair keeps its length, since it is shortened only as it is read: each side to its share.
    """
    over = block["length"] > seq_len
    form = corpus.description["format"]
    dropped = over & (policy == "drop" or block["first_target"] >= (seq_len // 2 if form == "pairs" else seq_len))
    if looks_at_cut_pairs(corpus, seq_len) and (cut := over & ~dropped).any():
        dropped[cut] = equal = are_equal_once_cut(corpus, block[cut], seq_len)
        counts["equal"] = counts.get("equal", 0) + int(equal.sum())
    counts["dropped"] += int(dropped.sum())
    counts["truncated"] += int((over & ~dropped).sum())
    if form != "pairs":
        block["length"] = np.minimum(block["length"], seq_len)
    return block[~dropped]


def fill(lengths: list[int], room: int) -> list[int]:
    """Choose lengths whose sum comes closest to `room`, and return their indices.

    The first is always chosen, and early ones are preferred.
    """
    if sum(lengths) <= room:
        return list(range(len(lengths)))
    room -= lengths[0]
    if room >= _LONG_SAMPLE and (exactly := _fill_by_leaving_out(lengths, room)):
        return exactly
    mask = (2 << room) - 1
    # Bit n of element i: some of lengths[1 : i + 1] sum to n. In a very long sample only every so many are kept, and
    # the others are worked out again on the way back.
    step = 1 if room < _LONG_SAMPLE else math.isqrt(len(lengths))
    sums = 1
    last = 0
    kept = [1]
    while last + 1 < len(lengths) and not sums >> room:
        last += 1
        sums = (sums | sums << lengths[last]) & mask
        if last % step == 0:
            kept.append(sums)
    total = sums.bit_length() - 1
    chosen = []
    reachable = dict(enumerate(kept)) if step == 1 else {}
    for index in range(last, 0, -1):
        if index - 1 not in reachable:
            first = (index - 1) // step * step
            reachable = {first: kept[first // step]}
            for each in range(first + 1, index):
                reachable[each] = (reachable[each - 1] | reachable[each - 1] << lengths[each]) & mask
        if not reachable[index - 1] >> total & 1:
            chosen.append(index)
            total -= lengths[index]
    return [0, *reversed(chosen)]


def _fill_by_leaving_out(lengths: list[int], room: int) -> list[int] | None:
    """Do as `fill` does, if the few lengths past `room` allow an exact fit, and else return None.

    Here `room` is what the first length leaves.

    It looks for those to leave out, whose sum is far smaller than the room.
    """
    ends = np.cumsum([0, *lengths[1:]])
    count = min(int(np.searchsorted(ends, room)) + _LOOKAHEAD, len(lengths) - 1)
    excess = int(ends[count]) - room
    if excess * count > 4 * _LOOKAHEAD * room:  # the bits that it would keep
        return None
    mask = (2 << excess) - 1
    sums = [1]  # bit n of element i: some of lengths[1 : i + 1] sum to n

    def can_make(total: int, last: int) -> bool:
        return bool(ends[last] >= total and sums[last] >> int(ends[last] - total) & 1)

    while not can_make(room, len(sums) - 1):
        if len(sums) > count:
            return None
        sums.append((sums[-1] | sums[-1] << lengths[len(sums)]) & mask)
    chosen = []
    for index in range(len(sums) - 1, 0, -1):
        if not can_make(room, index - 1):
            chosen.append(index)
            room -= lengths[index]
    return [0, *reversed(chosen)]


def _whole(blocks: Iterable[np.ndarray], seq_len: int) -> Iterator[Laid]:
    waiting = ((entry, min(int(entry["length"]), seq_len)) for block in blocks for entry in block)
    for sample, chosen in enumerate(_filled_samples(waiting, seq_len)):
        entries = np.array(chosen, chosen[0].dtype)
        yield entries, sample * seq_len + entries["length"].cumsum(dtype=np.int64) - entries["length"]


def _as_trees(trees: Iterable[Tree], seq_len: int, counts: dict[str, int]) -> Iterator[Laid]:
    """Lay trees out in samples. The documents overlap, so this counts the samples and the tokens itself."""
    counts |= {"samples": 0, "tokens": 0, "computed_tokens": 0}
    for chosen in _filled_samples(((tree, sum(tree.rooms)) for tree in trees), seq_len):
        entries = np.concatenate([tree.entries for tree in chosen])
        rooms = np.concatenate([tree.rooms for tree in chosen])
        yield entries, counts["samples"] * seq_len + rooms.cumsum() - rooms
        counts["samples"] += 1
        counts["tokens"] += int(entries["length"].sum())
        counts["computed_tokens"] += int(rooms.sum())


def _filled_samples(waiting: Iterator[tuple[T, int]], seq_len: int) -> Iterator[list[T]]:
    """Take items with their lengths, and yield those of each sample."""
    pool: list[T] = []
    lengths: list[int] = []
    while True:
        for item, length in itertools.islice(waiting, max(_POOL, seq_len // 8) - len(pool)):
            pool.append(item)
            lengths.append(length)
        if not pool:
            return
        chosen = fill(lengths, seq_len)
        yield [pool[index] for index in chosen]
        passed_over = sorted(set(range(chosen[-1])).difference(chosen))
        pool[: chosen[-1] + 1] = [pool[index] for index in passed_over]
        lengths[: chosen[-1] + 1] = [lengths[index] for index in passed_over]
