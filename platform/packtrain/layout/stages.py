"""What the ranks of each pipeline stage hold: their weights, their layers' activations and their gradient buckets."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from packtrain.layout.activations import Setting, layer_activations
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import EMBEDDING, NEW_ROWS, Split, is_adapter, is_deferrable
from packtrain_models.sharding import HeadSplit, box_of, stage_layers


def unlike_tensor_ranks(config: ModelConfig, tp: int) -> list[int]:
    """The first rank of a group to have each share of the attention heads. It also has the most of all else."""
    shares: dict[tuple[int, ...], int] = {}
    for index in range(tp):
        heads = HeadSplit.of(config.num_attention_heads, config.num_key_value_heads, tp, index)
        shares.setdefault((len(heads.queries), len(heads.owned), len(heads.attended)), index)
    return list(shares.values())


class StageWeights(NamedTuple):
    """Elements on one rank of a pipeline stage."""

    total: int
    trained: int
    slots: int  # of the optimiser
    deferrable: int  # of those that train, the matrices whose gradients the schedule may put off


@functools.lru_cache(maxsize=256)
def stage_weights(config: ModelConfig, tp: int, pp: int, seq_len: int, tensor_rank: int = 0) -> list[StageWeights]:
    stage_of = {layer: stage for stage, layers in enumerate(stage_layers(config, pp, seq_len)) for layer in layers}
    held: list[list[str]] = [[] for _ in range(pp)]
    for name, spec in config.parameters.items():
        held[stage_of[spec.layer] if isinstance(spec.layer, int) else {"input": 0, "output": -1}[spec.layer]].append(
            name
        )
    if pp > 1 and config.tie_word_embeddings:
        held[-1] += [name for name in (EMBEDDING, NEW_ROWS[EMBEDDING]) if name in config.parameters]
    stages = []
    for names in held:
        total = trained = slots = deferrable = 0
        for name in names:
            spec = config.parameters[name]
            size = box_of(spec, config, tp, tensor_rank).size
            total += size
            trained += size * spec.trains
            slots += size * len(spec.slots)
            deferrable += size * (spec.trains and is_deferrable(name, spec))
        stages.append(StageWeights(total, trained, slots, deferrable))
    return stages


class FillingBucket(NamedTuple):
    """A gradient bucket, as the backward pass begins to fill it."""

    activations: float  # bytes for each token
    size: int
    previous: int | None  # the size of the one that is being sent meanwhile; None for the output layer's


class StageRank(NamedTuple):
    """What does not depend on the batch, for one rank of a stage. Activations are bytes for each token."""

    number: int
    on: Setting
    weights: StageWeights
    kept: float
    deferred: float
    in_layers: float  # the most that a pass through the layers has at once, with what the earlier ones keep
    in_layers_deferring: float
    masks: float  # bytes, whatever the tokens
    matrices: tuple[int, ...]  # the elements in each of a layer's four, from the last to the first
    trained_in_layers: int
    buckets: list[FillingBucket]  # of its layers' matrices, those at which the rank may be fullest


@functools.lru_cache(maxsize=1024)
def stage_ranks(config: ModelConfig, pp: int, setting: Setting, bucket_limit: int) -> list[StageRank]:
    """One for each stage and each share of the attention heads. `bucket_limit` is in elements."""
    stages = []
    for tensor_rank in unlike_tensor_ranks(config, setting.tp):
        on = replace(setting, tensor_rank=tensor_rank)
        weights = stage_weights(config, on.tp, pp, on.seq_len, tensor_rank)
        for index, numbers in enumerate(stage_layers(config, pp, on.seq_len)):
            layers = [layer_activations(config, number, on) for number in numbers]
            before = [0, *itertools.accumulate(layer.kept for layer in layers)]
            deferred = [0, *itertools.accumulate(layer.deferred for layer in layers)]
            plain = [before[n] + max(layer.forward, layer.backward) for n, layer in enumerate(layers)]
            deferring = [
                before[n] + layer.backward_deferring + deferred[-1] - deferred[n + 1] for n, layer in enumerate(layers)
            ]
            trained = _matrix_sizes(config, on, numbers, trained_only=True)
            in_last_matrix = before[-2] + layers[-1].until_first_gradient if layers else 0
            at_each_matrix = [(size, plain[layer - numbers[0]]) for layer, size in trained]
            stage = StageRank(
                number=index,
                on=on,
                weights=weights[index],
                kept=before[-1],
                deferred=deferred[-1],
                in_layers=max(plain, default=0),
                in_layers_deferring=max(plain + deferring, default=0),
                masks=max((layer.mask for layer in layers), default=0),
                matrices=tuple(size for _, size in reversed(_matrix_sizes(config, on, range(1), trained_only=False))),
                trained_in_layers=sum(size for _, size in trained),
                buckets=_fullest_buckets(at_each_matrix, in_last_matrix, bucket_limit),
            )
            stages.append(stage)
    return stages


def _matrix_sizes(config: ModelConfig, on: Setting, layers: range, trained_only: bool) -> list[tuple[int, int]]:
    """The layer and the size of each of a rank's parameters in these layers, in their order of use.

    Projections with one input are one parameter.
    """
    sizes = Counter[tuple[int, str]]()
    fused = {Split.QUERY_ROWS: "qkv", Split.KV_ROWS: "qkv", Split.MLP_ROWS: "gate_up"}
    for name, spec in (config.parameters if trained_only else config.base_parameters).items():
        is_a_matrix = len(spec.shape) > 1 and (spec.trains or not trained_only)
        if isinstance(spec.layer, int) and spec.layer in layers and is_a_matrix:
            parameter = name if is_adapter(name) else fused.get(spec.split, name)
            sizes[spec.layer, parameter] += box_of(spec, config, on.tp, on.tensor_rank).size
    return sorted(((layer, size) for (layer, _), size in sizes.items()), key=lambda each: each[0])


def _fullest_buckets(matrices: list[tuple[int, float]], in_last_matrix: float, limit: int) -> list[FillingBucket]:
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
