"""Triton versions of the casts in `stacked`. The parts must be contiguous."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.layouts import Operand, padded
from fp8cli.kernels.rows_triton import launch_rows, read_chunk, write_row
from fp8cli.kernels.tiles_triton import magnitude_bits, multiplied, multiplier_and_scale, read_tile, store_tile

HEIGHT, WIDTH, WARPS = 128, 64, 4


def _three_parts(parts: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[int]]:
    """Return three parts and their row counts, padded with parts of no rows so that one kernel serves any number."""
    spare = 3 - len(parts)
    return [*parts, *[parts[0]] * spare], [part.shape[0] for part in parts] + [0] * spare


@triton.jit
def straight_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    a_ptr: tl.tensor,  # [a_rows, WIDTH]
    b_ptr: tl.tensor,  # [b_rows, WIDTH]
    c_ptr: tl.tensor,  # [the remaining rows, WIDTH]
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Cast a, b and c, stacked by rows. A program handles one row. `write_row` describes the outputs."""
    row = tl.program_id(0).to(tl.int64)
    if row < a_rows:
        row_ptr = a_ptr + row * WIDTH
    elif row < a_rows + b_rows:
        row_ptr = b_ptr + (row - a_rows) * WIDTH
    else:
        row_ptr = c_ptr + (row - a_rows - b_rows) * WIDTH
    chunks: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, CHUNK):
        chunks += (read_chunk(row_ptr, start, WIDTH, CHUNK),)
    write_row(data_ptr, scale_ptr, amax_ptr, plain_ptr, chunks, STEP, LIMIT, WIDTH, CHUNK)


@triton.jit
def transposed_kernel(
    data_ptr: tl.tensor,  # float8 [cols, padded_rows]
    scale_ptr: tl.tensor,  # float32 []
    amax_ptr: tl.tensor,  # float32 [], an input
    row_factors_ptr: tl.tensor,  # float32 [rows] for a single part, or None
    col_factors_ptr: tl.tensor,  # [cols], or None
    a_ptr: tl.tensor,  # [a_rows, cols], and likewise b and c
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    a_rows: tl.tensor,  # a multiple of 16, in every part but the last
    b_rows: tl.tensor,
    c_rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Cast a, b and c, stacked by rows, and transpose. A program handles one [HEIGHT, WIDTH] tile of one part."""
    band, first_col = tl.program_id(0) // tl.cdiv(cols, WIDTH), tl.program_id(0) % tl.cdiv(cols, WIDTH) * WIDTH
    a_bands, b_bands = tl.cdiv(a_rows, HEIGHT), tl.cdiv(b_rows, HEIGHT)
    x_ptr, rows, start = a_ptr, a_rows + 0 * band, 0 * band
    if band >= a_bands + b_bands:
        x_ptr, rows, start, band = c_ptr, c_rows + 0 * band, start + a_rows + b_rows, band - a_bands - b_bands
    elif band >= a_bands:
        x_ptr, rows, start, band = b_ptr, b_rows + 0 * band, start + a_rows, band - a_bands
    first_row = band * HEIGHT
    x = read_tile(x_ptr, first_row, first_col, rows, cols, cols, HEIGHT, WIDTH).to(tl.float32)
    if row_factors_ptr is not None:
        row, col = first_row + tl.arange(0, HEIGHT), first_col + tl.arange(0, WIDTH)
        x *= tl.load(row_factors_ptr + row, mask=row < rows, other=0.0)[:, None]
        x *= tl.load(col_factors_ptr + col, mask=col < cols, other=0.0).to(tl.float32)[None, :]
        x = tl.where((row < rows)[:, None], x, 0.0)  # The padding must be +0, not -0.
    bits = magnitude_bits(tl.load(amax_ptr))
    multiplier, scale = multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
    data = tl.trans(multiplied(x, multiplier, bits, LIMIT))
    store_tile(data_ptr + start // 16 * 16, data, first_col, first_row, cols, (rows + 15) // 16 * 16, padded_rows)


def cast_straight(parts: Sequence[torch.Tensor], row_cast: RowCast) -> Operand:
    three, rows = _three_parts(parts)
    outputs = row_cast.empty(parts[0], sum(rows), parts[0].shape[1])
    launch_rows(straight_kernel, sum(rows), parts[0].shape[1], row_cast, outputs, *three, *rows[:2])
    return outputs[0]


def cast_transposed(
    parts: Sequence[torch.Tensor],
    dtype: torch.dtype,
    amax: torch.Tensor,
    factors: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> Operand:
    three, rows = _three_parts(parts)
    cols, padded_rows = parts[0].shape[1], padded(sum(rows))
    data, scale = amax.new_empty((cols, padded_rows), dtype=dtype), torch.empty_like(amax)
    tiles = sum(-(-count // HEIGHT) for count in rows) * -(-cols // WIDTH)
    inputs = (amax, *(factors or (None, None)), *three, *rows, cols, padded_rows)
    transposed_kernel[(tiles,)](data, scale, *inputs, torch.finfo(dtype).max, HEIGHT, WIDTH, num_warps=WARPS)
    return data, scale
