"""Triton version of `cast.cast_twin`."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast import SMALLEST_MAXIMUM, Cast, Layouts, empty_cast, padded

TILE = 128
PARTIAL_MAXIMA = 512
MAXIMUM_BLOCK = 8192


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    # As integers, magnitudes keep their order and NaN sorts above inf. That spares the NaN-propagating
    # float maximum, which Triton 3.8 has miscompiled beside a transposed one-byte store.
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def maxima_kernel(x_ptr: tl.tensor, maxima_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One partial maximum a program. The cast finishes the reduction, so nothing needs atomics or zeroing."""
    largest = tl.zeros((BLOCK,), tl.int32)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < size:
        offsets = start + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, _magnitude_bits(tl.load(x_ptr + offsets, mask=offsets < size, other=0.0)))
        start += tl.num_programs(0) * BLOCK
    tl.store(maxima_ptr + tl.program_id(0), tl.max(largest).to(tl.float32, bitcast=True))


@triton.jit
def store_tile(
    out_ptr: tl.tensor,
    tile: tl.tensor,
    first_row: tl.tensor,
    first_col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Rounds a square float32 tile, and writes the part of it that lies inside a row-major [rows, cols] matrix."""
    row, col = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inside = (first_row + row < rows) & (first_col + col < cols)
    # The `where` keeps the compiler from merging the conversions of two stores. When one float8 conversion feeds
    # both a straight and a transposed store, ptxas 12.8 fills part of the transposed one from stale registers.
    data = tl.where(inside, tile, 0.0).to(out_ptr.dtype.element_ty)
    # Only the tile's corner needs 64 bits.
    corner = out_ptr + first_row.to(tl.int64) * stride + first_col
    tl.store(corner + (row * stride + col), data, mask=inside)


@triton.jit
def cast_kernel(
    x_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    straight_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    straight_rows: tl.tensor,
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    LIMIT: tl.constexpr,
    SMALLEST: tl.constexpr,
    MAXIMA: tl.constexpr,
    STRAIGHT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(padded_cols, TILE)
    first_row = tl.program_id(0) // tiles_across * TILE
    first_col = tl.program_id(0) % tiles_across * TILE
    row, col = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    corner = x_ptr + first_row.to(tl.int64) * cols + first_col
    x = tl.load(corner + (row * cols + col), mask=(first_row + row < rows) & (first_col + col < cols), other=0.0)

    bits = tl.max(_magnitude_bits(tl.load(maxima_ptr + tl.arange(0, MAXIMA))))
    finite = bits < 0x7F800000
    maximum = tl.maximum(bits.to(tl.float32, bitcast=True), tl.full((), SMALLEST, tl.float32))
    multiplier = tl.div_rn(tl.full((), LIMIT, tl.float32), maximum)
    if tl.program_id(0) == 0:
        tl.store(scale_ptr, tl.where(finite, tl.div_rn(tl.full((), 1.0, tl.float32), multiplier), float("nan")))

    scaled = tl.minimum(tl.maximum(x.to(tl.float32) * multiplier, -LIMIT), LIMIT)
    data = tl.where(finite, scaled, 0.0)
    if STRAIGHT:
        store_tile(straight_ptr, data, first_row, first_col, straight_rows, padded_cols, padded_cols, TILE)
    if TRANSPOSED:
        store_tile(transposed_ptr, tl.trans(data), first_col, first_row, padded_cols, padded_rows, padded_rows, TILE)


def tile_count(rows: int, cols: int) -> int:
    return -(-rows // TILE) * -(-cols // TILE)


def cast(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, maximum: torch.Tensor | None = None) -> Cast:
    x = x.contiguous()
    rows, cols = x.shape
    padded_rows, padded_cols = padded(rows), padded(cols)
    straight, transposed, scale = empty_cast(x, dtype, layouts)
    with torch.cuda.device_of(x):
        if maximum is None:
            maximum = x.new_empty(PARTIAL_MAXIMA, dtype=torch.float32)
            maxima_kernel[(PARTIAL_MAXIMA,)](x, maximum, rows * cols, MAXIMUM_BLOCK, num_warps=8)
        cast_kernel[(tile_count(rows, cols),)](
            x,
            maximum,
            straight,
            transposed,
            scale,
            rows,
            cols,
            padded_rows if layouts.pad_rows else rows,
            padded_rows,
            padded_cols,
            torch.finfo(dtype).max,
            SMALLEST_MAXIMUM,
            maximum.numel(),
            layouts.straight,
            layouts.transposed,
            TILE,
            num_warps=8,
        )
    return straight, transposed, scale
