"""Stand-ins for the GPU kernels that cannot run on fake tensors. Each keeps and makes what its kernel does."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain.tools.plan.trace.device_work import DeviceWork, distinct_bytes
from packtrain.tools.plan.trace.observer import Observer
from packtrain_models.config import ModelConfig
from packtrain_models.devices.cuda import capped_attention, experts
from packtrain_models.placement import even_split

_MASK_ALIGNMENT = 8  # elements


def install(config: ModelConfig, observer: Observer) -> None:
    def flex(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return _OneKernel.apply(observer, "FlexAttention", [(q.shape, q.dtype), (q.shape[:2], torch.float32)], q, k, v)

    def convolve(x: Tensor, weight: Tensor, **_: Any) -> tuple[Tensor]:
        return _OneKernel.apply(observer, "fla.causal_conv1d", [(x.shape, x.dtype)], x, weight)

    def scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
        inputs = q, k, v, g, *([] if beta is None else [beta])
        return _OneKernel.apply(observer, "fla.chunk_scan", [(v.shape, v.dtype)], *inputs)[0], None

    def spread_evenly(ends: Tensor, rows: int) -> list[int]:
        ends.cpu()  # the host still waits
        return [even_split(rows, len(ends), expert).stop for expert in range(len(ends))]

    mock.patch.object(F, "scaled_dot_product_attention", _fused_attention).start()
    mock.patch.object(capped_attention, "compiled_flex", lambda: flex).start()
    mock.patch.object(experts, "read_on_the_host", spread_evenly).start()
    if config.architecture.recurrent_layers:
        kernels = SimpleNamespace(convolve=convolve, delta_rule=scan, kda=scan, gla=scan)
        mock.patch("packtrain_models.from_transformers.recurrence.fla", lambda: kernels).start()


class _OneKernel(torch.autograd.Function):
    """Stands in for a library's call, as one launch in each pass. It keeps its inputs; its workspace is not seen."""

    @staticmethod
    def forward(ctx: Any, observer: Observer, name: str, results: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in results)
        observer.count_work(DeviceWork(1, distinct_bytes([*inputs, *outputs])), name)
        ctx.save_for_backward(*inputs)
        ctx.observer = observer
        ctx.kernel_name = name
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        results = [torch.empty_like(each) for each in inputs]
        ctx.observer.count_work(DeviceWork(1, distinct_bytes([*inputs, *grads, *results])), ctx.kernel_name)
        return None, None, None, *results


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **_: Any) -> Tensor:
    """Call the attention operators that keep what the CUDA kernels keep.

    Off CUDA, torch would spell attention out and keep its scores.
    """
    if mask is None:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]
    if mask.dtype != q.dtype or mask.stride(0) % _MASK_ALIGNMENT:  # torch then converts or pads it, in every call
        mask = torch.empty_like(mask, dtype=q.dtype)
    bias = mask.expand(*q.shape[:2], -1, -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)[0]
