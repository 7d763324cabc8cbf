"""Who holds what: ranks, rank groups, replicas, and their rows of the global batch."""

from __future__ import annotations

from dataclasses import dataclass

from packtrain.errors import InputError
from packtrain.recipe.sections import Parallel
from packtrain_models.config import ModelConfig
from packtrain_models.sharding import even_split

AXES = ("tensor", "pipeline", "data")


@dataclass(frozen=True)
class Layout:
    """Ranks count through a group first, then through a replica's stages, then through the replicas."""

    tp: int
    pp: int
    dp: int

    def __str__(self) -> str:
        return f"TP{self.tp} x PP{self.pp} x DP{self.dp}"

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def groups(self) -> int:
        return self.pp * self.dp

    def rank(self, replica: int, stage: int, tensor_rank: int) -> int:
        return (replica * self.pp + stage) * self.tp + tensor_rank

    def groups_along(self, axis: str) -> list[list[int]]:
        """All sets of ranks that differ along this axis only."""
        size, stride = {"tensor": (self.tp, 1), "pipeline": (self.pp, self.tp), "data": (self.dp, self.tp * self.pp)}[
            axis
        ]
        firsts = (rank for rank in range(self.world_size) if rank // stride % size == 0)
        return [list(range(first, first + size * stride, stride)) for first in firsts]


def accumulation(global_size: int, replicas: int, micro_size: int) -> int:
    """Micro-batches in an iteration on the busiest replica."""
    return -(-len(even_split(global_size, replicas, 0)) // micro_size)


def micro_batches(global_size: int, replicas: int, replica: int, micro_size: int) -> list[range]:
    """The replica's rows of the global batch. Every replica gets as many micro-batches; the last may be empty."""
    rows = even_split(global_size, replicas, replica)
    count = accumulation(global_size, replicas, micro_size)
    return [rows[index * micro_size : (index + 1) * micro_size] for index in range(count)]


def dealt_micro_batches(global_size: int, replicas: int, replica: int, micro_size: int) -> list[range]:
    """As `micro_batches`, but the batch is cut first, so that its micro-batches are the same at any replica count."""
    count = -(-global_size // micro_size)
    own = [range(global_size)[n * micro_size : (n + 1) * micro_size] for n in even_split(count, replicas, replica)]
    return own + [range(0)] * (accumulation(global_size, replicas, micro_size) - len(own))


def describe_batch(global_size: int, replicas: int, micro_size: int) -> str:
    steps = accumulation(global_size, replicas, micro_size)
    text = f"global batch {global_size} = micro {micro_size} x accumulation {steps} x replicas {replicas}"
    spare = micro_size * steps * replicas - global_size
    return f"{text}, less {spare} left empty" if spare else text


def check_layout(parallel: Parallel, config: ModelConfig) -> None:
    for key in ("num_attention_heads", "intermediate_size", "vocab_size"):
        if parallel.tensor > (size := getattr(config, key)):
            raise InputError(
                f"parallel.tensor is {parallel.tensor} but the model's {key} is {size}; use {size} or less"
            )
    if parallel.pipeline > (layers := config.num_hidden_layers):
        raise InputError(f"parallel.pipeline is {parallel.pipeline} but the model has {layers} layers; use {layers}")
