"""Triton versions of the twins in `cast`."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.layouts import Cast, Layouts, empty_cast, padded
from fp8cli.kernels.tiles_triton import (
    INF_BITS,
    TILE,
    kernel_input,
    load_tile,
    magnitude_bits,
    multiplied,
    multiplier_and_scale,
    store_tile,
    tile_count,
    update_amax,
)

PARTIAL_AMAXES = 512
AMAX_BLOCK = 8192

NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def amax_kernel(
    x_ptr: tl.tensor,
    amaxes_ptr: tl.tensor,
    history_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    size: tl.tensor,
    HISTORY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One partial maximum a program; the cast finishes the reduction. A history that is not empty spares the read."""
    largest = tl.zeros((BLOCK,), tl.int32)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    if HISTORY:
        remembered = tl.max(magnitude_bits(tl.load(history_ptr + tl.arange(0, HISTORY))))
        largest += remembered
        start = tl.where(remembered > 0, size, start)
        if tl.program_id(0) == 0:  # for the cast's atomics
            tl.store(scale_ptr, 0.0)
            tl.store(seen_ptr, 0.0)
    while start < size:
        offsets = start + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, magnitude_bits(tl.load(x_ptr + offsets, mask=offsets < size, other=0.0)))
        start += tl.num_programs(0) * BLOCK
    tl.store(amaxes_ptr + tl.program_id(0), tl.max(largest).to(tl.float32, bitcast=True))


@triton.jit
def cast_kernel(
    x_ptr: tl.tensor,
    amaxes_ptr: tl.tensor,
    straight_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    straight_rows: tl.tensor,
    padded_rows: tl.tensor,
    padded_cols: tl.tensor,
    LIMIT: tl.constexpr,
    AMAXES: tl.constexpr,
    STRAIGHT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DELAYED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    x, first_row, first_col = load_tile(x_ptr, rows, cols, TILE)
    bits = tl.max(magnitude_bits(tl.load(amaxes_ptr + tl.arange(0, AMAXES))))
    multiplier, scale = multiplier_and_scale(bits, LIMIT)
    if DELAYED:
        seen = tl.minimum(tl.max(magnitude_bits(x)), INF_BITS)
        update_amax(seen_ptr, seen)
        if (tl.program_id(0) == 0) | (seen == INF_BITS):
            scale_bits = tl.where(seen == INF_BITS, NAN_BITS, magnitude_bits(scale))
            update_amax(scale_ptr, scale_bits)
        x = tl.where(x == x, x, 0.0)
    elif tl.program_id(0) == 0:
        tl.store(scale_ptr, scale)

    data = multiplied(x, multiplier, bits, LIMIT)
    if STRAIGHT:
        store_tile(straight_ptr, data, first_row, first_col, straight_rows, padded_cols, padded_cols)
    if TRANSPOSED:
        store_tile(transposed_ptr, tl.trans(data), first_col, first_row, padded_cols, padded_rows, padded_rows)


def cast(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, known: torch.Tensor | None = None) -> Cast:
    """`known` is the maximum; for the delayed granularity it is the history, whose length is a power of two."""
    x = kernel_input(x)
    rows, cols = x.shape
    padded_rows, padded_cols = padded(rows), padded(cols)
    outputs = straight, transposed, scale, *rest = empty_cast(x, dtype, layouts)
    amaxes, history, seen = (None, known, rest[0]) if rest else (known, None, None)
    with torch.cuda.device_of(x):
        if amaxes is None:
            amaxes = x.new_empty(PARTIAL_AMAXES, dtype=torch.float32)
            length = 0 if history is None else history.numel()
            amax_kernel[(PARTIAL_AMAXES,)](
                x, amaxes, history, scale, seen, rows * cols, length, AMAX_BLOCK, num_warps=8
            )
        cast_kernel[(tile_count(rows, cols),)](
            x,
            amaxes,
            straight,
            transposed,
            scale,
            seen,
            rows,
            cols,
            padded_rows if layouts.pad_rows else rows,
            padded_rows,
            padded_cols,
            torch.finfo(dtype).max,
            amaxes.numel(),
            layouts.straight,
            layouts.transposed,
            seen is not None,
            TILE,
            num_warps=8,
        )
    return outputs
