"""Triton versions of the twins in `stacked`. The parts must be contiguous."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.layouts import Operand, padded
from fp8cli.kernels.rows_triton import launch_rows, read_chunk, write_row
from fp8cli.kernels.tiles_triton import magnitude_bits, multiplied, multiplier_and_scale, read_tile, store_tile

HEIGHT, WIDTH, WARPS = 128, 64, 4


def _three(parts: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[int]]:
    """Filled up with parts of no rows, so that one kernel serves any number."""
    spare = 3 - len(parts)
    return [*parts, *[parts[0]] * spare], [part.shape[0] for part in parts] + [0] * spare


@triton.jit
def straight_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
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
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    row_factors_ptr: tl.tensor,
    col_factors_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    c_rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each part begins a new tile. Only the last may have rows that are no multiple of 16."""
    band, first_col = tl.program_id(0) // tl.cdiv(cols, WIDTH), tl.program_id(0) % tl.cdiv(cols, WIDTH) * WIDTH
    a_bands, b_bands = tl.cdiv(a_rows, HEIGHT), tl.cdiv(b_rows, HEIGHT)
    x_ptr, rows, before = a_ptr, a_rows + 0 * band, 0 * band
    if band >= a_bands + b_bands:
        x_ptr, rows, before, band = c_ptr, c_rows + 0 * band, before + a_rows + b_rows, band - a_bands - b_bands
    elif band >= a_bands:
        x_ptr, rows, before, band = b_ptr, b_rows + 0 * band, before + a_rows, band - a_bands
    first_row = band * HEIGHT
    x = read_tile(x_ptr, first_row, first_col, rows, cols, cols, HEIGHT, WIDTH).to(tl.float32)
    if row_factors_ptr is not None:
        row, col = first_row + tl.arange(0, HEIGHT), first_col + tl.arange(0, WIDTH)
        x *= tl.load(row_factors_ptr + row, mask=row < rows, other=0.0)[:, None]
        x *= tl.load(col_factors_ptr + col, mask=col < cols, other=0.0).to(tl.float32)[None, :]
        x = tl.where((row < rows)[:, None], x, 0.0)  # not -0
    bits = magnitude_bits(tl.load(amax_ptr))
    multiplier, scale = multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
    data = tl.trans(multiplied(x, multiplier, bits, LIMIT))
    store_tile(data_ptr + before // 16 * 16, data, first_col, first_row, cols, (rows + 15) // 16 * 16, padded_rows)


def cast_straight(parts: Sequence[torch.Tensor], how: RowCast) -> Operand:
    three, rows = _three(parts)
    outputs = how.empty(parts[0], sum(rows), parts[0].shape[1])
    launch_rows(straight_kernel, sum(rows), parts[0].shape[1], how, outputs, *three, *rows[:2])
    return outputs[0]


def cast_transposed(
    parts: Sequence[torch.Tensor],
    dtype: torch.dtype,
    amax: torch.Tensor,
    factors: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> Operand:
    three, rows = _three(parts)
    cols, padded_rows = parts[0].shape[1], padded(sum(rows))
    data, scale = amax.new_empty((cols, padded_rows), dtype=dtype), torch.empty_like(amax)
    tiles = sum(-(-count // HEIGHT) for count in rows) * -(-cols // WIDTH)
    inputs = (amax, *(factors or (None, None)), *three, *rows, cols, padded_rows)
    transposed_kernel[(tiles,)](data, scale, *inputs, torch.finfo(dtype).max, HEIGHT, WIDTH, num_warps=WARPS)
    return data, scale
