"""Triton version of `cast_fine_reference`. Row scales need a first pass for their amaxes; block scales do not."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.cast.strips_triton import cast_strips
from fp8cli.kernels.layouts import SCALES_ALIGNED, Cast, Layouts, empty_cast, padded
from fp8cli.kernels.tiles_triton import TILE

ALIGNED = tl.constexpr(SCALES_ALIGNED)
# Without this cap, a whole tile's amax takes so many registers that one program fills a multiprocessor.
SQUARE_OPTIONS = {"maxnreg": 128}

# In the helpers, AXIS is the tile's axis that the copy contracts over: 1 if it is straight, 0 if transposed.
# `first_row`, `first_inner`, `rows` and `inner` refer to the copy [rows, inner], not to the input.


@triton.jit
def _update_amaxes(
    amaxes_ptr: tl.tensor,
    bits: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    GRANULARITY: tl.constexpr,
    AXIS: tl.constexpr,
) -> None:
    if GRANULARITY == "row":
        tiles.update_row_amaxes(amaxes_ptr, bits, first_row, rows, AXIS)
    else:
        tiles.update_amax(amaxes_ptr, tl.max(bits))


@triton.jit
def row_amax_kernel(
    x_ptr: tl.tensor,  # [rows, cols]
    straight_amaxes_ptr: tl.tensor,  # float32 [rows] for "row", [] for "tensor"
    transposed_amaxes_ptr: tl.tensor,  # float32 [cols] for "row", [] for "tensor"
    rows: tl.tensor,
    cols: tl.tensor,
    STRAIGHT: tl.constexpr,  # the copy's granularity, or None to skip it
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Find the amaxes of both copies, which must start as zeros. A program folds in one [TILE, TILE] tile."""
    x, first_row, first_col = tiles.load_tile(x_ptr, rows, cols, TILE)
    bits = tiles.magnitude_bits(x)
    if STRAIGHT is not None:
        _update_amaxes(straight_amaxes_ptr, bits, first_row, rows, STRAIGHT, 1)
    if TRANSPOSED is not None:
        _update_amaxes(transposed_amaxes_ptr, bits, first_col, cols, TRANSPOSED, 0)


@triton.jit
def _scaled(
    x: tl.tensor,
    amaxes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    first_row: tl.tensor,
    first_inner: tl.tensor,
    unpadded_rows: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    LIMIT: tl.constexpr,
    GRANULARITY: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Write the tile's scales, and return its scaled values."""
    if GRANULARITY == "tensor":
        bits = tiles.magnitude_bits(tl.load(amaxes_ptr))
        multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
        tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
        data = tiles.multiplied(x, multiplier, bits, LIMIT)
    elif GRANULARITY == "row":
        is_first = first_inner == 0
        data = tiles.scaled_by_row(x, amaxes_ptr, scale_ptr, first_row, is_first, unpadded_rows, rows, LIMIT, AXIS)
    else:
        bits = tl.max(tiles.magnitude_bits(x))
        multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
        # The last block of a row also writes the zeros that pad the row of scales.
        block, blocks = first_inner // TILE, inner // TILE
        slot, stride = block + tl.arange(0, ALIGNED), tl.cdiv(blocks, ALIGNED) * ALIGNED
        is_written = (slot == block) | ((block == blocks - 1) & (slot < stride))
        tl.store(scale_ptr + first_row // TILE * stride + slot, tl.where(slot == block, scale, 0.0), mask=is_written)
        data = tiles.multiplied(x, multiplier, bits, LIMIT)
    return data


@triton.jit
def cast_fine_kernel(
    x_ptr: tl.tensor,  # [rows, cols]
    straight_amaxes_ptr: tl.tensor,  # both as from `row_amax_kernel`; unused for "128x128"
    transposed_amaxes_ptr: tl.tensor,
    straight_ptr: tl.tensor,  # float8 [straight_rows, padded_cols]
    transposed_ptr: tl.tensor,  # float8 [padded_cols, padded_rows]
    straight_scale_ptr: tl.tensor,  # both float32, shaped by `scale_shape`
    transposed_scale_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    straight_rows: tl.tensor,
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    LIMIT: tl.constexpr,
    STRAIGHT: tl.constexpr,  # the copy's granularity ("tensor", "row" or "128x128"), or None to skip it
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Cast x to float8 by row, tensor or 128x128 block. A program writes one [TILE, TILE] tile to each copy."""
    x, row, col = tiles.load_tile(x_ptr, rows, cols, TILE)
    if STRAIGHT is not None:
        amaxes, scale = straight_amaxes_ptr, straight_scale_ptr
        data = _scaled(x, amaxes, scale, row, col, rows, straight_rows, padded_cols, LIMIT, STRAIGHT, 1, TILE)
        tiles.store_tile(straight_ptr, data, row, col, straight_rows, padded_cols, padded_cols)
    if TRANSPOSED is not None:
        amaxes, scale = transposed_amaxes_ptr, transposed_scale_ptr
        data = _scaled(x, amaxes, scale, col, row, cols, padded_cols, padded_rows, LIMIT, TRANSPOSED, 0, TILE)
        tiles.store_tile(transposed_ptr, tl.trans(data), col, row, padded_cols, padded_rows, padded_rows)


def cast(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, *amaxes: torch.Tensor) -> Cast:
    if layouts.granularities[0] in ("1x128", "mx", "mx-swizzled"):
        return cast_strips(x, dtype, layouts)
    x = tiles.kernel_input(x)
    rows, cols = x.shape
    padded_rows, padded_cols = padded(rows, layouts.multiple), padded(cols, layouts.multiple)
    granularities = [x if wanted else None for x, wanted in zip(layouts.granularities, layouts[:2], strict=True)]
    grid, outputs = (tiles.tile_count(rows, cols),), empty_cast(x, dtype, layouts)
    is_square = "128x128" in granularities
    with torch.cuda.device_of(x):
        if is_square:
            amaxes = (x,)  # The kernel reads no amaxes.
        elif not amaxes:
            both = x.new_zeros(padded_rows + padded_cols, dtype=torch.float32)
            amaxes = (both, both[padded_rows:])
            row_amax_kernel[grid](x, *amaxes, rows, cols, *granularities, TILE, num_warps=8)
        pointers = (x, amaxes[0], amaxes[-1], *outputs)
        sizes = (rows, cols, padded_rows if layouts.pad_rows else rows, padded_rows, padded_cols)
        options = SQUARE_OPTIONS if is_square and not torch.version.hip else {}
        cast_fine_kernel[grid](*pointers, *sizes, torch.finfo(dtype).max, *granularities, TILE, num_warps=8, **options)
    return outputs
