"""The seam for storing a frozen matrix in fewer bits. Imports no torch.

A format turns each block of consecutive values of the flattened whole tensor into codes and one fp32 scale. Since the
blocks are cut from the whole tensor, they are the same at any layout. Packtrain does the rest for every format: it
finds a rank's blocks (`blocks.py`), loads and caches them, and dequantises them for each product.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    import torch
    from torch import Tensor

SCALE_BYTES = 4


@dataclass(frozen=True)
class Quantization(abc.ABC):
    """A format for quantised weights.

    A recipe's `model.quantize` finds a subclass by its `name`, once the subclass's module has been imported.
    """

    name: ClassVar[str]  # as a checkpoint's manifest stores it
    block_size: ClassVar[int]  # the values that share a scale
    code_bytes: ClassVar[int]  # the bytes that those values' codes take

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + SCALE_BYTES

    @property
    def bytes_per_value(self) -> float:
        return self.block_bytes / self.block_size

    @abc.abstractmethod
    def quantize(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Turn fp32 values of the shape [blocks, block_size] into uint8 codes [blocks, code_bytes] and scales [blocks].

        It must give the same bits on every device, so that an export made on a CPU has the weights that were trained.
        """

    @abc.abstractmethod
    def dequantize(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the values [blocks, block_size] of at least one block."""

    def missing_library(self) -> str | None:
        """Return an error message if this process cannot use the format."""
        return None

    def prepare(self) -> None:  # noqa: B027
        """Import any library that the format needs. A rank calls this before ZeRO-3 patches torch's constructors."""
