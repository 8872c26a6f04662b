"""The part of `fine_grained_triton` for scales that cover a short stretch of one row: 1x128 and MX.

A program casts one strip of one copy, because a whole tile in both layouts would need too many registers. The programs
of a tile start together, so all but the first read it from the cache.
"""

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.cast import fine_grained
from fp8cli.kernels.layouts import MX_BLOCK, SCALES_ALIGNED, Cast, Layouts, empty_cast, padded
from fp8cli.kernels.tiles_triton import TILE

STRIP, WARPS = 64, 4

MX = tl.constexpr(MX_BLOCK)
ALIGNED = tl.constexpr(SCALES_ALIGNED)
MANTISSA_BITS = tl.constexpr(fine_grained.MANTISSA_BITS)
MANTISSA_MASK = tl.constexpr(2**fine_grained.MANTISSA_BITS - 1)
EXPONENT_BIAS = tl.constexpr(fine_grained.EXPONENT_BIAS)
E8M0_NAN = tl.constexpr(fine_grained.E8M0_NAN)


@triton.jit
def _scaled_by_powers_of_two(x: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    blocks = tl.reshape(x, (x.shape[0], x.shape[1] // MX, MX))
    bits = tl.max(tiles.magnitude_bits(blocks), 2)
    smallest = tiles.magnitude_bits(tl.full((), tiles.SMALLEST, tl.float32))
    bounded = tl.minimum(tl.maximum(bits, smallest), tiles.INF_BITS)
    exponent = (bounded - tiles.magnitude_bits(tl.full((), LIMIT, tl.float32)) + MANTISSA_MASK) >> MANTISSA_BITS
    multiplier = ((-exponent + EXPONENT_BIAS) << MANTISSA_BITS).to(tl.float32, bitcast=True)
    data = tl.reshape(tiles.multiplied(blocks, multiplier[:, :, None], bits[:, :, None], LIMIT), x.shape)
    return data, tl.where(bits < tiles.INF_BITS, exponent + EXPONENT_BIAS, E8M0_NAN).to(tl.uint8)


@triton.jit
def _cast_strip(
    x: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    first_row: tl.tensor,
    first_inner: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    LIMIT: tl.constexpr,
    GRANULARITY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Scale and write `x`, a [STRIP, TILE] strip of the copy [rows, inner], and write its scales."""
    row = first_row + tl.arange(0, x.shape[0])
    if GRANULARITY == "1x128":
        bits = tl.max(tiles.magnitude_bits(x), 1)
        multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
        tl.store(scale_ptr + first_inner // TILE * rows + row, scale)
        data = tiles.multiplied(x, multiplier[:, None], bits[:, None], LIMIT)
    else:
        data, scale = _scaled_by_powers_of_two(x, LIMIT)
        if GRANULARITY == "mx":
            start = row * (inner // MX) + first_inner // MX
        else:  # One tile of values has exactly one of NVIDIA's tiles of scales.
            tile = first_row // TILE * tl.cdiv(inner, TILE) + first_inner // TILE
            start = tile * (TILE * ALIGNED) + row % 32 * 16 + row % TILE // 32 * ALIGNED
        tl.store(scale_ptr + start[:, None] + tl.arange(0, ALIGNED)[None, :], scale)
    tiles.store_tile(out_ptr, data, first_row, first_inner, rows, inner, inner)


@triton.jit
def cast_strips_kernel(
    x_ptr: tl.tensor,  # [rows, cols]
    straight_ptr: tl.tensor,  # float8 [padded_rows, padded_cols]
    transposed_ptr: tl.tensor,  # float8 [padded_cols, padded_rows]
    straight_scale_ptr: tl.tensor,  # both shaped by `scale_shape`
    transposed_scale_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    LIMIT: tl.constexpr,
    GRANULARITY: tl.constexpr,  # "1x128", "mx" or "mx-swizzled"
    STRAIGHT: tl.constexpr,  # programs per [TILE, TILE] tile that write this copy; 0 to skip it
    TRANSPOSED: tl.constexpr,
    STRIP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Cast x to float8 with 1x128 or MX scales. A program writes one [STRIP, TILE] strip of one copy."""
    tile, part = tl.program_id(0) // (STRAIGHT + TRANSPOSED), tl.program_id(0) % (STRAIGHT + TRANSPOSED)
    top, left = tile // tl.cdiv(cols, TILE) * TILE, tile % tl.cdiv(cols, TILE) * TILE
    across, along = tl.arange(0, STRIP)[:, None], tl.arange(0, TILE)[None, :]
    if STRAIGHT and part < STRAIGHT:
        row = top + part * STRIP
        inside = (row + across < rows) & (left + along < cols)
        x = tl.load(x_ptr + row.to(tl.int64) * cols + left + (across * cols + along), mask=inside, other=0.0)
        _cast_strip(x, straight_ptr, straight_scale_ptr, row, left, padded_rows, padded_cols, LIMIT, GRANULARITY, TILE)
    if TRANSPOSED and part >= STRAIGHT:
        col = left + (part - STRAIGHT) * STRIP
        inside = (top + along < rows) & (col + across < cols)
        x = tl.load(x_ptr + top.to(tl.int64) * cols + col + (along * cols + across), mask=inside, other=0.0)
        _cast_strip(
            x, transposed_ptr, transposed_scale_ptr, col, top, padded_cols, padded_rows, LIMIT, GRANULARITY, TILE
        )


def cast_strips(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts) -> Cast:
    x = tiles.kernel_input(x)
    rows, cols = x.shape
    programs = (TILE // STRIP * layouts.straight, TILE // STRIP * layouts.transposed)
    outputs, sizes = empty_cast(x, dtype, layouts), (padded(rows, layouts.multiple), padded(cols, layouts.multiple))
    constants = (torch.finfo(dtype).max, layouts.granularities[0], *programs, STRIP, TILE)
    grid = (tiles.tile_count(rows, cols) * sum(programs),)
    with torch.cuda.device_of(x):
        cast_strips_kernel[grid](x, *outputs, rows, cols, *sizes, *constants, num_warps=WARPS)
    return outputs
