"""What the ranks of each pipeline stage hold: their layers, weights, activations and gradient buckets."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from packtrain.layout.buckets import (
    FillingBucket,
    InExperts,
    around_the_experts,
    fullest_buckets,
    in_experts,
    open_in_tiles,
)
from packtrain.layout.ranks import Layout
from packtrain_models.architecture import LayerActivations, Setting
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import TensorSpec, is_deferrable, new_rows_name
from packtrain_models.placement import Position


@functools.lru_cache(maxsize=256)
def stage_layers(config: ModelConfig, stages: int, seq_len: int) -> list[range]:
    """Each pipeline stage's layers, so that the slowest stage is as fast as it can be.

    The last stage also pays for the output layer, and may be left with nothing else.
    """
    layers = zip(config.layer_weights, config.architecture.layers, strict=True)
    costs = [weights + seq_len * sum(work.columns for work in layer.attention) for weights, layer in layers]
    extra = [0] * (stages - 1) + [config.vocab_size * config.hidden_size]
    mean = sum(costs) / len(costs)
    counts = [1] * (stages - 1) + [0]
    for _ in range(len(costs) - sum(counts)):
        # On a tie the later stage wins: it holds fewer micro-batches at once.
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] * mean + extra[stage])] += 1
    bounds = [0, *itertools.accumulate(counts)]

    def slower_neighbour(stage: int, bound: int) -> int:
        """The cost of the slower of this stage and the one before, if this one began at `bound`."""
        return max(sum(costs[bounds[stage - 1] : bound]), sum(costs[bound : bounds[stage + 1]]) + extra[stage])

    # Where the layers differ in cost, neighbours pass them on for as long as that helps.
    has_moved = True
    while has_moved:
        has_moved = False
        for stage in range(1, stages):
            possible = range(bounds[stage - 1] + 1, bounds[stage + 1] + (stage == stages - 1))
            best = min((bounds[stage], *possible), key=functools.partial(slower_neighbour, stage))
            has_moved |= best != bounds[stage]
            bounds[stage] = best
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def stage_tensors(config: ModelConfig, stages: int, seq_len: int) -> list[list[str]]:
    """The names of each stage's tensors. The last stage has a copy of a tied embedding."""
    stage_of: dict[int | str, int] = {"input": 0, "output": stages - 1}
    for stage, layers in enumerate(stage_layers(config, stages, seq_len)):
        stage_of |= dict.fromkeys(layers, stage)
    held: list[list[str]] = [[] for _ in range(stages)]
    for name, spec in config.parameters.items():
        held[stage_of[spec.layer]].append(name)
    if stages > 1 and config.tie_word_embeddings:
        held[-1] += [name for name in (config.embedding, new_rows_name(config.embedding)) if name in config.parameters]
    return held


@functools.lru_cache(maxsize=256)
def unlike_tensor_ranks(config: ModelConfig, tp: int) -> list[int]:
    """The first rank of a group to have each share of the attention heads. It also has the most of all else."""
    shares: dict[Hashable, int] = {}
    for index in range(tp):
        shares.setdefault(tuple(layer.share_at(Position(tp, index)) for layer in config.architecture.layers), index)
    return list(shares.values())


@functools.lru_cache(maxsize=256)
def _sizes(config: ModelConfig, tensor: Position, expert: int) -> dict[str, int]:
    """The elements that this rank holds of each tensor. All that share the experts have room for as many."""
    return {
        name: spec.size_at({"tensor": tensor, "expert": Position(expert, 0)})
        for name, spec in config.parameters.items()
    }


class Held(NamedTuple):
    """Elements."""

    total: float = 0
    trained: float = 0
    slots: float = 0  # of the optimiser
    quantized: float = 0  # of the total
    quantized_bytes: float = 0  # that those take

    def bytes(self, width: int) -> float:
        """Of the weights that the model computes with."""
        return width * (self.total - self.quantized) + self.quantized_bytes


class StageWeights(NamedTuple):
    """On one rank of a pipeline stage."""

    dense: Held  # every replica has these
    experts: Held  # and these, unless several share them
    deferrable: int  # of the elements that train, those of the matrices whose gradients the schedule may put off

    @property
    def whole(self) -> Held:
        return Held(*map(sum, zip(self.dense, self.experts, strict=True)))

    def partition(self, layout: Layout) -> Held:
        """What ZeRO leaves the rank of them."""
        pairs = zip(self.dense, self.experts, strict=True)
        return Held(*(dense / layout.holders + experts / layout.expert_holders for dense, experts in pairs))

    def shared(self, layout: Layout) -> Held:
        """Those that some other rank has too."""
        return self.whole if layout.expert_holders > 1 else self.dense if layout.holders > 1 else Held()


def stage_weights(config: ModelConfig, layout: Layout, seq_len: int) -> list[StageWeights]:
    return _stage_weights(config, Position(layout.tensor, 0), layout.expert, layout.pipeline, seq_len)


@functools.lru_cache(maxsize=256)
def _stage_weights(config: ModelConfig, tensor: Position, expert: int, pp: int, seq_len: int) -> list[StageWeights]:
    sizes = _sizes(config, tensor, expert)

    def held(specs: list[tuple[int, TensorSpec]]) -> Held:
        counts = (
            (
                size,
                size * spec.trains,
                size * len(spec.slots),
                size * bool(spec.quantization),
                size * spec.bytes_per_value(0),
            )
            for size, spec in specs
        )
        return Held(*map(sum, zip(*counts, strict=True)))

    stages = []
    for names in stage_tensors(config, pp, seq_len):
        specs = {name: (sizes[name], config.parameters[name]) for name in names}
        dense, experts = (
            held([each for each in specs.values() if each[1].is_by_expert == kind]) for kind in (False, True)
        )
        deferrable = sum(size for name, (size, spec) in specs.items() if spec.trains and is_deferrable(name, spec))
        stages.append(StageWeights(dense, experts, deferrable))
    return stages


class Matrix(NamedTuple):
    elements: int  # of its parameter
    width: int  # the bytes of one
    is_by_expert: bool


def _matrix(config: ModelConfig, on: Setting, fused: Sequence[str]) -> Matrix:
    specs = [config.parameters[name] for name in fused]
    elements = sum(spec.elements_at(on.place) for spec in specs)
    return Matrix(elements, 1 if specs[0].quantization else on.width, specs[0].is_by_expert)


def _widened(config: ModelConfig, on: Setting, fused: Sequence[str]) -> float:
    specs = [config.parameters[name] for name in fused]
    if not any(spec.quantization for spec in specs):
        return 0
    one_at_a_time = specs[0].is_by_expert and not on.device.groups_experts
    size = sum(spec.size_at(on.place) for spec in specs) / (specs[0].shape_at(on.place)[0] if one_at_a_time else 1)
    return on.width * size


def _widenings(config: ModelConfig, on: Setting, fullest: Mapping[int, float]) -> dict[float, float]:
    """As `StageRank.widenings`. `fullest` has the most activations in each layer, with what the earlier ones keep."""
    peak = max(fullest.values(), default=0)
    layers = _activations(config, on)
    widenings: dict[float, float] = {}
    for number, in_layer in fullest.items():
        layer = layers[number]
        most = max(layer.forward, layer.backward)
        for fused in config.architecture.layers[number].matrices():
            if size := _widened(config, on, fused):
                below = peak - in_layer + max(most - layer.in_products.get(fused[0], most), 0)
                widenings[size] = min(below, widenings.get(size, below))
    return widenings


class StageRank(NamedTuple):
    """What does not depend on the batch, for one rank of a stage. Activations are bytes for each token."""

    number: int
    on: Setting
    weights: StageWeights
    angles: float
    kept: float
    offloaded: float  # in host memory
    deferred: float
    in_layers: float  # the most that a pass through the layers has at once, with what the earlier ones keep
    in_first_layers: float  # the same for its first two layers, beside which ZeRO-3 gathers what comes before them
    in_layers_deferring: float
    masks: float  # bytes, whatever the tokens
    matrices: tuple[Matrix, ...]  # a layer's own, from the last to the first
    # By the bytes of a four-bit matrix that is widened, how far the activations are below `in_layers` meanwhile.
    widenings: Mapping[float, float]
    trained_in_layers: int
    buckets: list[FillingBucket]  # of its layers' matrices, those at which the rank may be fullest
    open_buckets: list[FillingBucket]  # where a layer is computed in tiles, all of its buckets as one
    in_experts: list[InExperts]  # the same, for the layers whose experts train

    def widened(self, tokens: int) -> float:
        """The bytes that widened matrices add to the peak of a pass through the layers with so many tokens."""
        return max((0, *(size - tokens * below for size, below in self.widenings.items())))


@functools.lru_cache(maxsize=1024)
def stage_ranks(config: ModelConfig, pp: int, setting: Setting, bucket_limit: int) -> list[StageRank]:
    """One for each stage and each share of the attention heads. `bucket_limit` is in elements."""
    stages = []
    tp = setting.tensor.ranks
    for tensor_rank in unlike_tensor_ranks(config, tp):
        on = replace(setting, tensor=Position(tp, tensor_rank))
        weights = _stage_weights(config, on.tensor, on.expert.ranks, pp, on.seq_len)
        sizes = _sizes(config, on.tensor, on.expert.ranks)
        layer_sizes = [
            sum(sizes[name] for fused in layer.matrices() for name in fused) for layer in config.architecture.layers
        ]
        for index, numbers in enumerate(stage_layers(config, pp, on.seq_len)):
            layers = _activations(config, on)[numbers.start : numbers.stop]
            kept = [layer.kept for layer in layers]
            # With offload, the device has only the input of the layer before, which is on its way back.
            before = [0, *(kept if on.offloads else itertools.accumulate(kept))]
            deferred = [0, *itertools.accumulate(layer.deferred for layer in layers)]
            plain = [before[n] + max(layer.forward, layer.backward) for n, layer in enumerate(layers)]
            deferring = [
                before[n] + layer.backward_deferring + deferred[-1] - deferred[n + 1] for n, layer in enumerate(layers)
            ]
            trained, of_experts = (
                [
                    (layer, size)
                    for layer in numbers
                    for size in _trained_matrices(config, on.tensor, on.expert.ranks, kind)[layer]
                ]
                for kind in (False, True)
            )
            by_layer = {layer: (plain[n], deferring[n], before[n + 1]) for n, layer in enumerate(numbers)}
            matrices = config.architecture.layers[max(numbers, key=layer_sizes.__getitem__, default=-1)].matrices()
            in_last_matrix = before[-2] + layers[-1].until_first_gradient if layers else 0
            at_each_matrix = [(size, plain[layer - numbers[0]]) for layer, size in trained]
            stage = StageRank(
                number=index,
                on=on,
                weights=weights[index],
                angles=config.architecture.position_bytes(numbers) / on.tiles,
                kept=before[-1],
                offloaded=sum(kept) * on.offloads,
                deferred=deferred[-1],
                in_layers=max(plain, default=0),
                in_first_layers=max(plain[:2], default=0),
                in_layers_deferring=max(plain + deferring, default=0),
                masks=max((layer.mask for layer in layers), default=0),
                matrices=tuple(_matrix(config, on, fused) for fused in reversed(matrices)),
                widenings=_widenings(config, on, dict(zip(numbers, plain, strict=True))),
                trained_in_layers=sum(size for _, size in trained),
                buckets=fullest_buckets(at_each_matrix, in_last_matrix, bucket_limit),
                open_buckets=open_in_tiles(trained, by_layer, bucket_limit) if on.tiles > 1 else [],
                in_experts=in_experts(of_experts, around_the_experts(config, on, trained), by_layer, bucket_limit),
            )
            stages.append(stage)
    return stages


@functools.lru_cache(maxsize=256)
def _activations(config: ModelConfig, on: Setting) -> list[LayerActivations]:
    return (
        [
            block.activations(config.parameters, number > config.first_trained_layer, on)
            for number, block in enumerate(config.architecture.layers)
        ]
        if config.implementation == "native"
        else __import__(
            "packtrain_models.from_transformers.activations"
        ).from_transformers.activations.measured_activations(config.architecture.registered(), config, on)
    )


@functools.lru_cache(maxsize=256)
def _trained_matrices(config: ModelConfig, tensor: Position, expert: int, by_expert: bool) -> list[list[int]]:
    """For each layer, the size of each of a rank's matrices that train. Projections with one input are one matrix."""
    layers = config.architecture.layers
    first_of_fused = {name: fused[0] for layer in layers for fused in layer.matrices() for name in fused}
    sizes = _sizes(config, tensor, expert)
    matrices = [Counter[str]() for _ in layers]
    for name, spec in config.parameters.items():
        if isinstance(spec.layer, int) and len(spec.shape) > 1 and spec.trains and spec.is_by_expert == by_expert:
            matrices[spec.layer][first_of_fused.get(name, name)] += sizes[name]
    return [list(each.values()) for each in matrices]
