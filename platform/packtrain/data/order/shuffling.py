"""Which sample comes i-th, in constant time and memory.

Every function here is part of the result: a change gives stored runs other data when they continue.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

_MASK = (1 << 64) - 1
_ROUNDS = 8


def scramble(value: Any) -> Any:
    """Apply SplitMix64's finaliser to an int or an array of uint64."""
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


def _network(count: int, keys: Sequence[int]) -> tuple[int, int, list[int]]:
    """Return the Feistel network's parameters: the bits in each half of an index, their mask, and each round's key."""
    key = 0
    for each in keys:
        key = scramble((key + each + 0x9E3779B97F4A7C15) & _MASK)
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    return half, (1 << half) - 1, [scramble((key + number) & _MASK) for number in range(_ROUNDS)]


def shuffled(index: int, count: int, *keys: int) -> int:
    """Return element `index` of the permutation of range(count) that the keys choose.

    The permutation is a Feistel network, with cycle walking.
    """
    half, mask, round_keys = _network(count, keys)
    while True:
        left = index >> half
        right = index & mask
        for round_key in round_keys:
            left, right = right, left ^ (scramble(right ^ round_key) & mask)
        index = left << half | right
        if index < count:
            return index


def places_in_shuffle(values: np.ndarray, count: int, *keys: int) -> np.ndarray:
    """Invert `shuffled`, for many values at once."""
    half, mask, round_keys = _network(count, keys)
    places = values.astype(np.uint64)
    walking = np.arange(len(values))
    while len(walking):
        left = places[walking] >> half
        right = places[walking] & mask
        for round_key in reversed(round_keys):
            left, right = right ^ (scramble(left ^ round_key) & mask), left
        places[walking] = left << half | right
        walking = walking[places[walking] >= count]
    return places


class Mixture:
    """Deals the run's samples to sources by weight, as evenly as a line is drawn in pixels.

    The sources are the leaves of a Huffman tree, and each fork rounds its left branch's share of what reached it.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        heap: list[Any] = [(int(weight * scale), index, index) for index, weight in enumerate(exact) if weight]
        heapq.heapify(heap)
        while len(heap) > 1:
            left = heapq.heappop(heap)
            right = heapq.heappop(heap)
            heapq.heappush(heap, (left[0] + right[0], min(left[1], right[1]), (left, right)))
        self._root = heap[0]
        self._sources = len(weights)

    @staticmethod
    def _to_left(count: int, left: int, total: int) -> int:
        return (2 * count * left + total) // (2 * total)

    def locate(self, index: int) -> tuple[int, int]:
        """Return the source of the run's sample `index`, and how many samples that source gave before it."""
        total, _, branch = self._root
        while not isinstance(branch, int):
            left, right = branch
            before = self._to_left(index, left[0], total)
            goes_left = self._to_left(index + 1, left[0], total) > before
            index, (total, _, branch) = (before, left) if goes_left else (index - before, right)
        return branch, index

    def counts(self, samples: int) -> list[int]:
        """Return how many of the run's first `samples` each source gives."""
        counts = [0] * self._sources
        todo = [(self._root, samples)]
        while todo:
            (total, _, branch), count = todo.pop()
            if isinstance(branch, int):
                counts[branch] = count
            else:
                left = self._to_left(count, branch[0][0], total)
                todo += [(branch[0], left), (branch[1], count - left)]
        return counts
