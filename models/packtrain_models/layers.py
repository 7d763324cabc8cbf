"""Column-, row- and vocabulary-parallel layers. Each parameter is created empty, with its Sharding."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.collectives import TensorGroup
from packtrain_models.config import ModelConfig
from packtrain_models.deferral import Deferral
from packtrain_models.kernels import Kernels, RmsNorm, SwiGlu
from packtrain_models.parameters import EMBEDDING, NEW_ROWS, Split, lora_names
from packtrain_models.projections import Column, LowRank, Projection, Row
from packtrain_models.sharding import Sharding, Slice, box_of
from packtrain_models.vocabulary import Lookup, Table


@dataclass(frozen=True)
class Execution:
    """How a rank computes. None of it changes the result."""

    group: TensorGroup = field(default_factory=TensorGroup)
    kernels: Kernels = field(default_factory=Kernels)
    dtype: torch.dtype = torch.float32
    recompute: str = "none"  # selective: norm and SwiGLU outputs; full: whole layers
    deferral: Deferral = field(default_factory=Deferral)

    def parameter(self, config: ModelConfig, *names: str, mirror: bool = False) -> nn.Parameter:
        """Empty, for this rank's part of these tensors of the parameter table, stacked by rows."""
        specs, group = [config.parameters[name] for name in names], self.group
        spec = specs[0]
        boxes = [box_of(each, config, group.size, group.rank) for each in specs]
        rows = sum(box.shape[0] for box in boxes)
        shape = (rows, boxes[0].shape[1]) if len(spec.shape) > 1 else (rows,)
        partial = dict.fromkeys((Split.WHOLE_FOR_HEADS, Split.WHOLE_FOR_VOCABULARY), group.size > 1)
        partial[Split.WHOLE_BETWEEN_LAYERS] = group.sequence
        parameter = nn.Parameter(torch.empty(shape, dtype=self.dtype), requires_grad=spec.trains)
        slices = tuple(map(Slice, names, boxes))
        vars(parameter)["sharding"] = Sharding(slices, spec, mirror, partial.get(spec.split, False))
        return parameter

    def rows(self, config: ModelConfig, name: str) -> int:
        """That this rank holds of a tensor."""
        return box_of(config.parameters[name], config, self.group.size, self.group.rank).shape[0]

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return RmsNorm.apply(x, weight, eps, self.kernels)


def sharding_of(parameter: Tensor) -> Sharding:
    return vars(parameter)["sharding"]


def _tensors_of(projections: Sequence[str]) -> list[str]:
    return [tensor for name in projections for tensor in (f"{name}.weight", *lora_names(name))]


def _trains(config: ModelConfig, name: str) -> bool:
    return name in config.parameters and config.parameters[name].trains


class _Linear(nn.Module):
    """Projections fused by rows, of which this rank holds a part, and the LoRA matrices of those that have them.

    Every parameter belongs to this module itself, so that ZeRO-3 gathers them together.
    """

    def __init__(self, config: ModelConfig, execution: Execution, projections: Sequence[str]) -> None:
        super().__init__()
        self.execution, self._scale = execution, config.lora_scale
        self._weights = self._register(config, "weight", [f"{name}.weight" for name in projections])
        biases = [f"{name}.bias" for name in projections if f"{name}.bias" in config.parameters]
        self._biases = self._register(config, "bias", biases)
        # From the table, so that every rank of the group decides alike.
        trained = {name for name in (*biases, *_tensors_of(projections)) if _trains(config, name)}
        self._trains, self._needs_its_input = bool(trained), any(not n.endswith(("bias", "B.weight")) for n in trained)
        # An input is not worth keeping for the small gradient of a LoRA matrix alone.
        self._recomputes = execution.recompute == "selective" or not any(f"{n}.weight" in trained for n in projections)
        self._pairs: list[tuple[str, str, slice]] = []
        start = 0
        for number, name in enumerate(projections):
            rows, (name_a, name_b) = execution.rows(config, f"{name}.weight"), lora_names(name)
            if name_a in config.parameters:
                self.register_parameter(f"a{number}", execution.parameter(config, name_a))
                has_b = self._register(config, f"b{number}", [name_b])
                self._pairs.append((f"a{number}", has_b[0] if has_b else "", slice(start, start + rows)))
            start += rows

    def _register(self, config: ModelConfig, attribute: str, names: Sequence[str]) -> list[str]:
        """One parameter for each run of tensors that all train or are all frozen. A rank may have no rows of a run."""
        runs = [list(run) for _, run in itertools.groupby(names, lambda name: config.parameters[name].trains)]
        held = [run for run in runs if any(self.execution.rows(config, name) for name in run)]
        attributes = [f"{attribute}_{number}" if number else attribute for number in range(len(held))]
        for each, run in zip(attributes, held, strict=True):
            self.register_parameter(each, self.execution.parameter(config, *run))
        return attributes

    @property
    def weight_size(self) -> int:
        return sum(sharding_of(getattr(self, each)).size for each in self._weights)

    def _project(self, function: Any, x: Tensor, source: Tensor, remake: Callable[[Tensor], Tensor] | None) -> Tensor:
        """`remake` computes `x` from `source`. Without it, `source` is `x`."""
        if not self._recomputes:
            source, remake = x, None
        pairs = []
        for name_a, name_b, columns in self._pairs:
            a = getattr(self, name_a)
            pairs.append(LowRank(a, getattr(self, name_b) if name_b else a.new_empty(0, len(a)), columns))
        weights = [getattr(self, each) for each in self._weights]
        group, deferral = self.execution.group, self.execution.deferral
        layer = Projection(weights, pairs, self._scale, group, deferral, remake, self._needs_its_input)
        # A rank with no rows of the one tensor that trains must still join the backward pass's collectives.
        joins = [x.new_empty(0).requires_grad_()] if self._trains and not x.requires_grad else []
        out = function.apply(x, source.detach(), layer, *layer.parameters, *joins)
        biases = [getattr(self, each) for each in self._biases]
        return out + (biases[0] if len(biases) == 1 else torch.cat(biases)) if biases else out


class ColumnLinear(_Linear):
    """RMSNorm, then several projections fused into one, of which this rank computes some rows."""

    def __init__(self, config: ModelConfig, execution: Execution, norm: str, projections: Sequence[str]) -> None:
        super().__init__(config, execution, projections)
        self.norm, self.eps = execution.parameter(config, f"{norm}.weight"), config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return self._project(Column, self.execution.norm(x, self.norm, self.eps), x, self._norm_again)

    def _norm_again(self, x: Tensor) -> Tensor:
        return self.execution.kernels.norm(x, self.norm, self.eps)


class RowLinear(_Linear):
    """A projection back to the hidden size, from the input columns that this rank has. `gated`: SwiGLU first."""

    def __init__(self, config: ModelConfig, execution: Execution, name: str, gated: bool) -> None:
        super().__init__(config, execution, [name])
        self.gated = gated

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.execution.kernels
        if self.gated:
            return self._project(Row, SwiGlu.apply(x, kernels), x, kernels.swiglu)
        return self._project(Row, x, x, None)


class VocabLayer(nn.Module):
    """Holds this rank's rows of a table over the vocabulary."""

    def hold(
        self, config: ModelConfig, execution: Execution, name: str, tied: VocabLayer | None = None, mirror: bool = False
    ) -> None:
        """`tied` has the same table on this rank; a `mirror` is a second copy of one on another pipeline stage."""
        self.weight: nn.Parameter = tied.weight if tied else execution.parameter(config, name, mirror=mirror)
        self.new_rows: nn.Parameter | None = None
        box, self._own_new_rows = sharding_of(self.weight).slices[0].box, tuple[tuple[int, int], ...]()
        if NEW_ROWS[name] in config.parameters:
            self.new_rows = tied.new_rows if tied else execution.parameter(config, NEW_ROWS[name], mirror=mirror)
            rows = enumerate(config.new_tokens)
            self._own_new_rows = tuple((new, token - box.top) for new, token in rows if box.top <= token < box.bottom)

    @property
    def table(self) -> Table:
        return Table(self.weight, sharding_of(self.weight).slices[0].box.top, self.new_rows, self._own_new_rows)


class VocabEmbedding(VocabLayer):
    def __init__(self, config: ModelConfig, execution: Execution) -> None:
        super().__init__()
        self.execution, self.pad = execution, config.pad_token_id
        self.hold(config, execution, EMBEDDING)

    def forward(self, tokens: Tensor) -> Tensor:
        return Lookup.apply(tokens, self.table, self.pad, self.execution.group, *self.table.parameters)
