"""Triton versions of the functions in `stacks`. A stack must be contiguous."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.layouts import Layouts, ceil_div
from fp8cli.kernels.moe.stacks import StackCast, estimated_amaxes

TILE = {"HEIGHT": 128, "WIDTH": 64, "num_warps": 8}
TILES_PER_RECAST = 16  # Few experts are cast again, so that launch has few programs.


@triton.jit
def stack_cast_kernel(
    stack_ptr: tl.tensor,  # [E, rows, cols]
    estimates_ptr: tl.tensor,  # float32 [E]
    excess_ptr: tl.tensor,  # float32 [E]: the amax of each expert that exceeds its estimate, and else zero
    straight_ptr: tl.tensor,  # float8 [E, rows, cols], or None
    transposed_ptr: tl.tensor,  # float8 [E, cols, rows], or None
    scales_ptr: tl.tensor,  # float32 [E]
    rows: tl.tensor,
    cols: tl.tensor,
    transposed_cols: tl.tensor,  # This equals `rows`. If the compiler knew, the stores would share their conversions.
    LIMIT: tl.constexpr,
    RECASTS: tl.constexpr,  # The first launch casts by the estimates and finds the excess. The second casts by that.
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Cast every `num_programs`-th [HEIGHT, WIDTH] tile of one expert."""
    expert = tl.program_id(1)
    start = expert.to(tl.int64) * rows * cols
    bits = tiles.magnitude_bits(tl.load((excess_ptr if RECASTS else estimates_ptr) + expert))
    if RECASTS and bits == 0:
        return
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(scales_ptr + expert, scale, mask=tl.program_id(0) == 0)
    for tile in range(tl.program_id(0), tl.cdiv(rows, HEIGHT) * tl.cdiv(cols, WIDTH), tl.num_programs(0)):
        index = tl.cast(tile, tl.int32)
        row, col = index // tl.cdiv(cols, WIDTH) * HEIGHT, index % tl.cdiv(cols, WIDTH) * WIDTH
        x = tiles.read_tile(stack_ptr + start, row, col, rows, cols, cols, HEIGHT, WIDTH).to(tl.float32)
        data = tl.where(bits < tiles.INF_BITS, x * multiplier, 0.0)  # What overflows is written again.
        if straight_ptr is not None:
            tiles.store_tile(straight_ptr + start, data, row, col, rows, cols, cols)
        if transposed_ptr is not None:
            tiles.store_tile(transposed_ptr + start, tl.trans(data), col, row, cols, transposed_cols, rows)
        if not RECASTS:
            amax = tl.max(tiles.magnitude_bits(x))
            if amax > bits:
                tiles.update_amax(excess_ptr + expert, amax)


def _launch(stack: torch.Tensor, estimates: torch.Tensor, dtype: torch.dtype, layouts: Layouts, passes: int) -> Any:
    experts, rows, cols = stack.shape
    straight = torch.empty_like(stack, dtype=dtype) if layouts.straight else None
    flipped = stack.new_empty((experts, cols, rows), dtype=dtype) if layouts.transposed else None
    result, excess = StackCast(straight, flipped, torch.empty_like(estimates)), torch.zeros_like(estimates)
    count = ceil_div(rows, TILE["HEIGHT"]) * ceil_div(cols, TILE["WIDTH"])
    for recasts in (False, True)[:passes]:
        grid = (ceil_div(count, TILES_PER_RECAST if recasts else 1), experts)
        stack_cast_kernel[grid](
            stack, estimates, excess, *result, rows, cols, rows, torch.finfo(dtype).max, recasts, **TILE
        )
    return result


def cast(stack: torch.Tensor, dtype: torch.dtype, layouts: Layouts) -> StackCast:
    return _launch(stack, estimated_amaxes(stack), dtype, layouts, passes=2)


def transposed(stack: torch.Tensor) -> torch.Tensor:
    # With the dtype's largest value as the amax, the cast changes no value.
    largest = stack.new_full((len(stack),), torch.finfo(stack.dtype).max, dtype=torch.float32)
    return _launch(stack, largest, stack.dtype, Layouts(False, True), passes=1).transposed
