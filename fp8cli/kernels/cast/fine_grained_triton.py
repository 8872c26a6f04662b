"""Triton version of `cast_fine.cast_fine_reference`. Rows take a read of their own for maxima; blocks find theirs."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.strips_triton import cast_strips
from fp8cli.kernels.layouts import SCALES_ALIGNED, Cast, Layouts, empty_cast, padded
from fp8cli.kernels.tiles_triton import (
    TILE,
    kernel_input,
    load_tile,
    magnitude_bits,
    multiplied,
    multiplier_and_scale,
    scaled_by_row,
    store_tile,
    tile_count,
    update_amax,
    update_row_amaxes,
)

ALIGNED = tl.constexpr(SCALES_ALIGNED)
# Left alone, the compiler takes so many registers for a whole tile's maximum that one program fills a multiprocessor.
SQUARE_OPTIONS = {"maxnreg": 128}

# In the helpers, AXIS is the tile's axis that the copy contracts over: 1 for the straight one, 0 for the transposed.
# `first_row`, `first_inner`, `rows` and `inner` are the copy's own.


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
        update_row_amaxes(amaxes_ptr, bits, first_row, rows, AXIS)
    else:
        update_amax(amaxes_ptr, tl.max(bits))


@triton.jit
def row_amax_kernel(
    x_ptr: tl.tensor,
    straight_amaxes_ptr: tl.tensor,
    transposed_amaxes_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    STRAIGHT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The maxima start as zeros. Integer atomics give the same bits in any order."""
    x, first_row, first_col = load_tile(x_ptr, rows, cols, TILE)
    bits = magnitude_bits(x)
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
    """Writes the tile's scales, and returns its scaled values."""
    if GRANULARITY == "tensor":
        bits = magnitude_bits(tl.load(amaxes_ptr))
        multiplier, scale = multiplier_and_scale(bits, LIMIT)
        tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
        data = multiplied(x, multiplier, bits, LIMIT)
    elif GRANULARITY == "row":
        data = scaled_by_row(x, amaxes_ptr, scale_ptr, first_row, first_inner == 0, unpadded_rows, rows, LIMIT, AXIS)
    else:
        bits = tl.max(magnitude_bits(x))
        multiplier, scale = multiplier_and_scale(bits, LIMIT)
        # The last square of a row also writes the zeros after its scale.
        block, blocks = first_inner // TILE, inner // TILE
        slot, stride = block + tl.arange(0, ALIGNED), tl.cdiv(blocks, ALIGNED) * ALIGNED
        is_mine = (slot == block) | ((block == blocks - 1) & (slot < stride))
        tl.store(scale_ptr + first_row // TILE * stride + slot, tl.where(slot == block, scale, 0.0), mask=is_mine)
        data = multiplied(x, multiplier, bits, LIMIT)
    return data


@triton.jit
def cast_fine_kernel(
    x_ptr: tl.tensor,
    straight_amaxes_ptr: tl.tensor,
    transposed_amaxes_ptr: tl.tensor,
    straight_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    straight_scale_ptr: tl.tensor,
    transposed_scale_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    straight_rows: tl.tensor,
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    LIMIT: tl.constexpr,
    STRAIGHT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """STRAIGHT and TRANSPOSED are each layout's granularity (tensor, row or 128x128), or None."""
    x, row, col = load_tile(x_ptr, rows, cols, TILE)
    if STRAIGHT is not None:
        amaxes, scale = straight_amaxes_ptr, straight_scale_ptr
        data = _scaled(x, amaxes, scale, row, col, rows, straight_rows, padded_cols, LIMIT, STRAIGHT, 1, TILE)
        store_tile(straight_ptr, data, row, col, straight_rows, padded_cols, padded_cols)
    if TRANSPOSED is not None:
        amaxes, scale = transposed_amaxes_ptr, transposed_scale_ptr
        data = _scaled(x, amaxes, scale, col, row, cols, padded_cols, padded_rows, LIMIT, TRANSPOSED, 0, TILE)
        store_tile(transposed_ptr, tl.trans(data), col, row, padded_cols, padded_rows, padded_rows)


def cast(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, *amaxes: torch.Tensor) -> Cast:
    if layouts.granularities[0] in ("1x128", "mx", "mx-swizzled"):
        return cast_strips(x, dtype, layouts)
    x = kernel_input(x)
    rows, cols = x.shape
    padded_rows, padded_cols = padded(rows, layouts.multiple), padded(cols, layouts.multiple)
    granularities = (
        layouts.granularities[0] if layouts.straight else None,
        layouts.granularities[1] if layouts.transposed else None,
    )
    grid, outputs, is_square = (tile_count(rows, cols),), empty_cast(x, dtype, layouts), "128x128" in granularities
    with torch.cuda.device_of(x):
        if is_square:
            amaxes = (x,)  # unused
        elif not amaxes:
            both = x.new_zeros(padded_rows + padded_cols, dtype=torch.float32)
            amaxes = (both, both[padded_rows:])
            row_amax_kernel[grid](x, *amaxes, rows, cols, *granularities, TILE, num_warps=8)
        cast_fine_kernel[grid](
            x,
            amaxes[0],
            amaxes[-1],
            *outputs,
            rows,
            cols,
            padded_rows if layouts.pad_rows else rows,
            padded_rows,
            padded_cols,
            torch.finfo(dtype).max,
            *granularities,
            TILE,
            num_warps=8,
            **(SQUARE_OPTIONS if is_square and not torch.version.hip else {}),
        )
    return outputs
