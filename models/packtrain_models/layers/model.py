"""What the engine needs of a model, whatever its family."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.output import Outputs, ScoreOutputs
from packtrain_models.layers.output_layer import OutputLayer
from packtrain_models.layers.passes import TilePass
from packtrain_models.layers.routers import Routers


class StagePart(NamedTuple):
    """Names the part of a model that one pipeline stage holds."""

    layers: Sequence[int]  # their numbers. The memory estimate builds a stage of some layers that stand for all.
    has_embedding: bool = True
    has_output: bool = True


class ModelShard(nn.Module, abc.ABC):
    """One rank's shard of one pipeline stage. Between stages, activations are [tokens, hidden]."""

    output: OutputLayer | None  # on the last stage
    tower: nn.Module | None  # on the first stage of a model that reads images
    # Where a pass loops over the tokens or over chunks of them, the most that the memory estimate should give it.
    most_tokens_to_measure: int | None = None

    def __init__(self, config: ModelConfig, execution: Execution, stage: StagePart) -> None:
        super().__init__()
        self.config = config
        self.execution = execution
        self.layers = stage.layers
        # The table's buffers in fp32, which `take_buffers` puts to use. Every stage holds them all.
        of_the_tower = [name for name, spec in config.vision.table.items() if spec.buffer] if config.vision else []
        self.stored_buffers = {
            name: torch.zeros(config.parameters[name].shape, dtype=torch.float32)
            for name in (*config.added_buffers, *of_the_tower)
        }
        self.register_module("tower", None)  # it comes first among the parameters, as its gradients come last
        self.routers = Routers(config, self.stored_buffers, execution.context_group)

    def forward(
        self,
        batch: TokenBatch,
        x: Tensor | None = None,
        scale: float = 1.0,
        score: ScoreOutputs = Outputs.summed_cross_entropy,
    ) -> Tensor:
        """Return the result of `score` on the last stage, and otherwise the next stage's `x`.

        The backward pass must start from `scale` times the loss.
        """
        x = self.hidden_states(batch, x)
        return x if self.output is None else self.output(x, batch, score, scale)

    @abc.abstractmethod
    def hidden_states(self, batch: TokenBatch, x: Tensor | None = None) -> Tensor:
        """Run the stage up to the output layer. `x` comes from the stage before, if there is one."""

    def begin_pass(self, batch: TokenBatch) -> list[TilePass]:
        """Start a forward pass, and return its state for each of the batch's tiles."""
        if self.execution.offloader:
            self.execution.offloader.begin_pass()
        routings = self.routers.begin_pass(batch.tiles)
        return [TilePass(*each, self.config.vision) for each in zip(batch.tiles, routings, strict=True)]

    def image_features(self, batch: TokenBatch) -> Tensor | None:
        """Run the vision tower, if this stage has one. Call this before the embeddings."""
        return self.tower(batch.images) if self.tower is not None and batch.images else None

    def take_buffers(self) -> None:
        """Put `stored_buffers` to use. The engine calls this once it has filled them."""

    @abc.abstractmethod
    def layer_modules(self) -> Sequence[nn.Module]:
        """Return the module of each of `layers`."""

    def blocks_used_whole(self) -> Sequence[nn.Module]:
        """Return the modules whose parameters ZeRO-3 must gather all at once, and not submodule by submodule."""
        return ()

    def modules_used_whole(self) -> Sequence[nn.Module]:
        """Return `blocks_used_whole` and any vision tower, whose modules are called once for each image, or never."""
        return [*self.blocks_used_whole(), *([] if self.tower is None else [self.tower])]

    @abc.abstractmethod
    def timed_layers(self) -> Mapping[nn.Module, int]:
        """Return the linear layers whose forward passes show this rank's own speed, each with its weight's size."""
