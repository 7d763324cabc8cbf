"""QLoRA's four-bit NormalFloat, with bitsandbytes' codes and its kernel for dequantising. It imports torch late."""

from __future__ import annotations

import functools
import importlib.util
from typing import TYPE_CHECKING, Any

from packtrain_models.errors import ModelError
from packtrain_models.quantization import Quantization

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_MISSING_LIBRARY = "four-bit weights need bitsandbytes; on every node, run `pip install 'bitsandbytes>=0.51'`"


class Nf4(Quantization):
    """The NF4 format: two codes in a byte, and the largest magnitude of each 64 values as their scale."""

    name = "nf4"
    block_size = 64
    code_bytes = 32

    def quantize(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Quantise in plain torch, since bitsandbytes' own kernels round differently on a GPU and on a CPU."""
        import torch

        scales = blocks.abs().amax(1)
        normalised = blocks * (1 / scales.clamp(min=1e-38))[:, None]
        codes = torch.bucketize(normalised, _bounds_between_levels(blocks.device), out_int32=True)
        return (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), scales

    def dequantize(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        import torch

        self.prepare()
        shape = len(scales), self.block_size
        return torch.ops.bitsandbytes.dequantize_4bit.default(codes, scales, self.block_size, "nf4", shape, dtype)

    def missing_library(self) -> str | None:
        return None if importlib.util.find_spec("bitsandbytes") else _MISSING_LIBRARY

    def prepare(self) -> None:
        _bitsandbytes()


NF4 = Nf4()


@functools.cache
def _bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ModuleNotFoundError:
        raise ModelError(_MISSING_LIBRARY) from None
    return bitsandbytes


@functools.cache
def _bounds_between_levels(device: torch.device) -> Tensor:
    levels = _bitsandbytes().functional.get_4bit_type("nf4", device="cpu")
    return ((levels[:-1] + levels[1:]) / 2).to(device)
