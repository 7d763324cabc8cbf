"""The gated MLP, whose inner columns are divided among the ranks of a tensor-parallel group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from packtrain_models.architecture import MemorySetting
from packtrain_models.parameters import TensorSpec
from packtrain_models.parts.elementwise import Elementwise, Gate
from packtrain_models.parts.linear import column_tensors, row_tensors
from packtrain_models.parts.sublayer import Sublayer
from packtrain_models.placement import Units


@dataclass(frozen=True)
class Mlp(Sublayer):
    """Describes a dense gated MLP, with a gate, an up and a down projection."""

    inner_size: int
    _: KW_ONLY
    activation: Elementwise = field(default_factory=Gate)  # maps [tokens, 2 * inner] to [tokens, inner]
    bias: bool = False
    fused: bool = False  # the gate and the up projection are stored as one tensor
    takes_tiles = True

    @property
    def columns(self) -> Units:
        """Tensor parallelism divides these inner columns."""
        return Units(self.inner_size, aligned=True)

    @property
    def takes_leaves(self) -> bool:
        return not self.activation.tensors()  # autograd would add up the leaves' gradients of those, and round them

    def linear_layers(self) -> Sequence[Sequence[str]]:
        inputs = ["gate_up"] if self.fused else ["gate", "up"]
        return [f"{self.name}.{projection}_proj" for projection in inputs], [f"{self.name}.down_proj"]

    def own_tensors(self) -> dict[str, TensorSpec]:
        inputs, (output,) = self.linear_layers()
        tensors: dict[str, TensorSpec] = {}
        for module in inputs:
            tensors |= column_tensors(module, self.hidden_size, [self.columns] * (2 // len(inputs)), self.bias)
        return tensors | row_tensors(output, self.columns, self.hidden_size, self.bias) | self.activation.tensors()

    @property
    def tensor_limits(self) -> Mapping[str, int]:
        return {"intermediate_size": self.inner_size}

    def elementwise_values(self, setting: MemorySetting) -> float:
        return 8 * len(self.columns.held_at(setting.tensor))
