"""The implementation of `devices.backend.Backend` for CPUs."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.devices.alignment import aligned
from packtrain_models.devices.by_length import attend_by_length, window_mask
from packtrain_models.devices.cpu.banded_attention import BandedAttention
from packtrain_models.devices.cpu.experts import expert_rows as expert_rows
from packtrain_models.devices.cpu.part_attention import part_kernel as part_kernel
from packtrain_models.devices.cpu.products import add_product_ as add_product_
from packtrain_models.devices.cpu.products import add_products as add_products
from packtrain_models.devices.cpu.products import cpu_is_fast_at
from packtrain_models.devices.cpu.products import matmul as matmul
from packtrain_models.devices.fast_paths import FastPaths
from packtrain_models.devices.segments import Scores, Segments, attend_by_part_kernel
from packtrain_models.devices.sizes import CPU, Device

SIZES: Device = CPU
_NORM_ROW = 4096


def use(fast_paths: FastPaths) -> None:
    """Do nothing, since a CPU has no settings for fast paths."""


def fp32_product(a: Tensor, b: Tensor) -> Tensor:
    return aligned(a.float()) @ aligned(b.float())


def as_repeated_factor(x: Tensor) -> Tensor:
    return x.T.contiguous().T  # each product would otherwise transpose it again


def add_rows_(accumulator: Tensor, rows: Tensor, values: Tensor) -> None:
    accumulator.index_add_(0, rows, values)


def attend(
    q: Tensor, k: Tensor, v: Tensor, documents: Segments, window: int | None, scale: float | None, fast_paths: FastPaths
) -> Tensor:
    if CPU.is_too_long_for_a_mask(max(documents.queries), window):
        scores = Scores(scale or q.shape[-1] ** -0.5, window)
        return attend_by_part_kernel(q, k, v, documents, scores, part_kernel(q, scores, fast_paths))
    if not cpu_is_fast_at(q.dtype):
        return attend(q.float(), k.float(), v.float(), documents, window, scale, fast_paths).to(q.dtype)
    return attend_by_length(
        (q, k, v), documents.queries, functools.partial(_attend_equal_lengths, window=window, scale=scale)
    )


def _attend_equal_lengths(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None) -> Tensor:
    documents, heads, length, head_dim = q.shape
    mask = window_mask(length, window, q)
    if mask is None and q.dtype == torch.float32 and length <= CPU.longest_banded:
        grouped = q.unflatten(1, (k.shape[1], -1)).transpose(2, 3).flatten(0, 1)
        out = BandedAttention.apply(grouped, k.flatten(0, 1), v.flatten(0, 1), scale or head_dim**-0.5)
        return out.unflatten(0, (documents, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    is_grouped = heads != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped)
    return out.transpose(1, 2).flatten(0, 1)


def norms(vectors: Sequence[Tensor]) -> list[Tensor]:
    """Return the norms of short pieces, since one fp32 sum over millions of squares loses digits here."""
    found = []
    for vector in vectors:
        rows = vector[: len(vector) // _NORM_ROW * _NORM_ROW].view(-1, _NORM_ROW)
        found += [torch.linalg.vector_norm(part, dim=1) for part in (rows, vector[None, rows.numel() :])]
    return found
