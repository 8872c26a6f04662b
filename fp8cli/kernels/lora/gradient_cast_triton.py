"""Triton version of the cast in `gradient_cast`. The parts must be contiguous."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.cast.stacked import Gradient
from fp8cli.kernels.cast.stacked_triton import cast_gradients, largest_amax, measured_amaxes, strip_of_parts
from fp8cli.kernels.layouts import ceil_div
from fp8cli.kernels.lora.gradient_cast import with_lora_gradients
from fp8cli.kernels.lora.low_rank import MOST_RANKS
from fp8cli.kernels.lora.partial_sums_triton import can_prefetch, count_parts, rank_block, summed_parts

TILE = {"HEIGHT": 64, "WIDTH": 256, "num_warps": 8}
PROGRAMS = 132


@triton.jit
def gradient_cast_kernel(
    part_ptrs: tl.tuple,  # These three are as in `gradients_kernel`.
    amaxes_ptrs: tl.tuple,
    widths: tl.tuple,
    hidden_ptr: tl.tensor,  # [rows, ranks]
    lora_b_ptr: tl.tensor,  # [cols, ranks]
    data_ptr: tl.tensor,  # float8 [rows, cols]
    scale_ptr: tl.tensor,  # float32 []
    grad_hidden_ptr: tl.tensor,  # [strips, rows, ranks], for partial sums
    grad_b_ptr: tl.tensor,  # [splits, cols, ranks], likewise
    rows: tl.tensor,
    cols: tl.tensor,
    ranks: tl.tensor,
    COUNTS: tl.constexpr,
    LIMIT: tl.constexpr,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Handle a strip of WIDTH columns of one part, in every `splits`-th tile of rows."""
    strip, split = tl.program_id(0), tl.program_id(1)
    x_ptr, width, first_col, out_col = strip_of_parts(part_ptrs, widths, WIDTH)
    bits = largest_amax(amaxes_ptrs, COUNTS)
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=strip + split == 0)
    lora_b = tiles.read_tile(lora_b_ptr + out_col * ranks, first_col, 0, width, ranks, ranks, WIDTH, RANKS)
    grad_hidden_ptr += strip.to(tl.int64) * rows * ranks
    total = tl.zeros((WIDTH, RANKS), tl.float32)
    for band in tl.range(split, tl.cdiv(rows, HEIGHT), tl.num_programs(1), num_stages=3):
        first_row = tl.cast((tl.cdiv(rows, HEIGHT) - 1 - band) * HEIGHT, tl.int32)  # The last rows are still in L2.
        x = tiles.read_tile(x_ptr, first_row, first_col, rows, width, width, HEIGHT, WIDTH)
        hidden = tiles.read_tile(hidden_ptr, first_row, 0, rows, ranks, ranks, HEIGHT, RANKS)
        data = tl.where(bits < tiles.INF_BITS, x * multiplier, 0.0)  # The amax makes a clamp needless.
        tiles.store_tile(data_ptr + out_col, data, first_row, first_col, rows, width, cols)
        total = tl.dot(tl.trans(x), hidden, total)
        tiles.store_tile(grad_hidden_ptr, tl.dot(x, lora_b), first_row, 0, rows, ranks, ranks)
    tiles.store_tile(grad_b_ptr + (split * cols + out_col) * ranks, total, first_col, 0, width, ranks, ranks)


def cast(
    parts: Sequence[torch.Tensor],
    amaxes: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    hidden: torch.Tensor,
    lora_b: torch.Tensor,
) -> Gradient:
    (rows, ranks), cols = hidden.shape, len(lora_b)
    if ranks > MOST_RANKS or not can_prefetch(hidden) or any(part.dtype != hidden.dtype for part in parts):
        dy = cast_gradients(parts, amaxes, dtype, False, True)
        return with_lora_gradients(dy, hidden, lora_b)._replace(plain=None)
    measured, widths = measured_amaxes(parts, amaxes), tuple(part.shape[1] for part in parts)
    strips = sum(ceil_div(width, TILE["WIDTH"]) for width in widths)
    splits = count_parts(PROGRAMS, strips, ceil_div(rows, TILE["HEIGHT"]))
    operand = hidden.new_empty((rows, cols), dtype=dtype), hidden.new_empty((), dtype=torch.float32)
    grad_hidden, grad_b = hidden.new_empty((strips, rows, ranks)), hidden.new_empty((splits, cols, ranks))
    inputs = (tuple(parts), measured, widths, hidden.contiguous(), lora_b.contiguous())
    constants = (tuple(x.numel() for x in measured), torch.finfo(dtype).max, rank_block(ranks))
    gradient_cast_kernel[strips, splits](*inputs, *operand, grad_hidden, grad_b, rows, cols, ranks, *constants, **TILE)
    return Gradient(operand, None, None, (summed_parts(grad_hidden), summed_parts(grad_b)))
