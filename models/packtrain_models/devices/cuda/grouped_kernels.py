"""Triton kernels for the experts' products. They read the experts' row counts on the device, so the host never waits.

torch's grouped product does that only on Hopper and Blackwell, only in bf16, and cannot add to an fp32 gradient. Import
this module only where the kernels are used, since a CPU build of torch comes without Triton.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

# The sides of a tile, and the depth of one step. The buffers take 48 KiB, which every card from Ampere on has.
_TILE = 128
_STEP = 32
_LAUNCH = {"num_warps": 4, "num_stages": 4}


@triton.jit
def _rows_of(index, rows, is_inside):  # type: ignore[no-untyped-def]
    """Return where these rows lie in their matrix: at `index[rows]` if the rows are gathered, and else in order."""
    if index is not None:
        rows = tl.load(index + rows, mask=is_inside, other=0)
    return rows.to(tl.int64)


@triton.jit(do_not_specialize=["experts"])
def _multiply(  # type: ignore[no-untyped-def]
    x, index, matrices, out, ends, experts, depth, columns,
    x_row_step, x_depth_step, expert_step, depth_step, column_step,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    column_tiles = tl.cdiv(columns, COLUMNS)
    tile = tl.program_id(0) // column_tiles
    # Each expert's rows make whole tiles. The grid has room for the most there can be, and spare programs end at once.
    numbers = tl.arange(0, EXPERTS)
    stops = tl.load(ends + numbers, mask=numbers < experts, other=0)
    starts = tl.load(ends + numbers - 1, mask=(numbers > 0) & (numbers < experts), other=0)
    tiles = tl.cdiv(stops - starts, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < experts:
        first_tile = tl.sum(tl.where(is_earlier, tiles, 0), 0)
        start = tl.sum(tl.where(numbers == expert, starts, 0), 0)
        rows = start + (tile - first_tile) * ROWS + tl.arange(0, ROWS)
        is_row = rows < tl.load(ends + expert)
        across = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        is_column = across < columns
        along = tl.arange(0, STEP)
        left = x + _rows_of(index, rows, is_row)[:, None] * x_row_step + along[None, :] * x_depth_step
        right = matrices + expert.to(tl.int64) * expert_step
        right += along[:, None] * depth_step + across[None, :] * column_step
        accumulator = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, depth, STEP):
            is_left = along < depth - done
            a = tl.load(left, mask=is_row[:, None] & is_left[None, :], other=0)
            b = tl.load(right, mask=is_left[:, None] & is_column[None, :], other=0)
            accumulator = tl.dot(a, b, accumulator, input_precision="ieee")
            left += STEP * x_depth_step
            right += STEP * depth_step
        places = out + rows.to(tl.int64)[:, None] * columns + across[None, :]
        tl.store(places, accumulator.to(out.dtype.element_ty), mask=is_row[:, None] & is_column[None, :])


@triton.jit(do_not_specialize=["overwrite"])
def _add_product(  # type: ignore[no-untyped-def]
    totals, a, a_index, b, b_index, ends, alpha, overwrite, height, width,
    expert_step, down_step, across_step, a_row_step, a_column_step, b_row_step, b_column_step,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(1)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    stop = tl.load(ends + expert)
    if (stop > start) | (overwrite != 0):
        down = tl.program_id(0) // tl.cdiv(width, WIDTH) * HEIGHT + tl.arange(0, HEIGHT)
        across = tl.program_id(0) % tl.cdiv(width, WIDTH) * WIDTH + tl.arange(0, WIDTH)
        accumulator = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(start, stop, STEP):
            rows = first + tl.arange(0, STEP)
            is_row = rows < stop
            left = a + _rows_of(a_index, rows, is_row)[None, :] * a_row_step + down[:, None] * a_column_step
            right = b + _rows_of(b_index, rows, is_row)[:, None] * b_row_step + across[None, :] * b_column_step
            accumulator = tl.dot(
                tl.load(left, mask=is_row[None, :] & (down < height)[:, None], other=0),
                tl.load(right, mask=is_row[:, None] & (across < width)[None, :], other=0),
                accumulator,
                input_precision="ieee",
            )
        places = totals + expert.to(tl.int64) * expert_step + down[:, None] * down_step + across[None, :] * across_step
        is_inside = (down < height)[:, None] & (across < width)[None, :]
        before = tl.load(places, mask=is_inside & (overwrite == 0), other=0)
        tl.store(places, before + alpha * accumulator, mask=is_inside)


def _side(size: int) -> int:
    """Return the side of a kernel's tile for a dimension of this size.

    LoRA's matrices and the biases are narrower than a full tile. 16 is the least that `tl.dot` takes.
    """
    return min(max(triton.next_power_of_2(size), 16), _TILE)


def multiply(x: Tensor, index: Tensor | None, matrices: Tensor, ends: Tensor, out: Tensor) -> None:
    """Write each row of `x`, or of `x[index]`, times its expert's matrix to the contiguous `out`."""
    experts, depth, columns = matrices.shape
    tiles = (triton.cdiv(len(out), _TILE) + experts) * triton.cdiv(columns, _side(columns))
    _multiply[(tiles,)](
        *(x, index, matrices, out, ends, experts, depth, columns, *x.stride(), *matrices.stride()),
        **{"EXPERTS": triton.next_power_of_2(experts), "ROWS": _TILE, "COLUMNS": _side(columns), "STEP": _STEP},
        **_LAUNCH,
    )


def add_product_(
    totals: Tensor,
    a: Tensor,
    a_index: Tensor | None,
    b: Tensor,
    b_index: Tensor | None,
    ends: Tensor,
    alpha: float,
    overwrite: bool,
) -> None:
    """Add `alpha` times each expert's rows of `a`, transposed, times its rows of `b` to its total, in a fixed order."""
    experts, height, width = totals.shape
    tiles = triton.cdiv(height, _side(height)) * triton.cdiv(width, _side(width))
    _add_product[(tiles, experts)](
        *(totals, a, a_index, b, b_index, ends, alpha, int(overwrite), height, width),
        *(*totals.stride(), *a.stride(), *b.stride()),
        **{"HEIGHT": _side(height), "WIDTH": _side(width), "STEP": _STEP},
        **_LAUNCH,
    )
