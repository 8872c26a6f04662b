"""Triton versions of the functions in `grouped`. A cast reads its input twice, and gathers tokens as it reads."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.layouts import Cast, Layouts, ceil_div, padded
from fp8cli.kernels.moe.grouped import BAND, Groups, empty_cast

AMAX_TILE = {"HEIGHT": BAND, "WIDTH": 64, "num_warps": 4}
CAST_TILE = {"HEIGHT": BAND, "WIDTH": 64, "num_warps": 8}
SUM_WIDTH = 1024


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
    """Return this program's tile, its expert, its matrix in the stack (else 0), and its first row and column there."""
    band, first_col = tl.program_id(0) // tl.cdiv(cols, WIDTH), tl.program_id(0) % tl.cdiv(cols, WIDTH) * WIDTH
    matrix, first_row = (band // tl.cdiv(rows, HEIGHT)).to(tl.int64), band % tl.cdiv(rows, HEIGHT) * HEIGHT
    if tokens_ptr is None:
        expert = matrix
        x = tiles.read_tile(x_ptr + matrix * rows * cols, first_row, first_col, rows, cols, cols, HEIGHT, WIDTH)
    else:
        expert = tl.load(owners_ptr + band).to(tl.int64)
        row, col = first_row + tl.arange(0, HEIGHT)[:, None], first_col + tl.arange(0, WIDTH)[None, :]
        token = tl.load(tokens_ptr + row)
        source = token if GATHERS else row
        x = tl.load(x_ptr + source.to(tl.int64) * cols + col, mask=(token >= 0) & (col < cols), other=0.0)
    return x, expert, matrix, first_row, first_col


@triton.jit
def grouped_amax_kernel(
    x_ptr: tl.tensor,  # a stack [experts, rows, cols], tokens [T, cols] if GATHERS, or else [rows, cols]
    owners_ptr: tl.tensor,  # `Groups.owners`, or None for a stack
    tokens_ptr: tl.tensor,  # `Groups.tokens`, or None for a stack
    row_amaxes_ptr: tl.tensor,  # float32 [rows], or [experts, rows] for a stack; zero on entry, or None to skip
    col_amaxes_ptr: tl.tensor,  # float32 [experts, cols]; likewise
    rows: tl.tensor,
    cols: tl.tensor,
    GATHERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Find the amax of each row, and of each expert's columns. A program folds in one [HEIGHT, WIDTH] tile."""
    x, expert, matrix, row, col = _experts_tile(x_ptr, owners_ptr, tokens_ptr, rows, cols, GATHERS, HEIGHT, WIDTH)
    bits = tiles.magnitude_bits(x)
    if row_amaxes_ptr is not None:
        tiles.update_row_amaxes(row_amaxes_ptr + matrix * rows, bits, row, rows, 1)
    if col_amaxes_ptr is not None:
        tiles.update_row_amaxes(col_amaxes_ptr + expert * cols, bits, col, cols, 0)


@triton.jit
def grouped_cast_kernel(
    x_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    row_amaxes_ptr: tl.tensor,
    col_amaxes_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    straight_ptr: tl.tensor,  # float8 [padded_rows, padded_cols], per expert for a stack
    transposed_ptr: tl.tensor,  # float8 [padded_cols, padded_rows], per expert for a stack
    straight_scale_ptr: tl.tensor,  # float32 [padded_rows], per expert for a stack
    transposed_scale_ptr: tl.tensor,  # float32 [experts, padded_cols]
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    LIMIT: tl.constexpr,
    GATHERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Cast by the amaxes from `grouped_amax_kernel`, whose arguments come first. A program handles one tile."""
    x, expert, matrix, row, col = _experts_tile(x_ptr, owners_ptr, tokens_ptr, rows, cols, GATHERS, HEIGHT, WIDTH)
    start = matrix * padded_rows * padded_cols
    if row_amaxes_ptr is not None:
        amaxes, scale = row_amaxes_ptr + matrix * rows, straight_scale_ptr + matrix * padded_rows
        data = tiles.scaled_by_row(x, amaxes, scale, row, col == 0, rows, padded_rows, LIMIT, 1)
        tiles.store_tile(straight_ptr + start, data, row, col, padded_rows, padded_cols, padded_cols)
    if col_amaxes_ptr is not None:
        # Every band of an expert writes the same scales.
        amaxes, scale = col_amaxes_ptr + expert * cols, transposed_scale_ptr + expert * padded_cols
        data = tiles.scaled_by_row(x, amaxes, scale, col, True, cols, padded_cols, LIMIT, 0)
        tiles.store_tile(transposed_ptr + start, tl.trans(data), col, row, padded_cols, padded_rows, padded_rows)


@triton.jit
def summed_kernel(
    rows_ptr: tl.tensor,  # [P, at least cols], with rows `stride` apart
    slots_ptr: tl.tensor,  # int64 [tokens, TOP_K]
    out_ptr: tl.tensor,  # [tokens, cols]
    stride: tl.tensor,
    cols: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sum each token's TOP_K rows. A program handles WIDTH columns of one token."""
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for index in tl.static_range(TOP_K):
        row_ptr = rows_ptr + tl.load(slots_ptr + token * TOP_K + index) * stride
        total += tl.load(row_ptr + col, mask=col < cols, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * cols + col, total, mask=col < cols)


def cast(x: torch.Tensor, groups: Groups, gathers: bool, dtype: torch.dtype, layouts: Layouts) -> Cast:
    outputs, x = empty_cast(x, groups, dtype, layouts), tiles.kernel_input(x)
    experts, cols, is_stack = len(groups.ends), x.shape[-1], x.ndim == 3
    matrices, rows = (experts, x.shape[1]) if is_stack else (1, len(groups.tokens))
    amaxes = [
        x.new_zeros(count, dtype=torch.float32) if is_wanted else None
        for count, is_wanted in ((matrices * rows, layouts.straight), (experts * cols, layouts.transposed))
    ]
    inputs = (x, *((None, None) if is_stack else (groups.owners, groups.tokens)), *amaxes, rows, cols)

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (matrices * ceil_div(rows, tile["HEIGHT"]) * ceil_div(cols, tile["WIDTH"]),)

    with torch.cuda.device_of(x):
        grouped_amax_kernel[grid(AMAX_TILE)](*inputs, gathers, **AMAX_TILE)
        grouped_cast_kernel[grid(CAST_TILE)](
            *inputs, *outputs, padded(rows), padded(cols), torch.finfo(dtype).max, gathers, **CAST_TILE
        )
    return outputs


def summed(rows: torch.Tensor, slots: torch.Tensor, cols: int, dtype: torch.dtype) -> torch.Tensor:
    out = rows.new_empty((len(slots), cols), dtype=dtype)
    with torch.cuda.device_of(rows):
        summed_kernel[len(slots), ceil_div(cols, SUM_WIDTH)](
            rows, slots, out, rows.stride(0), cols, slots.shape[1], SUM_WIDTH, num_warps=4
        )
    return out
