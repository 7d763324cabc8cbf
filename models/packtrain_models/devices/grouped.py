"""The grouped product of a layer's experts, for passes on tensors without values."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def empty_grouped_product(a: Tensor, b: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """The result of `torch._grouped_mm`, whose own rule for such tensors takes bf16 alone."""
    if a.ndim != b.ndim:
        return a.new_empty(a.shape[-2], b.shape[-1])
    return a.new_empty(len(a if offsets is None else offsets), a.shape[-2], b.shape[-1])
