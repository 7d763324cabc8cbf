"""What takes the place of other ranks and of libraries' kernels while a rank's memory is measured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from packtrain_models.config import ModelConfig
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.dispatch import ExpertGroup
from packtrain_models.layers.fixed_order import FixedOrderGroup
from packtrain_models.layers.transfers import Wait
from packtrain_models.quantization import Quantization


class SilentTensorGroup(TensorGroup):
    """Sends nothing, but holds each collective's tensors until it is waited for."""

    def _start(self, collective: Callable[..., Wait], *tensors: Tensor) -> Wait:
        return list(tensors).clear


class SilentFixedOrderGroup(SilentTensorGroup, FixedOrderGroup):
    """Exact mode's group, sending nothing."""


class SilentExpertGroup(ExpertGroup):
    """Sends nothing, and assumes how many tokens each rank would get."""

    agree_on_sizes = ExpertGroup.assumed_sizes

    def start_exchange(self, rows: Tensor, outgoing: list[int], incoming: list[int]) -> Callable[[], Tensor]:
        under_way = [(rows.new_empty(sum(incoming), *rows.shape[1:]), rows)]
        return lambda: under_way.pop()[0]


@dataclass(frozen=True)
class _SizesOf:
    """A `Quantization` with the sizes of another, which needs none of its libraries."""

    real: Quantization

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def dequantize(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return scales.new_empty(len(scales), self.real.block_size, dtype=dtype)


def without_dequantizing_kernels(config: ModelConfig) -> ModelConfig:
    if not config.quantization:
        return config
    stand_in: Any = _SizesOf(config.quantization)
    quantized = {name: spec for name, spec in config.parameters.items() if spec.quantization}
    return config.with_changes({name: replace(spec, quantization=stand_in) for name, spec in quantized.items()})


class _KeepsItsInputs(torch.autograd.Function):
    """A kernel whose result has the shape of its first input. Its workspace is not known."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return inputs[0].new_empty(inputs[0].shape)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
    return _KeepsItsInputs.apply(v, q, k, g, *([] if beta is None else [beta])), None


RECURRENT_KERNELS = SimpleNamespace(
    convolve=lambda x, weight, **_: (_KeepsItsInputs.apply(x, weight),), delta_rule=_scan, kda=_scan, gla=_scan
)
