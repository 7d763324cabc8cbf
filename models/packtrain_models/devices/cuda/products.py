"""A product that widens to fp32 as it adds."""

from __future__ import annotations

import torch
from torch import Tensor


def add_product_(total: Tensor, a: Tensor, b: Tensor, alpha: float, overwrite: bool) -> Tensor:
    beta = 0 if overwrite else 1
    if total.dtype == a.dtype:
        return total.addmm_(a, b, beta=beta, alpha=alpha)
    return torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, alpha=alpha, out=total)
