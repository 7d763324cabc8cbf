"""What a run keeps in the memory of its nodes, beside the devices' own."""

from __future__ import annotations

import math
from dataclasses import dataclass

from packtrain.layout.activations import setting_of
from packtrain.layout.ranks import Layout, accumulation
from packtrain.layout.stages import stage_layers, stage_weights
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ParameterTable

SNAPSHOT_SHARE = 0.5  # of the memory that a node has free, the most that snapshots may take
SPARE_ROOM = 1.03  # in a buffer for offloaded activations, since context-parallel ranks get slightly uneven shares
_RANK_PROCESS = 3 << 30  # a GPU rank's own process, with CUDA's libraries loaded; assumed, not measured


@dataclass(frozen=True)
class HostMemory:
    """Holds the bytes of host memory that a run takes on its fullest node."""

    processes: int
    offload: int  # the master weights, gradients and optimiser slots that are offloaded
    snapshots: int  # two buffers for each of its ranks and, with several nodes, as much again for another node's
    activations: int = 0  # the activations that are offloaded

    @property
    def required(self) -> int:
        """The run cannot start without this many bytes. Without room for snapshots, it recovers from checkpoints."""
        return self.processes + self.offload + self.activations

    @property
    def with_snapshots(self) -> int:
        """A node needs this many bytes for the run to take snapshots too."""
        return self.required + int(self.snapshots / SNAPSHOT_SHARE)


def offloaded_bytes(table: ParameterTable) -> int:
    """Return the bytes, over all ranks, of each trained value's fp32 master weight, gradient and optimiser slots."""
    whole_slot_values = sum(math.prod(shape) for spec in table.values() for _, shape in spec.whole_slots or ())
    return 4 * whole_slot_values + sum(4 * spec.size * (2 + len(spec.slots)) for spec in table.values() if spec.trains)


def offloaded_activations(recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, width: int) -> list[float]:
    """Return the bytes that a GPU rank of each pipeline stage offloads.

    They are the input of every layer, for each micro-batch that the stage has begun.
    """
    if not recipe.memory.offload_activations:
        return [0] * layout.pipeline
    setting = setting_of(recipe, layout, "cuda", width, None)
    micro_batches = accumulation(recipe.batch.global_size, layout.data, micro)
    by_stage = {
        stage: setting.between_layers(config.hidden_size) * sum(layer >= config.first_trained_layer for layer in layers)
        for stage, layers in enumerate(stage_layers(config, layout.pipeline, setting.seq_len))
    }
    tokens = micro * setting.local_length * SPARE_ROOM ** (layout.context > 1)
    return [size * tokens * min(layout.pipeline - stage, micro_batches) for stage, size in by_stage.items()]


def host_memory(recipe: Recipe, config: ModelConfig, layout: Layout, ranks: int, micro: int, width: int) -> HostMemory:
    """Estimate the host memory of a node with `ranks` GPU ranks, which belong to consecutive pipeline stages."""
    stages = [weights.partition(layout) for weights in stage_weights(config, layout, recipe.data.seq_len)]

    def on_fullest_node(values_by_stage: list[float]) -> int:
        by_group = [values for values in values_by_stage for _ in range(layout.expert * layout.context)]
        rounds, rest = divmod(max(ranks // layout.tensor, 1), len(by_group))
        further = max(sum((2 * by_group)[first : first + rest]) for first in range(len(by_group)))
        return int(layout.tensor * (rounds * sum(by_group) + further))

    state = 4 * on_fullest_node([stage.trained + stage.slots for stage in stages])
    offload = 4 * on_fullest_node([2 * stage.trained + stage.slots for stage in stages]) if recipe.memory.offload else 0
    activations = on_fullest_node(offloaded_activations(recipe, config, layout, micro, width))
    return HostMemory(ranks * _RANK_PROCESS, offload, state * (2 if layout.world_size <= ranks else 4), activations)
