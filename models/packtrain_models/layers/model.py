"""What the engine needs of a model, whatever its family."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.output import Outputs, Score
from packtrain_models.layers.routers import Routers


class ModelShard(nn.Module, abc.ABC):
    """One rank's shard of one pipeline stage. Between stages, activations are [tokens, hidden]."""

    def __init__(self, config: ModelConfig, execution: Execution, layers: range) -> None:
        super().__init__()
        self.config = config
        self.execution = execution
        self.layers = layers
        # The table's buffers in fp32, which `take_buffers` puts to use. Every stage holds them all.
        self.stored_buffers = {
            name: torch.zeros(config.parameters[name].shape, dtype=torch.float32) for name in config.added_buffers
        }
        self.routers = Routers(config, self.stored_buffers, execution.context)

    def begin_pass(self, batch: TokenBatch) -> TokenBatch:
        if self.execution.offloader:
            self.execution.offloader.begin_pass()
        return self.routers.for_a_pass(batch)

    def take_buffers(self) -> None:
        """Call it once `stored_buffers` are filled."""

    def blocks_used_whole(self) -> Sequence[nn.Module]:
        """Modules that need all of the parameters within them from their start, and not each at its own module's."""
        return ()

    @abc.abstractmethod
    def forward(
        self,
        batch: TokenBatch,
        x: Tensor | None = None,
        scale: float = 1.0,
        score: Score = Outputs.summed_cross_entropy,
    ) -> Tensor:
        """On the last stage the `score`, else the next stage's `x`. Backward must start from `scale` times the loss."""

    @abc.abstractmethod
    def timed_layers(self) -> Mapping[nn.Module, int]:
        """Linear layers whose forward passes show this rank's own speed, each with the size of its weight."""
