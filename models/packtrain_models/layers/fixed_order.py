"""Exact mode's tensor-parallel group, whose results have the same bits at every size that divides its leaves.

Each layer is cut into the same number of leaves at every size. A rank computes each of its leaves by itself, with the
shapes that a rank of the largest group would have. The leaves' terms are then added in the tree of `sum_tree.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.layers.collectives import ChunkProduct, PartialProduct, TensorGroup
from packtrain_models.layers.sum_tree import add_up, subtrees_of
from packtrain_models.layers.transfers import Wait, start_all_to_all


def _start_even_all_to_all(received: Tensor, sent: Tensor, group: dist.ProcessGroup | None) -> Wait:
    return start_all_to_all(received, sent, [1] * len(sent), [1] * len(sent), group)


@dataclass(frozen=True)
class FixedOrderGroup(TensorGroup):
    """A `TensorGroup` that cuts each layer into `leaves`, of which each rank holds equally many.

    A library's reduce-scatter adds in an order of its own. This group sends the same bytes by an all-to-all, and each
    rank then adds up the terms of its tokens. All tokens travel in one chunk, as a product's bits depend on its rows.
    """

    has_fixed_order: ClassVar[bool] = True

    leaves: int = 1

    @property
    def leaves_per_rank(self) -> int:
        return self.leaves // self.size

    def token_leaves(self, x: Tensor) -> Sequence[Tensor]:
        """Cut the activations into the runs of tokens that the ranks of the largest group would have."""
        return x.tensor_split(self.leaves_per_rank if self.sequence else self.leaves)

    def sum_leaves(self, terms: Iterable[Tensor]) -> Tensor:
        return replace(self, sequence=False).start_combine_leaves(terms)()

    def sum_(self, x: Tensor) -> Tensor:
        return x.copy_(self.sum_leaves([x.flatten()]).view(x.shape))

    def start_combine(self, partial: Tensor) -> Callable[[], Tensor]:
        return self.start_combine_leaves([partial])

    def start_combine_leaves(self, terms: Iterable[Tensor]) -> Callable[[], Tensor]:
        """Start summing the leaves' terms. Each is taken from `terms` only when it is needed, so few exist at once."""
        waiting = iter(terms)
        sums = [add_up(node, (), lambda _: next(waiting), Tensor.add_) for node in self._subtrees[self.rank]]
        rows = len(sums[0])
        if self.size == 1 or not rows:
            return functools.partial(sums.pop, 0)
        sent = self._by_receiver(sums)
        received = torch.empty_like(sent)
        under_way = [(received, self._start(_start_even_all_to_all, received, sent))]

        def finish() -> Tensor:
            by_sender, wait = under_way.pop()
            self._wait_for(by_sender, [wait])
            known = {
                node: values
                for nodes, of_sender in zip(self._subtrees, by_sender, strict=True)
                for node, values in zip(nodes, of_sender, strict=False)
            }
            total = add_up(range(self.leaves), known, known.__getitem__, torch.add)
            del by_sender, known, wait
            return total if self.sequence else self.gather(total)[:rows]

        return finish

    def gather_and_multiply(self, x: Tensor, products: Iterable[ChunkProduct]) -> tuple[Tensor, list[Tensor]]:
        gathered = self.start_all_tokens(x)()
        return gathered, [product.run(gathered, None) for product in products]

    def multiply_and_combine(self, terms: Iterable[PartialProduct]) -> Tensor:
        return self.start_combine_leaves(map(PartialProduct.whole, terms))()

    @functools.cached_property
    def _subtrees(self) -> list[list[range]]:
        """The nodes of the tree whose sums each rank sends."""
        return [subtrees_of(self.leaves, self.size, rank) for rank in range(self.size)]

    def _by_receiver(self, sums: list[Tensor]) -> Tensor:
        """Arrange this rank's sums as [ranks, sums, a rank's rows, ...], padded to one shape on all ranks."""
        if spare := -len(sums[0]) % self.size:
            sums = [F.pad(values, (0, 0) * (values.ndim - 1) + (0, spare)) for values in sums]
        parts = [values.unflatten(0, (self.size, -1)) for values in sums]
        most = max(map(len, self._subtrees))
        return parts[0][:, None].contiguous() if most == 1 else torch.stack((parts * most)[:most], 1)

    def _chunks(self, tokens: int, x: Tensor) -> int:
        return 1
