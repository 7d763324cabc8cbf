"""Which part of which whole tensor a rank holds. Pure arithmetic; imports no torch.

Every tensor is addressed as a matrix: a vector of n elements is n rows of one column.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from packtrain_models.config import ModelConfig
from packtrain_models.parameters import Split, TensorSpec, is_deferrable
from packtrain_models.tiling import ALIGNED_COLUMNS


def even_split(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` items; the first `total % parts` parts get one more."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


class Box(NamedTuple):
    """Rows top..bottom and columns left..right of a whole tensor, ends excluded."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Box:
        return cls(0, shape[0], 0, shape[1] if len(shape) > 1 else 1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def size(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: Box) -> Box | None:
        top, bottom = max(self.top, other.top), min(self.bottom, other.bottom)
        left, right = max(self.left, other.left), min(self.right, other.right)
        return Box(top, bottom, left, right) if top < bottom and left < right else None

    def within(self, outer: Box) -> tuple[slice, slice]:
        """The index of this box in an array that holds `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)

    def run(self, start: int, stop: int, limit: int) -> Iterator[Box]:
        """Elements start..stop in row-major order, as boxes of at most `limit` elements (or one row)."""
        width = self.right - self.left
        while start < stop:
            row, column = divmod(start, width)
            if column or stop - start < width:
                end = min(width, column + stop - start)
                box = Box(self.top + row, self.top + row + 1, self.left + column, self.left + end)
            else:
                rows = min((stop - start) // width, max(limit // width, 1))
                box = Box(self.top + row, self.top + row + rows, self.left, self.right)
            yield box
            start += box.size


class Slice(NamedTuple):
    """A box of the whole tensor with this Hugging Face name."""

    name: str
    box: Box


@dataclass(frozen=True)
class Sharding:
    """What a rank's parameter holds of the parameter table's tensors."""

    slices: tuple[Slice, ...]  # stacked by rows, they make the parameter
    spec: TensorSpec  # of the first slice's tensor; the others agree in whether they train, and in their slots
    mirror: bool = False  # the last pipeline stage's copy of a tied embedding
    partial_gradient: bool = False  # each rank applies it to other tokens or heads, so their gradients must be summed

    @property
    def split(self) -> bool:
        """False: every rank of the group holds the same values."""
        return not self.spec.split.is_whole

    @property
    def vocabulary(self) -> bool:
        return self.spec.split in (Split.VOCABULARY_ROWS, Split.WHOLE_FOR_VOCABULARY)

    @property
    def deferrable(self) -> bool:
        return is_deferrable(self.slices[0].name, self.spec)

    @property
    def size(self) -> int:
        return sum(box.size for _, box in self.slices)

    def counts_on(self, tensor_rank: int) -> bool:
        """Whether this rank's copy is the one to save, and to count in the gradient's norm."""
        return (self.split or tensor_rank == 0) and not self.mirror

    def run(self, start: int, stop: int, limit: int) -> Iterator[Slice]:
        """Elements start..stop of the flattened parameter, in order, as slices of whole tensors."""
        for name, box in self.slices:
            for part in box.run(max(start, 0), min(stop, box.size), limit):
                yield Slice(name, part)
            start, stop = start - box.size, stop - box.size


@dataclass(frozen=True)
class HeadSplit:
    """A rank's attention heads.

    Each KV head's weights live on one rank only: the one with the first query head that uses it. Other
    ranks borrow its activations, so no weight is duplicated and no gradient needs a second sum.
    """

    queries: range
    owned: range  # KV heads that this rank computes
    used: tuple[int, ...]  # the KV head of each of its query heads
    lent: tuple[int, ...]  # KV heads that some rank of the group borrows

    @property
    def attended(self) -> tuple[int, ...]:
        """The KV heads that attention is given: each used one once, or one for each query if the groups are uneven."""
        uses = Counter(self.used)
        return tuple(uses) if len(set(uses.values())) == 1 else self.used

    @classmethod
    def of(cls, heads: int, kv_heads: int, ranks: int, rank: int) -> HeadSplit:
        group = heads // kv_heads
        queries = even_split(heads, ranks, rank)
        starts = (even_split(heads, ranks, other).start for other in range(ranks))
        return cls(
            queries=queries,
            owned=range(-(-queries.start // group), -(-queries.stop // group)),
            used=tuple(query // group for query in queries),
            lent=tuple(sorted({start // group for start in starts if start % group})),
        )


def mlp_split(size: int, ranks: int, rank: int) -> range:
    """A rank's part of the MLP. An aligned size is cut into aligned parts, so that no product loses its fast kernel."""
    if size % ALIGNED_COLUMNS or size < ranks * ALIGNED_COLUMNS:
        return even_split(size, ranks, rank)
    units = even_split(size // ALIGNED_COLUMNS, ranks, rank)
    return range(units.start * ALIGNED_COLUMNS, units.stop * ALIGNED_COLUMNS)


def box_of(spec: TensorSpec, config: ModelConfig, ranks: int, rank: int) -> Box:
    """What a rank of a tensor-parallel group holds of this tensor."""
    whole = Box.whole(spec.shape)
    if spec.split.is_whole:
        return whole
    by_columns = spec.split in (Split.QUERY_COLUMNS, Split.MLP_COLUMNS)
    held = even_split(whole.right if by_columns else whole.bottom, ranks, rank)
    if spec.split in (Split.MLP_ROWS, Split.MLP_COLUMNS):
        held = mlp_split(config.intermediate_size, ranks, rank)
    if spec.split in (Split.QUERY_ROWS, Split.KV_ROWS, Split.QUERY_COLUMNS):  # a head is never divided
        split = HeadSplit.of(config.num_attention_heads, config.num_key_value_heads, ranks, rank)
        heads = split.owned if spec.split == Split.KV_ROWS else split.queries
        held = range(heads.start * config.head_dim, heads.stop * config.head_dim)
    if by_columns:
        return whole._replace(left=held.start, right=held.stop)
    return whole._replace(top=held.start, bottom=held.stop)


@functools.lru_cache(maxsize=256)
def stage_layers(config: ModelConfig, stages: int, seq_len: int) -> list[range]:
    """Each pipeline stage's layers, so that the slowest stage is as fast as it can be.

    The last stage also pays for the output layer, and may be left with nothing else.
    """
    layer = config.layer_weights + seq_len * config.num_attention_heads * config.head_dim
    counts = [1] * (stages - 1) + [0]
    extra = [0] * (stages - 1) + [config.vocab_size * config.hidden_size]
    for _ in range(config.num_hidden_layers - sum(counts)):
        # On a tie the later stage wins: it holds fewer micro-batches at once.
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] * layer + extra[stage])] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]
