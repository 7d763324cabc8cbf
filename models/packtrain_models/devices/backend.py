"""The operations that a CPU and a GPU each do in their own way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from packtrain_models.devices.cpu import operations as cpu
from packtrain_models.devices.cuda import operations as cuda
from packtrain_models.devices.fast_paths import FastPaths
from packtrain_models.devices.grouped import ExpertRows, TokenCopies
from packtrain_models.devices.segments import PartKernel, Scores, Segments
from packtrain_models.devices.sizes import Device


class Backend(Protocol):
    """The operations of one kind of device. The modules `cpu.operations` and `cuda.operations` implement it."""

    SIZES: Device

    def use(self, fast_paths: FastPaths) -> None:
        """Make the settings of this process that these fast paths need."""

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
        """Return `a @ b`, in `out` if that is given."""

    def add_product_(self, accumulator: Tensor, a: Tensor, b: Tensor, alpha: float, overwrite: bool) -> Tensor:
        """Add `alpha * a @ b` to `accumulator` and return it, as the function `add_product_` describes."""

    def add_products(self, start: Tensor | None, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
        """Return `beta * start + alpha * a @ b`, for stacks of matrices."""

    def fp32_product(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a @ b` in fp32, never rounded to the factors' precision."""

    def expert_rows(self, copies: TokenCopies, ends: Tensor, fast_paths: FastPaths) -> Sequence[ExpertRows]:
        """Divide the rows into the groups of experts that this device computes at once.

        `copies` are sorted by expert, and `ends` has the end of each expert's rows, in int32.
        """

    def as_repeated_factor(self, x: Tensor) -> Tensor:
        """Return `x` in the memory layout that is fastest as the right factor of many weight gradients."""

    def add_rows_(self, accumulator: Tensor, rows: Tensor, values: Tensor) -> None:
        """Add `values` to `accumulator[rows]`. The terms of a repeated row are added in a fixed order."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        documents: Segments,
        window: int | None,
        scale: float | None,
        fast_paths: FastPaths,
    ) -> Tensor:
        """Compute causal attention within each document.

        q: [tokens, heads, head_dim]; k and v: [tokens, a divisor of heads, head_dim]. Returns q's shape.
        """

    def part_kernel(self, q: Tensor, scores: Scores, fast_paths: FastPaths) -> PartKernel:
        """Return the fastest kernel for attention of these queries over a part of the keys."""

    def norms(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        """Return vectors of partial norms in fp32, whose squares add up to the sum of the squares of all elements."""


def backend_of(x: Tensor | torch.device) -> Backend:
    """Return the backend for a tensor or a device.

    Whatever is not a CPU counts as a GPU, since `plan --trace` has the meta device stand in for one.
    """
    is_cpu = x.is_cpu if isinstance(x, Tensor) else x.type == "cpu"
    return cpu if is_cpu else cuda


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return backend_of(a).matmul(a, b, out)


def add_product_(accumulator: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0, overwrite: bool = False) -> Tensor:
    """Add `alpha * a @ b` to `accumulator`, which may be in fp32 while the factors have 16 bits.

    With `overwrite`, what `accumulator` held is ignored.
    """
    return backend_of(a).add_product_(accumulator, a, b, alpha, overwrite)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor by way of pinned memory, so that the host does not wait for the device."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)
