"""Buckets: parameters whose gradients are reduced together, and whose weights are gathered together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from packtrain_models.layers.execution import sharding_of
from packtrain_models.sharding import ParameterKind


class Member(NamedTuple):
    parameter: Tensor
    shape: tuple[int, ...]  # at ZeRO-3 the parameter itself is empty between its uses
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


class Located(NamedTuple):
    """Where a rank's part of one of the table's tensors lies along a bucket's row."""

    name: str
    start: int
    stop: int


@dataclass(eq=False)
class Bucket:
    """Its members lie end to end in a padded row of `size` elements, of which this rank optimises `own`."""

    members: list[Member]
    size: int
    own: slice
    master: Tensor  # `own`, in fp32; where it is frozen, `working` itself
    working: Tensor  # `own`, in the training precision
    whole: Tensor | None  # the row that the model computes with; None at ZeRO-3, where DeepSpeed gathers each weight

    def __post_init__(self) -> None:
        kinds = {sharding_of(member.parameter).kind for member in self.members}
        assert len(kinds) == 1, f"a bucket's members differ in how they are summed or updated: {kinds}"
        self.kind: ParameterKind = kinds.pop()

    @property
    def trains(self) -> bool:
        return self.kind.trains

    @property
    def holds_vectors(self) -> bool:
        return self.kind.is_a_vector

    def tensors(self) -> Iterator[Located]:
        for member in self.members:
            start = member.offset
            for name, slices in itertools.groupby(sharding_of(member.parameter).slices, lambda each: each.name):
                stop = start + sum(each.box.size for each in slices)
                yield Located(name, start, stop)
                start = stop

    def padding(self) -> Iterator[slice]:
        starts = [*(member.offset for member in self.members[1:]), self.size]
        return (slice(each.end, start) for each, start in zip(self.members, starts, strict=True) if each.end < start)


def group_parameters(model: nn.Module, limit: int) -> list[list[Tensor]]:
    """Those that train: the vectors, then the matrices in their order of use, about `limit` elements at a time.

    A bucket's members are of one `ParameterKind`. A table over the vocabulary gets a bucket to itself, so that a
    pipeline's two copies of a tied one match.
    """
    vectors: dict[ParameterKind, list[Tensor]] = {}
    matrices: list[list[Tensor]] = []
    filling: dict[ParameterKind, tuple[list[Tensor], int]] = {}  # each kind's last bucket, and its room
    for parameter in model.parameters():
        sharding = sharding_of(parameter)
        if not sharding.spec.trains:
            continue
        kind = sharding.kind
        if kind.is_a_vector:
            vectors.setdefault(kind, []).append(parameter)
            continue
        bucket, room = filling.get(kind, ([], -1))
        size = limit + 1 if sharding.spec.is_over_the_vocabulary else parameter.numel()
        if size > room:
            bucket = []
            matrices.append(bucket)
            room = limit
        bucket.append(parameter)
        filling[kind] = bucket, room - size
    return [*vectors.values(), *matrices]
