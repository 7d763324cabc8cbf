"""Keeping a matrix product's bits independent of where its matrices lie in memory.

MKL and cuBLAS choose their kernels by the alignment of the matrices. A weight lies in a flat buffer, at an offset that
depends on the layout, so exact mode multiplies with a copy of any matrix that is not aligned. The matrices of published
models have sizes that keep them aligned, and are not copied.
"""

from __future__ import annotations

from torch import Tensor

_required_bytes = 0  # 0 where any address will do


def require_alignment(size: int) -> None:
    """From now on, have this process's matrix products use only matrices that begin on a multiple of `size` bytes."""
    global _required_bytes
    _required_bytes = size


def aligned(matrix: Tensor) -> Tensor:
    """Return the matrix itself, or a copy of it if its address lacks the required alignment."""
    return matrix.clone() if _required_bytes and matrix.data_ptr() % _required_bytes else matrix
