"""Triton versions of the twins in `grouped`. A cast reads its input twice, and tokens are gathered as they are read."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.layouts import Cast, Layouts, padded
from fp8cli.kernels.moe.grouped import BAND, Groups, empty_cast
from fp8cli.kernels.tiles_triton import (
    kernel_input,
    magnitude_bits,
    read_tile,
    scaled_by_row,
    store_tile,
    update_row_amaxes,
)

AMAX_TILE = {"HEIGHT": BAND, "WIDTH": 64, "num_warps": 4}
CAST_TILE = {"HEIGHT": BAND, "WIDTH": 64, "num_warps": 8}
SUMMED_AT_ONCE = 1024


@triton.jit
def _experts_tile(
    x_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    GATHERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's tile; its expert, and its matrix in the stack, if there is one; its first row and column there."""
    band, first_col = tl.program_id(0) // tl.cdiv(cols, WIDTH), tl.program_id(0) % tl.cdiv(cols, WIDTH) * WIDTH
    matrix, first_row = (band // tl.cdiv(rows, HEIGHT)).to(tl.int64), band % tl.cdiv(rows, HEIGHT) * HEIGHT
    if tokens_ptr is None:
        expert = matrix
        x = read_tile(x_ptr + matrix * rows * cols, first_row, first_col, rows, cols, cols, HEIGHT, WIDTH)
    else:
        expert = tl.load(owners_ptr + band).to(tl.int64)
        row, col = first_row + tl.arange(0, HEIGHT)[:, None], first_col + tl.arange(0, WIDTH)[None, :]
        token = tl.load(tokens_ptr + row)
        source = token if GATHERS else row
        x = tl.load(x_ptr + source.to(tl.int64) * cols + col, mask=(token >= 0) & (col < cols), other=0.0)
    return x, expert, matrix, first_row, first_col


@triton.jit
def grouped_amax_kernel(
    x_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    row_amaxes_ptr: tl.tensor,
    col_amaxes_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    GATHERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    x, expert, matrix, row, col = _experts_tile(x_ptr, owners_ptr, tokens_ptr, rows, cols, GATHERS, HEIGHT, WIDTH)
    bits = magnitude_bits(x)
    if row_amaxes_ptr is not None:
        update_row_amaxes(row_amaxes_ptr + matrix * rows, bits, row, rows, 1)
    if col_amaxes_ptr is not None:
        update_row_amaxes(col_amaxes_ptr + expert * cols, bits, col, cols, 0)


@triton.jit
def grouped_cast_kernel(
    x_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    row_amaxes_ptr: tl.tensor,
    col_amaxes_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    straight_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    straight_scale_ptr: tl.tensor,
    transposed_scale_ptr: tl.tensor,
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    LIMIT: tl.constexpr,
    GATHERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    x, expert, matrix, row, col = _experts_tile(x_ptr, owners_ptr, tokens_ptr, rows, cols, GATHERS, HEIGHT, WIDTH)
    start = matrix * padded_rows * padded_cols
    if row_amaxes_ptr is not None:
        amaxes, scale = row_amaxes_ptr + matrix * rows, straight_scale_ptr + matrix * padded_rows
        data = scaled_by_row(x, amaxes, scale, row, col == 0, rows, padded_rows, LIMIT, 1)
        store_tile(straight_ptr + start, data, row, col, padded_rows, padded_cols, padded_cols)
    if col_amaxes_ptr is not None:
        # All of an expert's bands write its scales, alike.
        amaxes, scale = col_amaxes_ptr + expert * cols, transposed_scale_ptr + expert * padded_cols
        data = scaled_by_row(x, amaxes, scale, col, True, cols, padded_cols, LIMIT, 0)
        store_tile(transposed_ptr + start, tl.trans(data), col, row, padded_cols, padded_rows, padded_rows)


@triton.jit
def summed_kernel(
    rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride: tl.tensor,
    cols: tl.tensor,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for index in tl.static_range(EACH):
        row_ptr = rows_ptr + tl.load(slots_ptr + token * EACH + index) * stride
        total += tl.load(row_ptr + col, mask=col < cols, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * cols + col, total, mask=col < cols)


def cast(x: torch.Tensor, groups: Groups, gathers: bool, dtype: torch.dtype, layouts: Layouts) -> Cast:
    outputs, x = empty_cast(x, groups, dtype, layouts), kernel_input(x)
    experts, cols, is_stack = len(groups.ends), x.shape[-1], x.ndim == 3
    matrices, rows = (experts, x.shape[1]) if is_stack else (1, len(groups.tokens))
    amaxes = [
        x.new_zeros(count, dtype=torch.float32) if is_wanted else None
        for count, is_wanted in ((matrices * rows, layouts.straight), (experts * cols, layouts.transposed))
    ]
    inputs = (x, *((None, None) if is_stack else (groups.owners, groups.tokens)), *amaxes, rows, cols)

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (matrices * -(-rows // tile["HEIGHT"]) * -(-cols // tile["WIDTH"]),)

    with torch.cuda.device_of(x):
        grouped_amax_kernel[grid(AMAX_TILE)](*inputs, gathers, **AMAX_TILE)
        grouped_cast_kernel[grid(CAST_TILE)](
            *inputs, *outputs, padded(rows), padded(cols), torch.finfo(dtype).max, gathers, **CAST_TILE
        )
    return outputs


def summed(rows: torch.Tensor, slots: torch.Tensor, cols: int, dtype: torch.dtype) -> torch.Tensor:
    out = rows.new_empty((len(slots), cols), dtype=dtype)
    with torch.cuda.device_of(rows):
        summed_kernel[len(slots), -(-cols // SUMMED_AT_ONCE)](
            rows, slots, out, rows.stride(0), cols, slots.shape[1], SUMMED_AT_ONCE, num_warps=4
        )
    return out
