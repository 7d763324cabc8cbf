"""The interface of everything that initial weights can be read from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from packtrain_models.boxes import Box


class WeightSource(Protocol):
    """Supplies any part of any tensor of the parameter table."""

    def read(self, name: str, box: Box, out: Tensor) -> None:
        """Fill `out` with this box of the whole tensor of this name, without making the rest of that tensor."""


@dataclass(frozen=True)
class HeldWeights:
    """A source of whole tensors that are already in memory."""

    tensors: Mapping[str, Tensor]

    def read(self, name: str, box: Box, out: Tensor) -> None:
        matrix = Box.whole(tuple(self.tensors[name].shape))
        out.copy_(self.tensors[name].reshape(matrix.shape)[box.within(matrix)])
