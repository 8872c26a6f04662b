"""Triton versions of the casts in `stacked`. The parts must be contiguous."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.stacked import Gradient, RowCast
from fp8cli.kernels.cast.tensorwise_triton import partial_amaxes
from fp8cli.kernels.fused.normalizing import Norm, Statistics
from fp8cli.kernels.layouts import Operand, ceil_div, padded
from fp8cli.kernels.rows_triton import launch_rows, read_chunk, write_row
from fp8cli.kernels.tiles_triton import (
    TILE,
    magnitude_bits,
    multiplied,
    multiplier_and_scale,
    program_from_the_end,
    read_tile,
    store_tile,
)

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
    row = program_from_the_end().to(tl.int64)
    if row < a_rows:
        row_ptr = a_ptr + row * WIDTH
    elif row < a_rows + b_rows:
        row_ptr = b_ptr + (row - a_rows) * WIDTH
    else:
        row_ptr = c_ptr + (row - a_rows - b_rows) * WIDTH
    chunks: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, CHUNK):
        chunks += (read_chunk(row_ptr, start, WIDTH, CHUNK),)
    write_row(data_ptr, scale_ptr, amax_ptr, chunks, STEP, LIMIT, WIDTH, CHUNK)


@triton.jit
def transposed_kernel(
    data_ptr: tl.tensor,  # float8 [cols, padded_rows]
    scale_ptr: tl.tensor,  # float32 []
    amax_ptr: tl.tensor,  # float32 [], an input
    inverse_rms_ptr: tl.tensor,  # float32 [rows], to recompute the norm of a single part, or None
    mean_ptr: tl.tensor,  # likewise
    weight_ptr: tl.tensor,  # the norm's, [cols], or None
    bias_ptr: tl.tensor,  # likewise
    OFFSET: tl.constexpr,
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
    if inverse_rms_ptr is not None:
        row, col = first_row + tl.arange(0, HEIGHT), first_col + tl.arange(0, WIDTH)
        if mean_ptr is not None:
            x -= tl.load(mean_ptr + row, mask=row < rows, other=0.0)[:, None]
        x *= tl.load(inverse_rms_ptr + row, mask=row < rows, other=0.0)[:, None]
        if weight_ptr is not None:
            x *= tl.load(weight_ptr + col, mask=col < cols, other=0.0).to(tl.float32)[None, :] + OFFSET
        if bias_ptr is not None:
            x += tl.load(bias_ptr + col, mask=col < cols, other=0.0).to(tl.float32)[None, :]
        x = tl.where((row < rows)[:, None], x, 0.0)  # The padding must be +0, not -0.
    bits = magnitude_bits(tl.load(amax_ptr))
    multiplier, scale = multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
    data = tl.trans(multiplied(x, multiplier, bits, LIMIT))
    store_tile(data_ptr + start // 16 * 16, data, first_col, first_row, cols, (rows + 15) // 16 * 16, padded_rows)


@triton.jit
def largest_amax(amaxes_ptrs: tl.tuple, COUNTS: tl.constexpr) -> tl.tensor:
    """Return the bits of the largest of all the parts' amaxes."""
    bits = 0
    for part in tl.static_range(len(amaxes_ptrs)):
        bits = tl.maximum(bits, tl.max(magnitude_bits(tl.load(amaxes_ptrs[part] + tl.arange(0, COUNTS[part])))))
    return bits


@triton.jit
def strip_of_parts(part_ptrs: tl.tuple, widths: tl.tuple, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's part, its width, the strip's first column in it, and the columns of earlier parts."""
    start, strips_before = 0, 0
    x_ptr, width, strip, out_col = part_ptrs[0], widths[0], 0, 0
    for part in tl.static_range(len(part_ptrs)):
        is_reached = tl.program_id(0) >= strips_before
        x_ptr, width = tl.where(is_reached, part_ptrs[part], x_ptr), tl.where(is_reached, widths[part], width)
        out_col = tl.where(is_reached, start, out_col)
        strip = tl.where(is_reached, tl.program_id(0) - strips_before, strip)
        start, strips_before = start + widths[part], strips_before + tl.cdiv(widths[part], WIDTH)
    return x_ptr, width // 16 * 16, strip * WIDTH, out_col // 16 * 16  # The rounding shows the compiler the alignment.


@triton.jit
def gradients_kernel(
    part_ptrs: tl.tuple,  # each [rows, its columns]
    amaxes_ptrs: tl.tuple,  # for each part, float32 [its count], of which the largest is its amax
    straight_ptr: tl.tensor,  # float8 [rows, cols]
    transposed_ptr: tl.tensor,  # float8 [cols, padded_rows], or None
    plain_ptr: tl.tensor,  # [rows, cols] in high precision, or None
    scale_ptr: tl.tensor,  # float32 []
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    widths: tl.tuple,  # each part's columns
    COUNTS: tl.constexpr,  # how many amaxes each part has
    LIMIT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Cast the parts side by side. A program handles one [TILE, TILE] tile of one part."""
    x_ptr, width, first_col, out_col = strip_of_parts(part_ptrs, widths, TILE)
    bits, first_row = largest_amax(amaxes_ptrs, COUNTS), tl.program_id(1) * TILE
    x = read_tile(x_ptr, first_row, first_col, rows, width, width, TILE, TILE).to(tl.float32)
    multiplier, scale = multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=tl.program_id(0) + tl.program_id(1) == 0)
    data = multiplied(x, multiplier, bits, LIMIT)
    store_tile(straight_ptr + out_col, data, first_row, first_col, rows, width, cols)
    if transposed_ptr is not None:
        part_ptr = transposed_ptr + tl.cast(out_col, tl.int64) * padded_rows
        store_tile(part_ptr, tl.trans(data), first_col, first_row, width, padded_rows, padded_rows)
    if plain_ptr is not None:
        store_tile(plain_ptr + out_col, x, first_row, first_col, rows, width, cols)


def cast_straight(parts: Sequence[torch.Tensor], row_cast: RowCast) -> Operand:
    three, rows = _three_parts(parts)
    operand = row_cast.empty(parts[0], sum(rows), parts[0].shape[1])
    launch_rows(straight_kernel, sum(rows), parts[0].shape[1], row_cast, operand, *three, *rows[:2])
    return operand


def cast_transposed(
    parts: Sequence[torch.Tensor],
    dtype: torch.dtype,
    amax: torch.Tensor,
    normed: tuple[Statistics, Norm] | None = None,
) -> Operand:
    three, rows = _three_parts(parts)
    cols, padded_rows = parts[0].shape[1], padded(sum(rows))
    data, scale = amax.new_empty((cols, padded_rows), dtype=dtype), torch.empty_like(amax)
    tiles = sum(ceil_div(count, HEIGHT) for count in rows) * ceil_div(cols, WIDTH)
    norm = (None,) * 5 if normed is None else (*normed[0], normed[1].weight, normed[1].bias, normed[1].offset)
    inputs = (amax, *norm, *three, *rows, cols, padded_rows)
    transposed_kernel[(tiles,)](data, scale, *inputs, torch.finfo(dtype).max, HEIGHT, WIDTH, num_warps=WARPS)
    return data, scale


def measured_amaxes(parts: Sequence[torch.Tensor], amaxes: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor, ...]:
    return tuple(partial_amaxes(x) if known is None else known for x, known in zip(parts, amaxes, strict=True))


def cast_gradients(
    parts: Sequence[torch.Tensor],
    amaxes: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    wants_transposed: bool,
    wants_plain: bool,
) -> Gradient:
    first, widths = parts[0], tuple(part.shape[1] for part in parts)
    rows, cols = len(first), sum(widths)
    measured = measured_amaxes(parts, amaxes)
    straight, scale = first.new_empty((rows, cols), dtype=dtype), first.new_empty((), dtype=torch.float32)
    transposed = straight.new_empty((cols, padded(rows))) if wants_transposed else None
    joined = first.new_empty((rows, cols)) if wants_plain and len(parts) > 1 else None
    pointers = (tuple(parts), measured, straight, transposed, joined, scale)
    constants = (tuple(x.numel() for x in measured), torch.finfo(dtype).max, TILE)
    grid = (sum(ceil_div(width, TILE) for width in widths), ceil_div(rows, TILE))
    gradients_kernel[grid](*pointers, rows, cols, padded(rows), widths, *constants, num_warps=8)
    plain = first if wants_plain and joined is None else joined
    return Gradient((straight, scale), None if transposed is None else (transposed, scale), plain)
