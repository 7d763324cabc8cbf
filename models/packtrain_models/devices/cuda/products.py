"""A product that widens to fp32 as it adds."""

from __future__ import annotations

import torch
from torch import Tensor

from packtrain_models.devices.alignment import aligned


def add_product_(accumulator: Tensor, a: Tensor, b: Tensor, alpha: float, overwrite: bool) -> Tensor:
    if (copy := aligned(accumulator)) is not accumulator:
        return accumulator.copy_(add_product_(copy, a, b, alpha, overwrite))
    a, b = aligned(a), aligned(b)
    beta = 0 if overwrite else 1
    if accumulator.dtype == a.dtype:
        return accumulator.addmm_(a, b, beta=beta, alpha=alpha)
    return torch.addmm(accumulator, a, b, out_dtype=accumulator.dtype, beta=beta, alpha=alpha, out=accumulator)
