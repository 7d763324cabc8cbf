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
    """Locates one parameter in its bucket's flat buffer."""

    parameter: Tensor
    shape: tuple[int, ...]  # at ZeRO-3 the parameter itself is empty between its uses
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


class TensorSpan(NamedTuple):
    """Locates a rank's shard of one of the parameter table's tensors in a bucket's flat buffer."""

    name: str
    start: int
    stop: int


@dataclass(eq=False)
class Bucket:
    """A bucket's members lie end to end in a padded flat buffer of `size` elements. ZeRO partitions that buffer."""

    members: list[Member]
    size: int
    partition: slice  # the elements that this rank optimises
    master: Tensor  # the partition's weights in fp32; in a frozen bucket, `working` itself
    working: Tensor  # the partition's weights in the training precision
    # The whole buffer, which the model computes with. It is None at ZeRO-3, where DeepSpeed gathers each weight.
    flat_weights: Tensor | None

    def __post_init__(self) -> None:
        kinds = {sharding_of(member.parameter).kind for member in self.members}
        assert len(kinds) == 1, f"a bucket's members differ in how they are summed or updated: {kinds}"
        self.kind: ParameterKind = kinds.pop()

    @property
    def trains(self) -> bool:
        return self.kind.trains

    @property
    def holds_vectors(self) -> bool:
        """This is true for a bucket of one-dimensional parameters, such as norms and biases."""
        return self.kind.is_a_vector

    def tensors(self) -> Iterator[TensorSpan]:
        """Yield the span of each tensor in the bucket. A fused parameter has several."""
        for member in self.members:
            start = member.offset
            for name, slices in itertools.groupby(sharding_of(member.parameter).slices, lambda piece: piece.name):
                stop = start + sum(piece.box.size for piece in slices)
                yield TensorSpan(name, start, stop)
                start = stop

    def padding(self) -> Iterator[slice]:
        """Yield the gaps between the members, and after the last."""
        starts = [*(member.offset for member in self.members[1:]), self.size]
        return (
            slice(member.end, start) for member, start in zip(self.members, starts, strict=True) if member.end < start
        )


def group_parameters(model: nn.Module, limit: int) -> list[list[Tensor]]:
    """Return the members of each bucket of the parameters that train."""
    trained = [parameter for parameter in model.parameters() if sharding_of(parameter).spec.trains]
    buckets = plan_buckets(((sharding_of(parameter).kind, parameter.numel()) for parameter in trained), limit)
    return [[trained[index] for index in bucket] for bucket in buckets]
