"""A Transformer block: attention and then an MLP, each added to the residual stream."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from packtrain_models.architecture import AttentionWork, MemorySetting
from packtrain_models.parameters import TensorSpec
from packtrain_models.parts.sublayer import Sublayer
from packtrain_models.placement import AxisPosition

# The values that are read and written for each column, forward and backward.
_VALUES_FOR_A_NORM = 7
_VALUES_FOR_A_RESIDUAL = 4


class Block(NamedTuple):
    """Describes one Transformer block. `mixer` is the sublayer that mixes tokens, which is usually attention."""

    mixer: Sublayer
    mlp: Sublayer

    def tensors(self) -> dict[str, TensorSpec]:
        return {name: spec for sublayer in self for name, spec in sublayer.tensors().items()}

    @property
    def attention(self) -> Sequence[AttentionWork]:
        return [work for sublayer in self for work in sublayer.attention]

    def matrices(self) -> Sequence[Sequence[str]]:
        return [fused for sublayer in self for fused in sublayer.matrices()]

    def share_at(self, tensor: AxisPosition) -> Hashable:
        return tuple(sublayer.share_at(tensor) for sublayer in self)

    def elementwise_values(self, setting: MemorySetting) -> float:
        norms = sum(bool(sublayer.before) + bool(sublayer.after) for sublayer in self)
        columns = setting.between_layers(self.mlp.hidden_size) / setting.width
        outside_sublayers = columns * (norms * _VALUES_FOR_A_NORM + len(self) * _VALUES_FOR_A_RESIDUAL)
        return outside_sublayers + sum(sublayer.elementwise_values(setting) for sublayer in self)
