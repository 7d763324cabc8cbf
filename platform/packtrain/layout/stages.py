"""What the ranks of each pipeline stage hold: their layers and their weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from packtrain.layout.ranks import Layout
from packtrain_models.architecture import MemorySetting
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import TensorSpec, is_deferrable, new_rows_name
from packtrain_models.placement import AxisPosition, HolderAxes


@functools.lru_cache(maxsize=256)
def stage_layers(config: ModelConfig, stages: int, seq_len: int) -> list[range]:
    """Return each pipeline stage's layers, chosen so that the slowest stage is as fast as it can be.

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
        """Return the cost of the slower of this stage and the one before, if this one began at `bound`."""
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
    """Return the names of each stage's tensors. The last stage has a copy of a tied embedding."""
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
def distinct_tensor_ranks(config: ModelConfig, tp: int) -> list[int]:
    """Return the first rank of a tensor-parallel group with each distinct share of the attention heads.

    Among the ranks with that share, the first also has the most of everything else.
    """
    shares: dict[Hashable, int] = {}
    for index in range(tp):
        shares.setdefault(tuple(layer.share_at(AxisPosition(tp, index)) for layer in config.architecture.layers), index)
    return list(shares.values())


@functools.lru_cache(maxsize=256)
def _sizes(config: ModelConfig, tensor: AxisPosition, expert: int) -> dict[str, int]:
    """Return the elements that this rank holds of each tensor. All expert-parallel ranks have room for as many."""
    return {
        name: spec.size_at({"tensor": tensor, "expert": AxisPosition(expert, 0)})
        for name, spec in config.parameters.items()
    }


class WeightCounts(NamedTuple):
    """Counts the elements of the weights that a rank holds."""

    total: float = 0
    trained: float = 0
    slots: float = 0  # the elements of the optimiser's slots
    quantized: float = 0  # how many of `total` are quantised
    quantized_bytes: float = 0  # the bytes that the quantised elements take

    def bytes(self, width: int) -> float:
        """Return the bytes of the working weights, where an unquantised element takes `width`."""
        return width * (self.total - self.quantized) + self.quantized_bytes


class StageWeights(NamedTuple):
    """Counts the weights on one rank of a pipeline stage."""

    dense: WeightCounts  # every replica has these
    experts: WeightCounts  # expert parallelism divides these among several replicas
    deferrable: int  # of the elements that train, those of the matrices whose gradients the schedule may put off

    @property
    def whole(self) -> WeightCounts:
        """This counts the dense weights and the experts together."""
        return WeightCounts(*map(sum, zip(self.dense, self.experts, strict=True)))

    def partition(self, layout: Layout) -> WeightCounts:
        """Count the rank's ZeRO partition of the weights."""
        pairs = zip(self.dense, self.experts, strict=True)
        return WeightCounts(*(dense / layout.holders + experts / layout.expert_holders for dense, experts in pairs))

    def shared(self, layout: Layout) -> WeightCounts:
        """Count the weights that some other rank holds too, and whose gradients must therefore be summed."""
        return self.whole if layout.expert_holders > 1 else self.dense if layout.holders > 1 else WeightCounts()


def stage_weights(config: ModelConfig, layout: Layout, seq_len: int) -> list[StageWeights]:
    """Count the weights of the first tensor-parallel rank of each pipeline stage."""
    return _stage_weights(config, AxisPosition(layout.tensor, 0), layout.expert, layout.pipeline, seq_len)


@functools.lru_cache(maxsize=4096)
def _stage_weights(config: ModelConfig, tensor: AxisPosition, expert: int, pp: int, seq_len: int) -> list[StageWeights]:
    sizes = _sizes(config, tensor, expert)

    def held(specs: list[tuple[int, TensorSpec]]) -> WeightCounts:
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
        return WeightCounts(*map(sum, zip(*counts, strict=True)))

    stages = []
    for names in stage_tensors(config, pp, seq_len):
        specs = {name: (sizes[name], config.parameters[name]) for name in names}
        dense, experts = (
            held([(size, spec) for size, spec in specs.values() if spec.is_by_expert == by_expert])
            for by_expert in (False, True)
        )
        deferrable = sum(size for name, (size, spec) in specs.items() if spec.trains and is_deferrable(name, spec))
        stages.append(StageWeights(dense, experts, deferrable))
    return stages


class Matrix(NamedTuple):
    """Describes one parameter of a layer, which ZeRO-3 gathers as a whole."""

    elements: int
    width: int  # the bytes of one element
    holder_axes: HolderAxes


class StageRank(NamedTuple):
    """Describes one rank of a pipeline stage, as far as that does not depend on the batch."""

    number: int  # the stage's number
    setting: MemorySetting
    layers: range
    weights: StageWeights
    matrices: tuple[Matrix, ...]  # of its largest layer, from the last to the first


@functools.lru_cache(maxsize=1024)
def stage_ranks(config: ModelConfig, stages: int, first_rank: MemorySetting) -> list[StageRank]:
    """Return a rank for each stage and each share of the attention heads."""
    ranks = []
    for tensor_rank in distinct_tensor_ranks(config, first_rank.tensor.ranks):
        setting = replace(first_rank, tensor=AxisPosition(first_rank.tensor.ranks, tensor_rank))
        weights = _stage_weights(config, setting.tensor, setting.expert.ranks, stages, setting.seq_len)
        by_layer = _matrices(config, setting.tensor, setting.expert, setting.width)
        for number, layers in enumerate(stage_layers(config, stages, setting.seq_len)):
            largest = max((by_layer[layer] for layer in layers), key=bytes_of_matrices, default=())
            ranks.append(StageRank(number, setting, layers, weights[number], largest))
    return ranks


@functools.lru_cache(maxsize=256)
def _matrices(config: ModelConfig, tensor: AxisPosition, expert: AxisPosition, width: int) -> list[tuple[Matrix, ...]]:
    def matrix(fused: Sequence[str]) -> Matrix:
        specs = [config.parameters[name] for name in fused]
        elements = sum(spec.elements_at({"tensor": tensor, "expert": expert}) for spec in specs)
        return Matrix(elements, 1 if specs[0].quantization else width, specs[0].placement.holder_axes)

    return [tuple(map(matrix, reversed(layer.matrices()))) for layer in config.architecture.layers]


def bytes_of_matrices(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.elements * matrix.width for matrix in matrices)
