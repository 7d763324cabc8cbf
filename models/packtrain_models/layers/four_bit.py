"""Quantising to NF4 and widening again."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.errors import ModelError
from packtrain_models.four_bit import BLOCK, CODE_BYTES, MISSING_LIBRARY, SCALE_BYTES, Blocks, Runs


@functools.cache
def bitsandbytes() -> Any:
    """Call it before ZeRO-3 changes torch's constructors."""
    try:
        import bitsandbytes as library
    except ModuleNotFoundError:
        raise ModelError(MISSING_LIBRARY) from None
    return library


@functools.cache
def _bounds(device: torch.device) -> Tensor:
    levels = bitsandbytes().functional.get_4bit_type("nf4", device="cpu")
    return ((levels[:-1] + levels[1:]) / 2).to(device)


def quantized(values: Tensor) -> tuple[Tensor, Tensor]:
    """From a vector, its codes [blocks, 32] and its scales [blocks].

    bitsandbytes has other kernels for this on a GPU than on a CPU. These operations round alike on both, so an export
    that is made on a CPU gets the codes that were trained with.
    """
    blocks = F.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1)
    codes = torch.bucketize(blocks * (1 / scales.clamp(min=1e-38))[:, None], _bounds(values.device), out_int32=True)
    return (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), scales


def widened_blocks(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """[blocks, 64]"""
    if not len(scales):
        return scales.new_empty(0, BLOCK, dtype=dtype)
    bitsandbytes()
    return torch.ops.bitsandbytes.dequantize_4bit.default(codes, scales, BLOCK, "nf4", (len(scales), BLOCK), dtype)


def widened(packed: Tensor, blocks: Blocks, dtype: torch.dtype, part: slice = slice(None)) -> Tensor:
    """A parameter's values, or this part of its first dimension."""
    sizes = blocks.count * CODE_BYTES, blocks.count * SCALE_BYTES
    codes, scales, _ = packed.detach().split((*sizes, len(packed) - sum(sizes)))
    codes = codes.view(-1, CODE_BYTES)
    scales = scales.view(torch.float32)
    length, *inner, columns = blocks.shape
    top, bottom = (math.prod(inner) * each for each in part.indices(length)[:2])
    if blocks.rows_are_alike:
        first = blocks.runs[0]
        own = slice(top * first.blocks_each, bottom * first.blocks_each)
        rows = _values_of(first, widened_blocks(codes[own], scales[own], dtype))
    else:
        by_runs = widened_blocks(codes, scales, dtype).split([each.blocks for each in blocks.runs])
        rows = torch.cat([_values_of(*each).reshape(-1, columns) for each in zip(blocks.runs, by_runs, strict=True)])
        rows = rows[top:bottom]
    if len(rows) < bottom - top:  # it has room for an expert more than it holds
        rows = F.pad(rows, (0, 0, 0, bottom - top - len(rows)))
    return rows.unflatten(0, (-1, *inner))


def _values_of(runs: Runs, blocks: Tensor) -> Tensor:
    """[runs, length]"""
    values = blocks.view(-1, runs.blocks_each * BLOCK)
    if runs.are_alike:
        return values.narrow(1, runs.start % BLOCK, runs.length)
    offsets = (runs.start + runs.step * torch.arange(runs.count, device=values.device)) % BLOCK
    return values.gather(1, offsets[:, None] + torch.arange(runs.length, device=values.device))
