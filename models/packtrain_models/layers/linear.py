"""Column- and row-parallel linear layers, with any LoRA beside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.projections import Column, LowRank, Projection, Row
from packtrain_models.layers.weight import StackedWeight, TransposedWeight, Weight, register_stacked, stacked
from packtrain_models.parameters import lora_names
from packtrain_models.parts.elementwise import Elementwise
from packtrain_models.parts.linear import LinearUse


class Operation(Protocol):
    """What an element-wise part builds."""

    def __call__(self, x: Tensor, /) -> Tensor: ...

    def values(self, x: Tensor, /) -> Tensor:
        """The same result outside autograd, for a backward pass that did not keep it."""


class _Linear(nn.Module):
    """Projections fused by rows, of which this rank holds a part. `before` is applied to their input first.

    Every parameter belongs to this module itself, so that ZeRO-3 gathers them together.
    """

    _function: ClassVar[Any]

    def __init__(
        self,
        config: ModelConfig,
        execution: Execution,
        modules: Sequence[str],
        before: Elementwise | None = None,
        communicates: bool = True,
    ) -> None:
        """Unless it `communicates`, its caller gathers the tokens and sums the ranks' terms."""
        super().__init__()
        self._group = execution.group if communicates else TensorGroup()
        self._lora_scale = config.lora_scale
        self._use = LinearUse.of(config.parameters, modules, execution.recompute)
        weights = [f"{module}.weight" for module in modules]
        self.weight_size = sum(config.parameters[name].size_at(execution.place) for name in weights)
        is_transposed = config.architecture.projections.get(modules[0], False)
        self._weight: Weight = (TransposedWeight if is_transposed else StackedWeight)(self, config, execution, weights)
        biases = [f"{module}.bias" for module in modules if f"{module}.bias" in config.parameters]
        self._biases = register_stacked(self, "bias", config, execution, biases)
        self._pairs: list[tuple[Tensor, Tensor | None, slice, float]] = []
        start = 0
        for number, module in enumerate(modules):
            rows = config.parameters[f"{module}.weight"].shape_at(execution.place)[is_transposed]
            name_a, name_b = lora_names(module)
            if name_a in config.parameters:
                (a,) = register_stacked(self, f"a{number}", config, execution, [name_a])
                b = register_stacked(self, f"b{number}", config, execution, [name_b])
                factor = config.scale_of(module) / self._lora_scale
                self._pairs.append((a, b[0] if b else None, slice(start, start + rows), factor))
            start += rows
        self._before = before.build(self, config, execution) if before else None

    def matrix(self) -> Tensor:
        return self._weight.matrix()

    def forward(self, source: Tensor) -> Tensor:
        x = self._before(source) if self._before else source
        remake = self._before.values if self._before and not self._use.keeps_input else None
        pairs = [LowRank(a, a.new_empty(0, len(a)) if b is None else b, at, factor) for a, b, at, factor in self._pairs]
        layer = Projection(self._weight, pairs, self._lora_scale, self._group, remake, self._use.reads_input)
        # A rank with no rows of the one tensor that trains must still join the backward pass's collectives.
        joins = [x.new_empty(0).requires_grad_()] if self._use.trains and not x.requires_grad else []
        out = self._function.apply(x, (source if remake else x).detach(), layer, *layer.parameters, *joins)
        return out + stacked(self._biases) if self._biases else out


class ColumnLinear(_Linear):
    """From the activations between layers to this rank's share of the outputs, for every token."""

    _function = Column


class RowLinear(_Linear):
    """From this rank's share of the inputs back to the activations between layers."""

    _function = Row
