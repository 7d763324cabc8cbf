"""What a run keeps in the memory of its nodes, beside the devices' own."""

from __future__ import annotations

from dataclasses import dataclass

from packtrain.layout.ranks import Layout
from packtrain.layout.stages import stage_weights
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ParameterTable

SNAPSHOT_SHARE = 0.5  # of the memory that a node has free, the most that snapshots may take
_RANK_PROCESS = 3 << 30  # a GPU rank's own process, with CUDA's libraries loaded; assumed, not measured


@dataclass(frozen=True)
class HostMemory:
    """Bytes on the fullest node."""

    processes: int
    offload: int
    snapshots: int  # two slots for each of its ranks and, with several nodes, as much again for another node's

    @property
    def required(self) -> int:
        """Without this the run cannot start. Without room for snapshots, it recovers from checkpoints."""
        return self.processes + self.offload

    @property
    def with_snapshots(self) -> int:
        return self.required + int(self.snapshots / SNAPSHOT_SHARE)


def offloaded_bytes(table: ParameterTable) -> int:
    """Over all ranks: each trained value's master weight, gradient and optimiser slots, in fp32."""
    return sum(4 * spec.size * (2 + len(spec.slots)) for spec in table.values() if spec.trains)


def host_memory(recipe: Recipe, config: ModelConfig, layout: Layout, ranks: int) -> HostMemory:
    """For a node with this many GPU ranks, which are those of consecutive pipeline stages."""
    stages = [each.partition(layout) for each in stage_weights(config, layout, recipe.data.seq_len)]

    def on_fullest_node(values_by_stage: list[float]) -> int:
        by_group = [values for values in values_by_stage for _ in range(layout.expert)]
        rounds, rest = divmod(max(ranks // layout.tensor, 1), len(by_group))
        further = max(sum((2 * by_group)[first : first + rest]) for first in range(len(by_group)))
        return int(4 * layout.tensor * (rounds * sum(by_group) + further))

    state = on_fullest_node([stage.trained + stage.slots for stage in stages])
    offload = on_fullest_node([2 * stage.trained + stage.slots for stage in stages]) if recipe.memory.offload else 0
    return HostMemory(ranks * _RANK_PROCESS, offload, state * (2 if layout.world_size <= ranks else 4))
