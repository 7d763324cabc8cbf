"""A GPU computes all of a rank's experts in one grouped product, which reads their counts on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.devices.grouped import Copies, ExpertRows

_ALIGNMENT = 16  # bytes, on which the grouped product needs each row to begin


def _aligned(x: Tensor) -> Tensor:
    """A copy with wider rows, for the few models and LoRA ranks whose sizes need one."""
    if x.ndim == 3 and x.stride(-1) != 1:
        return _aligned(x.mT).mT
    step = _ALIGNMENT // x.element_size()
    if x.stride(-1) == 1 and not any(each % step for each in (*x.stride()[:-1], x.storage_offset())):
        return x
    return F.pad(x, (0, -x.shape[-1] % step)).contiguous()[..., : x.shape[-1]]


class _AllExperts(NamedTuple):
    copies: Copies
    ends: Tensor

    @property
    def rows(self) -> slice:
        return slice(None)

    @property
    def experts(self) -> slice:
        return slice(None)

    def multiply_by_own(self, x: Tensor, matrices: Tensor) -> Tensor:
        return self.multiply(x, matrices)

    def multiply(self, x: Tensor, matrices: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0, matrices.shape[-1])
        return torch._grouped_mm(_aligned(x), _aligned(matrices), self.ends)

    def add_product_(self, totals: Tensor, a: Tensor, b: Tensor, alpha: float, overwrite: bool) -> None:
        """The kernel has no result in fp32, so one micro-batch's gradient is rounded before it is added."""
        if not len(a):
            if overwrite:
                totals.zero_()
            return
        product = torch._grouped_mm(_aligned(a).T, _aligned(b), self.ends)
        is_idle = F.pad(self.ends, (1, 0)).diff() == 0
        product.masked_fill_(is_idle[:, None, None], 0)  # torch does not say what an empty group's result holds
        if overwrite and alpha == 1:
            totals.copy_(product)
        else:
            (totals.zero_() if overwrite else totals).add_(product, alpha=alpha)

    def for_each_row(self, vectors: Tensor) -> Tensor:
        rows = torch.arange(len(self.copies.tokens), dtype=self.ends.dtype, device=vectors.device)
        return vectors.index_select(0, torch.searchsorted(self.ends, rows, right=True))

    def add_to_tokens(self, total: Tensor | None, values: Tensor) -> Tensor:
        return self.copies.summed(values)


def expert_rows(copies: Copies, ends: Tensor) -> Sequence[ExpertRows]:
    return [_AllExperts(copies, ends)]
