"""A rank's columns of a gated MLP."""

from __future__ import annotations

from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.linear import ColumnLinear, RowLinear
from packtrain_models.layers.norm import RmsNorm
from packtrain_models.layers.passes import TilePass
from packtrain_models.parts.mlp import Mlp


class MlpLayer(nn.Module):
    """A gated MLP as a column-parallel and a row-parallel layer, with any norms around them."""

    def __init__(self, part: Mlp, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        inputs, output = part.linear_layers()
        self.gate_up = ColumnLinear(config, execution, inputs, part.before)
        self.down = RowLinear(config, execution, output, part.activation)
        self._after = RmsNorm(part.after, self, config, execution) if part.after else None

    def forward(self, x: Tensor, current: TilePass) -> Tensor:
        out = self.down(*self.gate_up(x))
        return self._after(out) if self._after else out
