"""Triton versions of the twins in `norm`. All tensors must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.fused.norm import Normed
from fp8cli.kernels.rows_triton import MOST_WARPS, launch_rows, read_chunk, write_chunk, write_row
from fp8cli.kernels.tiles_triton import magnitude_bits, update_amax

# Each program of the backward pass sums the weight's gradient over its rows, so there are only enough to fill a card.
BACKWARD_WARPS = 132 * 16
BACKWARD_WARP_WIDTH = 512


@triton.jit
def norm_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    total_ptr: tl.tensor,
    inverse_rms_ptr: tl.tensor,
    eps: tl.tensor,
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros((CHUNK,), tl.float32)
    totals: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, CHUNK):
        x = read_chunk(x_ptr + at, start, WIDTH, CHUNK)
        if branch_ptr is not None:
            x = (x + read_chunk(branch_ptr + at, start, WIDTH, CHUNK)).to(x_ptr.dtype.element_ty).to(tl.float32)
        squares += x * x
        totals += (x,)
    inverse_rms = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    tl.store(inverse_rms_ptr + tl.program_id(0), inverse_rms)
    chunks: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        chunks += (totals[index] * inverse_rms * read_chunk(weight_ptr, index * CHUNK, WIDTH, CHUNK),)
        if branch_ptr is not None and STEP != "measure":
            write_chunk(total_ptr + at, totals[index], index * CHUNK, WIDTH)
    write_row(data_ptr, scale_ptr, amax_ptr, plain_ptr, chunks, STEP, LIMIT, WIDTH, CHUNK)


@triton.jit
def norm_backward_kernel(
    gradient_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    total_ptr: tl.tensor,
    inverse_rms_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    weight = read_chunk(weight_ptr, 0, WIDTH, BLOCK)
    partial, largest = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH
        inverse_rms = tl.load(inverse_rms_ptr + row)
        gradient = read_chunk(gradient_ptr + at, 0, WIDTH, BLOCK)
        unit = read_chunk(total_ptr + at, 0, WIDTH, BLOCK) * inverse_rms
        residual = read_chunk(residual_ptr + at, 0, WIDTH, BLOCK)
        partial += gradient * unit
        weighted = gradient * weight
        out = (weighted - unit * (tl.sum(weighted * unit) / WIDTH)) * inverse_rms + residual
        largest = tl.maximum(largest, magnitude_bits(out.to(out_ptr.dtype.element_ty)))
        write_chunk(out_ptr + at, out, 0, WIDTH)
    update_amax(amax_ptr, tl.max(largest))
    if partials_ptr is not None:
        write_chunk(partials_ptr + tl.program_id(0) * WIDTH, partial, 0, WIDTH)


def norm_cast(x: torch.Tensor, branch: torch.Tensor | None, weight: torch.Tensor, eps: float, how: RowCast) -> Normed:
    rows, width = x.shape
    outputs, total = how.empty(x, rows, width), x if branch is None else torch.empty_like(x)
    inverse_rms = x.new_empty(rows, dtype=torch.float32)
    launch_rows(norm_kernel, rows, width, how, outputs, x, branch, weight, total, inverse_rms, eps)
    return Normed(*outputs, total, inverse_rms)


def norm_backward(
    gradient: torch.Tensor,
    residual_gradient: torch.Tensor,
    total: torch.Tensor,
    inverse_rms: torch.Tensor,
    weight: torch.Tensor,
    amax: torch.Tensor,
    wants_grad_weight: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    rows, width = total.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // BACKWARD_WARP_WIDTH, 1), MOST_WARPS)
    programs, out = min(rows, BACKWARD_WARPS // warps), torch.empty_like(total)
    partials = inverse_rms.new_empty((programs, width)) if wants_grad_weight else None
    inputs = (gradient, residual_gradient, total, inverse_rms, weight, amax)
    norm_backward_kernel[(programs,)](*inputs, out, partials, rows, width, block, num_warps=warps)
    return out, None if partials is None else partials.sum(0)
