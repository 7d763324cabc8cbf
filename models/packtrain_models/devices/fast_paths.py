"""The GPU kernels that have a plain implementation to fall back on. Imports no torch.

A rank uses one only after it has passed a trial (`packtrain_models.trials`), so a fault in a kernel costs speed, and
neither the run nor its result.
"""

from __future__ import annotations

import enum


class FastPath(enum.Enum):
    """A kernel that is faster than the plain implementation.

    Each value is the name that the log uses. They are tried in this order.
    """

    FLASH_2 = "torch's flash attention"
    FLASH_3 = "FlashAttention-3"
    FLASH_4 = "FlashAttention-4"
    CUDNN = "cuDNN's attention"
    FLEX = "FlexAttention"  # for attention whose scores have a soft cap
    TORCH_GROUPED = "torch's grouped matrix product"
    TRITON_GROUPED = "Packtrain's grouped matrix product"
    FLA = "flash-linear-attention"  # for recurrent layers


FastPaths = frozenset[FastPath]
PLAIN: FastPaths = frozenset()

# These replace the kernels behind torch's own flash operators, for a whole process, where their package is installed.
NEWER_FLASH = {FastPath.FLASH_3: "FA3", FastPath.FLASH_4: "FA4"}
ANY_FLASH: FastPaths = frozenset({*NEWER_FLASH, FastPath.FLASH_2})
# The module that each optional package brings.
OPTIONAL_MODULES = {FastPath.FLASH_3: "flash_attn_interface", FastPath.FLASH_4: "flash_attn.cute", FastPath.FLA: "fla"}


def offered_by_a_gpu(capability: int, precision: str) -> FastPaths:
    """Return the fast paths that a GPU of this major compute capability can have, if their packages are installed."""
    if capability < 8 or precision == "fp32":
        return PLAIN
    paths = {FastPath.FLASH_2, FastPath.FLEX, FastPath.TRITON_GROUPED, FastPath.FLA}
    if capability in (9, 10):  # Hopper, and Blackwell's data-centre cards
        paths |= {FastPath.FLASH_4, FastPath.CUDNN}
        paths |= {FastPath.FLASH_3} if capability == 9 else set()
        paths |= {FastPath.TORCH_GROUPED} if precision == "bf16" else set()
    return frozenset(paths)
