"""The implementation of `devices.backend.Backend` for GPUs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from packtrain_models.devices.alignment import aligned
from packtrain_models.devices.cuda.attention import attend as attend
from packtrain_models.devices.cuda.attention import use as use
from packtrain_models.devices.cuda.experts import expert_rows as expert_rows
from packtrain_models.devices.cuda.part_attention import part_kernel as part_kernel
from packtrain_models.devices.cuda.products import add_product_ as add_product_
from packtrain_models.devices.sizes import CUDA, Device

SIZES: Device = CUDA


def matmul(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    return torch.mm(aligned(a), aligned(b), out=out)


def fp32_product(a: Tensor, b: Tensor) -> Tensor:
    return add_product_(a.new_empty(len(a), b.shape[1], dtype=torch.float32), a, b, 1.0, overwrite=True)


def as_repeated_factor(x: Tensor) -> Tensor:
    return x


def add_rows_(accumulator: Tensor, rows: Tensor, values: Tensor) -> None:
    accumulator.index_put_((rows,), values, accumulate=True)


def norms(vectors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.stack(torch._foreach_norm(list(vectors)))] if vectors else []


def add_products(start: Tensor | None, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    if start is None:
        return torch.bmm(a, b) if alpha == 1 else torch.bmm(a, b).mul_(alpha)
    return torch.baddbmm(start, a, b, beta=beta, alpha=alpha)
