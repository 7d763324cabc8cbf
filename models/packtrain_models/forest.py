"""Finding the prefixes that token sequences share. This is host arithmetic, and imports no torch.

Sequences that begin alike form a tree, and all the trees of a batch form a forest. Each token of the forest is computed
once. A *branch* is the part of a sequence after the tokens that it shares with an earlier one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from packtrain_models.image_marks import length_with_whole_images

# A shorter prefix is not shared. Nearly all documents begin with the same token or two, which would save nothing.
SHORTEST_SHARED = 8
# Attention through a forest is a little slower, so sharing must save at least this fraction of the tokens.
LEAST_SAVING = 1 / 16


class SortedSequences(NamedTuple):
    """Sequences in the order of their tokens, in which those that begin alike are neighbours."""

    order: list[int]  # the sequences' numbers
    shared: list[int]  # for each in that order, how many tokens it shares with the one before


def sort_sequences(tokens: np.ndarray, lengths: Sequence[int], short_length: int | None) -> SortedSequences:
    """Sort the sequences that lie end to end in `tokens`. `short_length` is `ModelConfig.prefix_limit`.

    With None, nothing is shared and the order stays. Otherwise a sequence that is longer than `short_length` shares
    only with others that are.
    """
    if short_length is None:
        return SortedSequences(list(range(len(lengths))), [0] * len(lengths))
    starts = list(itertools.accumulate(lengths, initial=0))
    text = tokens.astype(">u4").tobytes()  # big-endian, so that bytes sort as the tokens do
    keys = [(stop - start > short_length, text[4 * start : 4 * stop]) for start, stop in itertools.pairwise(starts)]
    order = sorted(range(len(keys)), key=keys.__getitem__)

    def shared(first: int, second: int) -> int:
        most = min(lengths[first], lengths[second])
        (is_long, one), (other_is_long, other) = keys[first], keys[second]
        if most < SHORTEST_SHARED or is_long != other_is_long or not one.startswith(other[: 4 * SHORTEST_SHARED]):
            return 0
        differs = tokens[starts[first] :][:most] != tokens[starts[second] :][:most]
        common = int(differs.argmax()) if differs.any() else most
        return length_with_whole_images(tokens[starts[first] :][:common])  # two images' first ids may agree by chance

    return SortedSequences(order, [0, *itertools.starmap(shared, itertools.pairwise(order))][: len(order)])


class Forest(NamedTuple):
    """The tokens that some sequences need computed, in depth-first order. A token's place is its index among those."""

    lengths: list[int]  # of each branch. A sequence that lies wholly within an earlier one has none.
    depths: list[int]  # for each branch, the tokens of its sequence that come before it
    paths: np.ndarray  # for each branch in turn, the places of all tokens of its sequence
    places: np.ndarray  # for each token of the sequences as they were given

    @classmethod
    def of(cls, sequences: SortedSequences, lengths: Sequence[int]) -> Forest:
        starts = list(itertools.accumulate(lengths, initial=0))
        places = np.empty(starts[-1], np.int64)
        branches = []
        paths = [places[:0]]
        computed = 0
        for number, depth in zip(*sequences, strict=True):
            path = places[starts[number] : starts[number + 1]]
            path[:depth] = paths[-1][:depth]
            path[depth:] = np.arange(computed, computed + len(path) - depth)
            computed += len(path) - depth
            if len(path) > depth:
                branches.append((len(path) - depth, depth))
                paths.append(path)
        return cls([length for length, _ in branches], [depth for _, depth in branches], np.concatenate(paths), places)
