"""The modules that take the place of a Transformers model's linear layers, embeddings and output layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.linear import ColumnLinear
from packtrain_models.layers.vocabulary import VocabEmbedding


class Linear(nn.Module):
    """A replacement for `nn.Linear` that sums its weight's gradient in fp32, and applies any LoRA."""

    def __init__(self, config: ModelConfig, execution: Execution, name: str, original: nn.Module) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(original).items() if type(value) is int})  # its sizes
        self._dtype = execution.dtype
        self.product = ColumnLinear(config, execution, [name])

    @property
    def weight(self) -> Any:
        return self.product.leaves[0].stored.matrix()

    @property
    def bias(self) -> Any:
        return getattr(self.product, "bias", None)

    def forward(self, x: Tensor) -> Tensor:
        # A layer that Transformers would keep in fp32 is given that, and returns it.
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype)
        (out,) = self.product(rows)
        return out.unflatten(0, x.shape[:-1]).to(x.dtype)


class Embedding(nn.Embedding):
    """A replacement for `nn.Embedding` whose gradient goes straight to the rows that were looked up."""

    lookup: VocabEmbedding

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self.lookup.weight

    def forward(self, input: Tensor) -> Tensor:
        return self.lookup(input.flatten().long()).unflatten(0, input.shape)

    @classmethod
    def beneath(cls, original: type) -> type:
        """Return a class that runs the model's subclass of `nn.Embedding`, if it has one, on top of this class."""
        return cls if original is nn.Embedding else type(original.__name__, (original, cls), {})


class ReachedTheOutputLayer(Exception):
    """Ends the model's forward pass, and carries the hidden states that the output layer was given."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class OutputLayerExit:
    """A replacement for the output layer, which ends the model's forward pass before any logits are made."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.weight = torch.empty(0, dtype=dtype)  # models read its type and its device

    def __call__(self, hidden: Tensor) -> None:
        raise ReachedTheOutputLayer(hidden)


class ParameterHolder(nn.Module):
    """A module that only makes one parameter, since ZeRO-3 partitions a parameter when its module is complete."""

    def __init__(self, make: Callable[[], nn.Parameter]) -> None:
        super().__init__()
        self.parameter = make()


def set_plain_attribute(model: nn.Module, name: str, value: Any) -> None:
    """Replace a submodule or a buffer by a plain attribute, which torch does not know of."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    delattr(owner, attribute)
    vars(owner)[attribute] = value
