"""Cutting a rank's partition of a bucket where the tensors' rates or weight decays differ."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.model.groups import group_of
from packtrain.plugins.optimizers import TensorState
from packtrain.recipe.learning import Group
from packtrain.trainer.engine.buckets import Bucket

_VECTOR = 64  # elements; a multiple of what any CPU kernel takes in one turn of its loop


class Stretch(NamedTuple):
    """A stretch is a contiguous range of a rank's partition whose tensors are in one parameter group."""

    elements: slice  # of the rank's partition
    group: Group | None


def stretches_of(bucket: Bucket, groups: Sequence[Group]) -> Iterator[Stretch]:
    """Yield the stretches of this rank's partition of the bucket."""
    runs = itertools.groupby(bucket.tensors(), lambda tensor: group_of(tensor.name, groups))
    starts = [(next(tensors).start, group) for group, tensors in runs]
    partition = bucket.partition
    for (start, group), (stop, _) in itertools.pairwise([*starts, (bucket.size, None)]):
        first, last = max(start, partition.start), min(stop, partition.stop)
        if first < last:
            yield Stretch(slice(first - partition.start, last - partition.start), group)


def part_of(state: TensorState, elements: slice) -> TensorState:
    slots = {slot: values[elements] for slot, values in state.slots.items()}
    return TensorState(state.weight[elements], state.gradient[elements], slots)


@contextlib.contextmanager
def in_whole_vectors(states: Sequence[TensorState]) -> Iterator[list[TensorState]]:
    """Yield the same elements as states whose lengths are multiples of a CPU's vectors, for an update in place.

    A kernel may round the elements after its last whole vector in another way, and which elements those are depends on
    the layout. So they are copied into one padded state, and are copied back after the update.
    """
    ends = [len(state.weight) - len(state.weight) % _VECTOR for state in states]
    bodies = [part_of(state, slice(end)) for state, end in zip(states, ends, strict=True) if end]
    tails = [
        part_of(state, slice(end, None)) for state, end in zip(states, ends, strict=True) if end < len(state.weight)
    ]
    padded = {}  # by the names of the slots, which may differ from tensor to tensor
    for slots in dict.fromkeys(tuple(tail.slots) for tail in tails):
        alike = [(tail.weight, tail.gradient, *tail.slots.values()) for tail in tails if tuple(tail.slots) == slots]
        padded[slots] = [(parts, _joined_and_padded(parts)) for parts in zip(*alike, strict=True)]
    for slots, columns in padded.items():
        weight, gradient, *slot_values = (joined for _, joined in columns)
        bodies.append(TensorState(weight, gradient, dict(zip(slots, slot_values, strict=True))))
    yield bodies
    for parts, joined in itertools.chain(*padded.values()):
        lengths = [len(part) for part in parts]
        torch._foreach_copy_(parts, joined[: sum(lengths)].split(lengths))


def _joined_and_padded(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([*parts, parts[0].new_zeros(-sum(map(len, parts)) % _VECTOR)])
