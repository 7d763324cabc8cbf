"""Which parameters share a gradient bucket. The engine and the memory estimate both go by this. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Iterable

from packtrain_models.sharding import ParameterKind


def plan_buckets(parameters: Iterable[tuple[ParameterKind, int]], limit: int) -> list[list[int]]:
    """Take each trained parameter's kind and size, in their order of use, and return the indices in each bucket.

    The vectors' buckets come first, and then the matrices', of about `limit` elements each. A bucket's members are of
    one kind. A table over the vocabulary gets a bucket to itself, so that a pipeline's two copies of a tied one match.
    """
    vectors: dict[ParameterKind, list[int]] = {}
    matrices: list[list[int]] = []
    filling: dict[ParameterKind, tuple[list[int], int]] = {}  # each kind's last bucket, and the room that it has left
    for index, (kind, size) in enumerate(parameters):
        if kind.is_a_vector:
            vectors.setdefault(kind, []).append(index)
            continue
        bucket, room = filling.get(kind, ([], -1))
        needed = limit + 1 if kind.is_over_the_vocabulary else size
        if needed > room:
            bucket = []
            matrices.append(bucket)
            room = limit
        bucket.append(index)
        filling[kind] = bucket, room - needed
    return [*vectors.values(), *matrices]
