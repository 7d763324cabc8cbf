"""The fixed binary tree in which exact mode adds up the leaves of a layer. Pure arithmetic; imports no torch.

A node of the tree is a range of leaves, and its children are its two halves. With six leaves the sum is
((0 + 1) + 2) + ((3 + 4) + 5), whichever ranks hold them.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TypeVar

from packtrain_models.placement import even_split

T = TypeVar("T")


def _halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def subtrees_of(leaves: int, ranks: int, rank: int) -> list[range]:
    """Return the largest nodes whose leaves all lie on this rank, in order. It can add each of them up by itself.

    If `leaves` is a power of two, a rank has one such node. Of six leaves on three ranks, the second has 2 and 3, which
    lie in different halves.
    """
    held = even_split(leaves, ranks, rank)

    def within(node: range) -> list[range]:
        if node.stop <= held.start or held.stop <= node.start:
            return []
        if held.start <= node.start and node.stop <= held.stop:
            return [node]
        return [found for half in _halves(node) for found in within(half)]

    return within(range(leaves))


def add_up(node: range, known: Container[range], value_of: Callable[[range], T], add: Callable[[T, T], T]) -> T:
    """Return the sum at `node`. `value_of` is called from left to right, for single leaves and for `known` nodes."""
    if len(node) == 1 or node in known:
        return value_of(node)
    left, right = _halves(node)
    return add(add_up(left, known, value_of, add), add_up(right, known, value_of, add))
