"""The interface between a sampler and the library that generates. This module imports no torch."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from packtrain.checkpoint.export import export_unties_embeddings
from packtrain.recipe.sampling import Sampler
from packtrain.sampling.jobs import Answer, Job
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import ParameterTable
from packtrain_models.stored.tensors import ReadRows

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SampledModel:
    """Describes the model that a sampler holds, apart from its weights."""

    config: ModelConfig
    precision: str
    seed: int  # of any initial weights that are random
    longest: int  # the most tokens of a prompt and its answer
    tokenizer_files: Mapping[str, bytes]  # as in an export; tokenizer.json is always among them
    settings: Sampler = field(default_factory=Sampler)

    @property
    def described(self) -> dict[str, Any]:
        """The content of the text model's config.json."""
        return self.config.to_hf() | ({"tie_word_embeddings": False} if export_unties_embeddings(self.config) else {})

    @property
    def tensors(self) -> ParameterTable:
        """The tensors of Transformers' model, by the names that they have in memory."""
        config = self.config
        untied = {config.architecture.output: config.parameters[config.embedding]}
        return config.base_parameters | (untied if export_unties_embeddings(config) else {})


class LoraPair(NamedTuple):
    """LoRA on one linear layer, which adds `x @ down.T @ up.T` to its output. The scale is already in `up`."""

    down: Tensor
    up: Tensor


class Engine(Protocol):
    """Generates with a model whose weights can be replaced. One thread makes all of the calls."""

    name: str
    keeps_apart: Collection[str]  # the linear layers whose LoRA it takes in `load_adapter`, and not merged

    def load_weights(self, read: ReadRows, changed: Collection[str]) -> None:
        """Replace at least the `changed` ones of `SampledModel.tensors`. `read` can give any of them."""

    def load_adapter(self, pairs: Mapping[str, LoraPair]) -> None:
        """Replace the LoRA of the layers in `keeps_apart`."""

    def generate(self, jobs: Sequence[Job]) -> list[list[Answer]]:
        """Return each job's answers."""

    def sleep(self) -> None:
        """Give the device's memory back until the next call. The weights wait in host memory."""

    def close(self) -> None: ...
