"""A GPU computes all of a rank's experts at once, in grouped products that read the experts' counts on the device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.devices.cuda.products import add_product_
from packtrain_models.devices.fast_paths import FastPath, FastPaths
from packtrain_models.devices.grouped import ExpertInput, ExpertRows, TokenCopies, TokenRows, dense

_ALIGNMENT = 16  # bytes, on which torch's grouped product needs each row to begin


def _aligned(x: Tensor) -> Tensor:
    """Return `x`, or a copy with wider rows for the few models and LoRA ranks whose sizes need one."""
    alignment = _ALIGNMENT // x.element_size()
    *outer, row_stride, column_stride = x.stride()
    # Where a dimension has one element, both steps may be 1, and torch would take either for the distance of the rows.
    is_aligned = (
        min(row_stride, column_stride) == 1
        and max(row_stride, column_stride) >= x.shape[-1 if column_stride == 1 else -2]
    )
    if is_aligned and not any(
        stride % alignment for stride in (*outer, max(row_stride, column_stride), x.storage_offset())
    ):
        return x
    return x.new_empty(*x.shape[:-1], x.shape[-1] + -x.shape[-1] % alignment)[..., : x.shape[-1]].copy_(x)


# As operators, the Triton kernels are seen by the profiler and by `plan --trace`, which needs no Triton.
@torch.library.custom_op("packtrain::grouped_product", mutates_args=())
def grouped_product(x: Tensor, index: Tensor | None, matrices: Tensor, ends: Tensor) -> Tensor:
    from packtrain_models.devices.cuda import grouped_kernels

    grouped_kernels.multiply(x, index, matrices, ends, out := _empty_product(x, index, matrices, ends))
    return out


def _empty_product(x: Tensor, index: Tensor | None, matrices: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(len(x if index is None else index), matrices.shape[-1])


@torch.library.custom_op("packtrain::add_grouped_product", mutates_args=("totals",))
def add_grouped_product(
    totals: Tensor,
    a: Tensor,
    a_index: Tensor | None,
    b: Tensor,
    b_index: Tensor | None,
    ends: Tensor,
    alpha: float,
    overwrite: bool,
) -> None:
    from packtrain_models.devices.cuda import grouped_kernels

    grouped_kernels.add_product_(totals, a, a_index, b, b_index, ends, alpha, overwrite)


grouped_product.register_fake(_empty_product)


def _with_its_index(x: ExpertInput) -> tuple[Tensor, Tensor | None]:
    """Return a tensor, and the index by which a Triton kernel gathers its rows, unless they are gathered already."""
    return (x.values, x.tokens) if isinstance(x, TokenRows) and not x.is_gathered else (dense(x), None)


def read_on_the_host(ends: Tensor, rows: int) -> list[int]:
    """Copy the ends of the experts' rows to the host, which waits for the device.

    `plan --trace`, whose tensors have no values, replaces this with a function that spreads the `rows` evenly.
    """
    return ends.cpu().tolist()


class _AllExperts:
    """The `ExpertRows` of all of a rank's experts.

    Without a fast path, the host waits for the counts and launches one product for each expert.
    """

    rows = part = slice(None)

    def __init__(self, copies: TokenCopies, ends: Tensor, fast_paths: FastPaths) -> None:
        self._copies = copies
        self._ends = ends
        self._fast_paths = fast_paths

    @functools.cached_property
    def _rows_by_expert(self) -> list[slice]:
        ends = read_on_the_host(self._ends, len(self._copies.tokens))
        return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))

    def multiply(self, x: ExpertInput, matrices: Tensor) -> Tensor:
        if len(x) and FastPath.TORCH_GROUPED in self._fast_paths:
            return torch._grouped_mm(_aligned(dense(x)), _aligned(matrices), self._ends)
        if len(x) and FastPath.TRITON_GROUPED in self._fast_paths:
            return grouped_product(*_with_its_index(x), matrices.detach(), self._ends)
        out = matrices.new_empty(len(x), matrices.shape[-1])
        for matrix, rows in zip(matrices, self._rows_by_expert, strict=True) if len(x) else ():
            add_product_(out[rows], dense(x)[rows], matrix, 1.0, overwrite=True)
        return out

    def multiply_add_(self, out: Tensor, x: ExpertInput, matrices: Tensor, alpha: float) -> None:
        out.add_(self.multiply(x, matrices), alpha=alpha)

    def add_outer_(self, accumulators: Tensor, a: ExpertInput, b: ExpertInput, alpha: float, overwrite: bool) -> None:
        if not len(a):
            if overwrite:
                accumulators.zero_()
        elif FastPath.TRITON_GROUPED in self._fast_paths:
            add_grouped_product(accumulators, *_with_its_index(a), *_with_its_index(b), self._ends, alpha, overwrite)
        elif FastPath.TORCH_GROUPED in self._fast_paths:
            # It has no result in fp32, and torch does not say what the result of an expert without rows holds.
            product = torch._grouped_mm(_aligned(dense(a)).T, _aligned(dense(b)), self._ends)
            product.masked_fill_((F.pad(self._ends, (1, 0)).diff() == 0)[:, None, None], 0)
            (accumulators.zero_() if overwrite else accumulators).add_(product, alpha=alpha)
        else:
            for accumulator, rows in zip(accumulators, self._rows_by_expert, strict=True):
                if rows.stop > rows.start:
                    add_product_(accumulator, dense(a)[rows].T, dense(b)[rows], alpha, overwrite)
                elif overwrite:
                    accumulator.zero_()

    def for_each_row(self, vectors: Tensor) -> Tensor:
        rows = torch.arange(len(self._copies.tokens), dtype=self._ends.dtype, device=vectors.device)
        return vectors.index_select(0, torch.searchsorted(self._ends, rows, right=True))

    def add_to_tokens(self, accumulator: Tensor | None, values: Tensor) -> Tensor:
        return self._copies.summed(values)


def expert_rows(copies: TokenCopies, ends: Tensor, fast_paths: FastPaths) -> Sequence[ExpertRows]:
    return [_AllExperts(copies, ends, fast_paths)]
