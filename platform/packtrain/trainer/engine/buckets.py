"""Buckets: parameters whose gradients are reduced together, and whose weights are gathered together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from packtrain.layout.buckets import plan_buckets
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
    """Return the members of each bucket of the parameters that train."""
    trained = [parameter for parameter in model.parameters() if sharding_of(parameter).spec.trains]
    buckets = plan_buckets(((sharding_of(parameter).kind, parameter.numel()) for parameter in trained), limit)
    return [[trained[index] for index in bucket] for bucket in buckets]
