"""Matrix products on a CPU: by oneDNN where that is faster, and widened where the CPU has no 16-bit instructions."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import torch
from torch import Tensor

from packtrain_models.devices.alignment import aligned

# oneDNN's fixed costs outweigh its gain on a product with a shorter side, or with fewer multiplications.
_SHORTEST_SIDE = 64
_FEWEST_MULTIPLICATIONS = 1 << 24


@functools.cache
def cpu_is_fast_at(dtype: torch.dtype) -> bool:
    """Whether the CPU has instructions for this type. Without them torch's product is some 70 times slower."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return dtype != torch.float16


@functools.cache
def onednn_is_faster() -> bool:
    """Whether this is an AMD CPU with AVX-512.

    MKL, which torch uses for fp32, leaves AVX-512 unused on those. oneDNN uses it, and is a fifth faster on Zen 4
    and twice as fast on Zen 5.
    """
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@functools.cache
def uses_onednn() -> bool:
    """Whether large fp32 products go to oneDNN.

    PACKTRAIN_MATMUL=torch leaves every product to torch, as other trainers do.
    """
    stated = os.environ.get("PACKTRAIN_MATMUL") or "auto"
    if stated not in ("auto", "torch"):
        raise ValueError(f"PACKTRAIN_MATMUL is {stated!r}; set it to torch or auto")
    return stated == "auto" and onednn_is_faster()


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    """Whether `a @ b` goes to oneDNN. The shapes decide and not a timing, so that a run repeats bit for bit."""
    is_large = min(*a.shape, b.shape[1]) >= _SHORTEST_SIDE and a.numel() * b.shape[1] >= _FEWEST_MULTIPLICATIONS
    return a.dtype == torch.float32 and is_large and uses_onednn()


def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` by oneDNN.

    oneDNN copies a left factor that is transposed, so if that is the large one, this computes (b.T @ a.T).T.
    """
    linear = torch.ops.mkldnn._linear_pointwise
    if not a.is_contiguous() and a.numel() > 2 * b.numel():
        return linear(b.T, a, None, "none", [], "").T
    return linear(a, b.T, None, "none", [], "")


def matmul(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    a, b = aligned(a), aligned(b)
    if not cpu_is_fast_at(a.dtype):
        product = a.float() @ b.float()
        return product.to(a.dtype) if out is None else out.copy_(product)
    if out is None and a.is_contiguous() and _suits_onednn(a, b):
        return _onednn_product(a, b)
    return torch.mm(a, b, out=out)


def add_product_(accumulator: Tensor, a: Tensor, b: Tensor, alpha: float, overwrite: bool) -> Tensor:
    if (copy := aligned(accumulator)) is not accumulator:
        return accumulator.copy_(add_product_(copy, a, b, alpha, overwrite))
    a, b = aligned(a), aligned(b)
    if _suits_onednn(a, b):
        product = _onednn_product(a, b)
        return torch.mul(product, alpha, out=accumulator) if overwrite else accumulator.add_(product, alpha=alpha)
    if accumulator.dtype == a.dtype and cpu_is_fast_at(a.dtype):
        return accumulator.addmm_(a, b, beta=0 if overwrite else 1, alpha=alpha)
    # torch has no CPU product with a wider result than its factors.
    product = a @ b if cpu_is_fast_at(a.dtype) else a.float() @ b.float()
    return (accumulator.zero_() if overwrite else accumulator).add_(product, alpha=alpha)


def add_products(start: Tensor | None, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    accumulator = (
        a.new_empty(len(a), a.shape[1], b.shape[2], dtype=torch.float32) if start is None else start.float() * beta
    )
    for matrix, left, right in zip(accumulator, a, b, strict=True):
        add_product_(matrix, left, right, alpha, overwrite=start is None)
    return accumulator.to(a.dtype)
