"""Triton versions of the casts in `tensorwise`."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.layouts import Cast, Layouts, empty_cast, padded
from fp8cli.kernels.tiles_triton import TILE

PARTIAL_AMAXES = 512
AMAX_BLOCK = 8192

NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def amax_kernel(
    x_ptr: tl.tensor,  # [size]
    amaxes_ptr: tl.tensor,  # float32 [programs]
    history_ptr: tl.tensor,  # float32 [HISTORY]; unless it is all zeros, its amax is used and x is not read
    scale_ptr: tl.tensor,  # float32 []; zeroed if there is a history
    current_amax_ptr: tl.tensor,  # likewise
    size: tl.tensor,
    HISTORY: tl.constexpr,  # 0 without delayed scaling
    BLOCK: tl.constexpr,
) -> None:
    """Reduce x to one partial amax per program, which takes every `num_programs`-th block. The cast combines them."""
    running_amax = tl.zeros((BLOCK,), tl.int32)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    if HISTORY:
        past = tl.max(tiles.magnitude_bits(tl.load(history_ptr + tl.arange(0, HISTORY))))
        running_amax += past
        start = tl.where(past > 0, size, start)
        if tl.program_id(0) == 0:  # The cast updates both with atomics.
            tl.store(scale_ptr, 0.0)
            tl.store(current_amax_ptr, 0.0)
    while start < size:
        offsets = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offsets, mask=offsets < size, other=0.0)
        running_amax = tl.maximum(running_amax, tiles.magnitude_bits(x))
        start += tl.num_programs(0) * BLOCK
    tl.store(amaxes_ptr + tl.program_id(0), tl.max(running_amax).to(tl.float32, bitcast=True))


@triton.jit
def cast_kernel(
    x_ptr: tl.tensor,  # [rows, cols]
    amaxes_ptr: tl.tensor,  # float32 [AMAXES], of which the largest sets the scale
    straight_ptr: tl.tensor,  # float8 [straight_rows, padded_cols]
    transposed_ptr: tl.tensor,  # float8 [padded_cols, padded_rows]
    scale_ptr: tl.tensor,  # float32 []
    current_amax_ptr: tl.tensor,  # float32 [], for the amax of x if DELAYED
    center_ptr: tl.tensor,  # float32 [cols], to subtract from each row; or None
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
    """Cast x to float8 with one scale. A program writes one [TILE, TILE] tile to each requested copy."""
    x, first_row, first_col = tiles.load_tile(x_ptr, rows, cols, TILE)
    if center_ptr is not None:
        row, col = first_row + tl.arange(0, TILE), first_col + tl.arange(0, TILE)
        center = tl.load(center_ptr + col, mask=col < cols, other=0.0)
        x = tl.where((row < rows)[:, None], x.to(tl.float32) - center[None, :], 0.0)
    bits = tl.max(tiles.magnitude_bits(tl.load(amaxes_ptr + tl.arange(0, AMAXES))))
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    if DELAYED:
        current = tl.minimum(tl.max(tiles.magnitude_bits(x)), tiles.INF_BITS)
        tiles.update_amax(current_amax_ptr, current)
        if (tl.program_id(0) == 0) | (current == tiles.INF_BITS):
            scale_bits = tl.where(current == tiles.INF_BITS, NAN_BITS, tiles.magnitude_bits(scale))
            tiles.update_amax(scale_ptr, scale_bits)
        x = tl.where(x == x, x, 0.0)
    elif tl.program_id(0) == 0:
        tl.store(scale_ptr, scale)

    data = tiles.multiplied(x, multiplier, bits, LIMIT)
    if STRAIGHT:
        tiles.store_tile(straight_ptr, data, first_row, first_col, straight_rows, padded_cols, padded_cols)
    if TRANSPOSED:
        tiles.store_tile(transposed_ptr, tl.trans(data), first_col, first_row, padded_cols, padded_rows, padded_rows)


def partial_amaxes(
    x: torch.Tensor,
    history: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    current: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return float32 values whose largest is the amax of a contiguous x. The other arguments serve delayed scaling."""
    amaxes, length = x.new_empty(PARTIAL_AMAXES, dtype=torch.float32), 0 if history is None else history.numel()
    amax_kernel[(PARTIAL_AMAXES,)](x, amaxes, history, scale, current, x.numel(), length, AMAX_BLOCK, num_warps=8)
    return amaxes


def cast(
    x: torch.Tensor,
    dtype: torch.dtype,
    layouts: Layouts,
    known: torch.Tensor | None = None,
    center: torch.Tensor | None = None,
) -> Cast:
    """Cast `x`. `known` is its amax or, for delayed scaling, the amax history, whose length is a power of two."""
    x, center = tiles.kernel_input(x), None if center is None else tiles.kernel_input(center)
    rows, cols = x.shape
    padded_rows, padded_cols = padded(rows), padded(cols)
    outputs = straight, transposed, scale, *rest = empty_cast(x, dtype, layouts)
    amaxes, history, current = (None, known, rest[0]) if rest else (known, None, None)
    with torch.cuda.device_of(x):
        if amaxes is None:
            amaxes = partial_amaxes(x, history, None if history is None else scale, current)
        if center is not None:
            amaxes = amaxes + torch.linalg.vector_norm(center, torch.inf)
        pointers = (x, amaxes, straight, transposed, scale, current, center)
        sizes = (rows, cols, padded_rows if layouts.pad_rows else rows, padded_rows, padded_cols)
        constants = (torch.finfo(dtype).max, amaxes.numel(), layouts.straight, layouts.transposed, current is not None)
        cast_kernel[(tiles.tile_count(rows, cols),)](*pointers, *sizes, *constants, TILE, num_warps=8)
    return outputs
