"""Buckets: parameters whose gradients are reduced together, and whose weights are gathered together."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from packtrain_models.layers import sharding_of
from packtrain_models.sharding import Sharding


class Member(NamedTuple):
    parameter: Tensor
    shape: tuple[int, ...]  # at ZeRO-3 the parameter itself is empty between its uses
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


@dataclass(eq=False)
class Bucket:
    """Its members lie end to end in a padded row of `size` elements, of which this rank optimises `own`."""

    members: list[Member]
    size: int
    own: slice
    master: Tensor  # `own`, in fp32
    working: Tensor  # `own`, in the training precision
    whole: Tensor | None  # the row that the model computes with; None at ZeRO-3, where DeepSpeed gathers each weight

    @property
    def sharding(self) -> Sharding:
        """Its first member's. All agree in everything but their slices."""
        return sharding_of(self.members[0].parameter)

    @property
    def trains(self) -> bool:
        return self.sharding.spec.trains

    @property
    def holds_vectors(self) -> bool:
        return len(self.members[0].shape) == 1

    def padding(self) -> Iterator[slice]:
        starts = [*(member.offset for member in self.members[1:]), self.size]
        return (slice(each.end, start) for each, start in zip(self.members, starts, strict=True) if each.end < start)


def group_parameters(model: nn.Module, limit: int) -> list[list[Tensor]]:
    """The vectors by kind, then the matrices in the order of the forward pass, about `limit` elements at a time.

    A table over the vocabulary gets a bucket to itself, so that a pipeline's two copies of a tied one match.
    """
    vectors: dict[tuple[bool, ...], list[Tensor]] = {}
    matrices: list[list[Tensor]] = []
    room = -1
    for parameter in model.parameters():
        sharding = sharding_of(parameter)
        if parameter.ndim == 1:
            vectors.setdefault((sharding.split, sharding.partial_gradient, sharding.spec.trains), []).append(parameter)
            continue
        size = limit + 1 if sharding.vocabulary or not sharding.split else sharding.size
        if size > room or sharding.spec.trains != sharding_of(matrices[-1][0]).spec.trains:
            matrices.append([])
            room = limit
        matrices[-1].append(parameter)
        room -= size
    return [*vectors.values(), *matrices]
