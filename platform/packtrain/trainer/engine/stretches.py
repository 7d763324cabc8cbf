"""Cutting a rank's partition of a bucket where the tensors' rates or weight decays differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packtrain.model.groups import group_of
from packtrain.recipe.learning import Group
from packtrain.trainer.engine.buckets import Bucket

_ALIGNMENT = 64  # elements; every partition starts on a multiple of it


class Stretch(NamedTuple):
    """A stretch is a contiguous range of a rank's partition whose tensors are in one parameter group."""

    elements: slice  # of the rank's partition
    group: Group | None


def stretches_of(bucket: Bucket, groups: Sequence[Group]) -> Iterator[Stretch]:
    """Yield the stretches of this rank's partition of the bucket.

    A kernel may round the elements after its last whole vector in another way. So those before a stretch's first
    aligned element, and after its last, are stretches of their own, which no partition's end can fall into.
    """
    runs = itertools.groupby(bucket.tensors(), lambda tensor: group_of(tensor.name, groups))
    starts = [(next(tensors).start, group) for group, tensors in runs]
    partition = bucket.partition
    for (start, group), (stop, _) in itertools.pairwise([*starts, (bucket.size, None)]):
        aligned = (cut for cut in (start + -start % _ALIGNMENT, stop - stop % _ALIGNMENT) if start < cut < stop)
        cuts = sorted({start, stop, *(aligned if len(starts) > 1 else ())})
        for first, last in itertools.pairwise(cuts):
            if max(first, partition.start) < min(last, partition.stop):
                yield Stretch(
                    slice(max(first, partition.start) - partition.start, min(last, partition.stop) - partition.start),
                    group,
                )
