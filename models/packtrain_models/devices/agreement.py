"""Whether a fast kernel's results agree with those of the plain implementation."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# These bound the norm of the difference, relative to the result's norm. Rounding to 16 bits gives about a fifth of the
# first, while a wrong mask, scale or layout gives an error near 1.
_TOLERANCE_IN_16_BITS = 5e-2
_TOLERANCE_IN_FP32 = 1e-3


def disagreement(fast: Sequence[Tensor], plain: Sequence[Tensor], dtype: torch.dtype) -> str | None:
    """Describe the first result that differs by more than rounding to `dtype` explains, or return None."""
    tolerance = _TOLERANCE_IN_FP32 if dtype == torch.float32 else _TOLERANCE_IN_16_BITS
    for ours, expected in zip(fast, plain, strict=True):
        if ours.shape != expected.shape:
            return f"it gave a result of the shape {list(ours.shape)} instead of {list(expected.shape)}"
        is_finite = expected.isfinite()  # fp16 overflows while its loss scale is being found
        ours, expected = (tensor.detach().float().where(is_finite, 0) for tensor in (ours, expected))
        error, size = (float(torch.linalg.vector_norm(tensor)) for tensor in (ours - expected, expected))
        if not error <= tolerance * size:
            return f"its results differ from the plain implementation's by {error / (size or 1):.0%}"
    return None
