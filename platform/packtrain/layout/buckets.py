"""The gradient buckets that a backward pass has open and in transit, as `trainer/engine/` forms and sends them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from packtrain_models.architecture import Setting
from packtrain_models.config import ModelConfig


class FillingBucket(NamedTuple):
    """A gradient bucket, as the backward pass begins to fill it."""

    activations: float  # bytes for each token
    size: int
    previous: int | None  # the size of the one that is being sent meanwhile; None for the output layer's


class InExperts(NamedTuple):
    """The backward pass through a layer's experts, which have buckets of their own. Sizes are in elements."""

    activations: float  # bytes for each token, at the most
    deferring: float  # the same, with the factors that wait by then
    kept: float  # by this layer and the earlier ones
    buckets: tuple[int, ...]  # that it fills
    dense_bucket: int  # that later layers have begun to fill
    sent: int  # the experts' bucket that was complete last, unless one of other matrices has followed it
    dense_sent: int | None  # as `FillingBucket.previous`


def fullest_buckets(matrices: list[tuple[int, float]], in_last_matrix: float, limit: int) -> list[FillingBucket]:
    """The buckets as the trainer forms them. Of those that are alike in size and in `previous`, only the fullest.

    `matrices` has the size of each that trains, and the most activations while the backward pass is in its layer.
    """
    formed: list[tuple[int, float]] = []
    for size, activations in matrices:
        if formed and formed[-1][0] + size <= limit:
            formed[-1] = formed[-1][0] + size, activations
        else:
            formed.append((size, activations))
    if formed and formed[-1] == matrices[-1]:  # a bucket of one matrix is complete before its layer's fullest moment
        formed[-1] = formed[-1][0], in_last_matrix
    fullest: dict[tuple[int, int | None], float] = {}
    for (size, activations), later in itertools.zip_longest(formed, formed[1:]):
        sizes = size, later[0] if later else None
        fullest[sizes] = max(fullest.get(sizes, 0), activations)
    return [FillingBucket(activations, *sizes) for sizes, activations in fullest.items()]


def around_the_experts(config: ModelConfig, on: Setting, dense: list[tuple[int, int]]) -> list[tuple[float, int]]:
    """A shared expert's matrices count as half a layer later if their backward pass comes before the other experts'."""
    placed: list[tuple[float, int]] = []
    for layer, matrices in itertools.groupby(dense, lambda each: each[0]):
        specs = [config.parameters[fused[0]] for fused in config.architecture.layers[layer].matrices()]
        shared = itertools.takewhile(lambda spec: not spec.is_by_expert, reversed(specs))
        later = sum(spec.trains for spec in shared) * any(spec.is_by_expert for spec in specs) * (on.expert.ranks == 1)
        sizes = [size for _, size in matrices]
        placed += [(layer + 0.5 * (n >= len(sizes) - later), size) for n, size in enumerate(sizes)]
    return placed


class _Bucket(NamedTuple):
    first_layer: float
    last_layer: float
    size: int


def _formed(matrices: Sequence[tuple[float, int]], limit: int) -> list[_Bucket]:
    buckets: list[_Bucket] = []
    for layer, size in matrices:
        if buckets and buckets[-1].size + size <= limit:
            buckets[-1] = _Bucket(buckets[-1].first_layer, layer, buckets[-1].size + size)
        else:
            buckets.append(_Bucket(layer, layer, size))
    return buckets


def in_experts(
    experts: list[tuple[int, int]],
    dense: list[tuple[float, int]],
    by_layer: dict[int, tuple[float, float, float]],
    limit: int,
) -> list[InExperts]:
    """The two lists have the layer and the size of each matrix that trains, and `by_layer` the first three fields."""
    own_buckets = _formed(experts, limit)
    dense_buckets = _formed(dense, limit)
    alike: dict[Hashable, list[InExperts]] = {}
    for layer in dict.fromkeys(layer for layer, _ in experts):
        own_sent, dense_sent = (
            next((b for b in each if b.first_layer > layer), None) for each in (own_buckets, dense_buckets)
        )
        is_followed = own_sent is None or (dense_sent is not None and dense_sent.first_layer <= own_sent.first_layer)
        found = InExperts(
            *by_layer[layer],
            buckets=tuple(each.size for each in own_buckets if each.first_layer <= layer <= each.last_layer),
            dense_bucket=sum(each.size for each in dense_buckets if each.first_layer <= layer < each.last_layer),
            sent=0 if is_followed or own_sent is None else own_sent.size,
            dense_sent=dense_sent and dense_sent.size,
        )
        alike.setdefault(found[3:], []).append(found)
    # A later layer has more before it, and an earlier one more that waits.
    return [each for layers in alike.values() for each in {layers[0], layers[-1]}]


def open_in_tiles(
    dense: list[tuple[int, int]], by_layer: dict[int, tuple[float, float, float]], limit: int
) -> list[FillingBucket]:
    """No bucket of a layer is complete before its last tile, so they are all open together."""
    buckets = _formed(dense, limit)
    fullest: dict[tuple[int, int | None], float] = {}
    for layer in {layer for layer, _ in dense}:
        size = sum(each.size for each in buckets if each.first_layer <= layer <= each.last_layer)
        sizes = size, next((each.size for each in buckets if each.first_layer > layer), None)
        fullest[sizes] = max(fullest.get(sizes, 0), by_layer[layer][0])
    return [FillingBucket(activations, *sizes) for sizes, activations in fullest.items()]
