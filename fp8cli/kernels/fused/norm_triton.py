"""Triton versions of the functions in `norm`. All tensors must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.fused.norm import Normed
from fp8cli.kernels.rows_triton import MAX_WARPS, launch_rows, read_chunk, write_chunk, write_row
from fp8cli.kernels.tiles_triton import magnitude_bits, update_amax

# Each backward program writes a partial sum of the weight's gradient, so only enough are launched to fill a GPU.
BACKWARD_WARPS = 132 * 16
BACKWARD_WARP_WIDTH = 512


@triton.jit
def norm_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    x_ptr: tl.tensor,  # [rows, WIDTH]
    branch_ptr: tl.tensor,  # [rows, WIDTH], or None
    weight_ptr: tl.tensor,  # [WIDTH]
    total_ptr: tl.tensor,  # [rows, WIDTH], receives x + branch if there is a branch
    inverse_rms_ptr: tl.tensor,  # float32 [rows], an output
    eps: tl.tensor,
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Add, normalize and cast. A program handles one row. `write_row` describes the first four pointers."""
    offset = tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros((CHUNK,), tl.float32)
    totals: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, CHUNK):
        x = read_chunk(x_ptr + offset, start, WIDTH, CHUNK)
        if branch_ptr is not None:
            x = (x + read_chunk(branch_ptr + offset, start, WIDTH, CHUNK)).to(x_ptr.dtype.element_ty).to(tl.float32)
        squares += x * x
        totals += (x,)
    inverse_rms = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    tl.store(inverse_rms_ptr + tl.program_id(0), inverse_rms)
    chunks: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        chunks += (totals[index] * inverse_rms * read_chunk(weight_ptr, index * CHUNK, WIDTH, CHUNK),)
        if branch_ptr is not None and STEP != "measure":
            write_chunk(total_ptr + offset, totals[index], index * CHUNK, WIDTH)
    write_row(data_ptr, scale_ptr, amax_ptr, plain_ptr, chunks, STEP, LIMIT, WIDTH, CHUNK)


@triton.jit
def norm_backward_kernel(
    gradient_ptr: tl.tensor,  # [rows, WIDTH], the gradient of the norm's output
    residual_ptr: tl.tensor,  # [rows, WIDTH], the gradient of the residual stream
    total_ptr: tl.tensor,  # [rows, WIDTH], the norm's input
    inverse_rms_ptr: tl.tensor,  # float32 [rows]
    weight_ptr: tl.tensor,  # [WIDTH]
    amax_ptr: tl.tensor,  # float32 [], receives the amax of out
    out_ptr: tl.tensor,  # [rows, WIDTH]
    partials_ptr: tl.tensor,  # float32 [programs, WIDTH] for partial sums of the weight's gradient, or None
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,  # WIDTH, rounded up to a power of two
) -> None:
    """Backpropagate through the norm, and add the residual's gradient. A program takes every `num_programs`-th row."""
    weight = read_chunk(weight_ptr, 0, WIDTH, BLOCK)
    partial, running_amax = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offset = tl.cast(row, tl.int64) * WIDTH
        inverse_rms = tl.load(inverse_rms_ptr + row)
        gradient = read_chunk(gradient_ptr + offset, 0, WIDTH, BLOCK)
        normalized = read_chunk(total_ptr + offset, 0, WIDTH, BLOCK) * inverse_rms
        residual = read_chunk(residual_ptr + offset, 0, WIDTH, BLOCK)
        partial += gradient * normalized
        weighted = gradient * weight
        out = (weighted - normalized * (tl.sum(weighted * normalized) / WIDTH)) * inverse_rms + residual
        running_amax = tl.maximum(running_amax, magnitude_bits(out.to(out_ptr.dtype.element_ty)))
        write_chunk(out_ptr + offset, out, 0, WIDTH)
    update_amax(amax_ptr, tl.max(running_amax))
    if partials_ptr is not None:
        write_chunk(partials_ptr + tl.program_id(0) * WIDTH, partial, 0, WIDTH)


def norm_cast(
    x: torch.Tensor, branch: torch.Tensor | None, weight: torch.Tensor, eps: float, row_cast: RowCast
) -> Normed:
    rows, width = x.shape
    outputs, total = row_cast.empty(x, rows, width), x if branch is None else torch.empty_like(x)
    inverse_rms = x.new_empty(rows, dtype=torch.float32)
    launch_rows(norm_kernel, rows, width, row_cast, outputs, x, branch, weight, total, inverse_rms, eps)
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
    warps = min(max(block // BACKWARD_WARP_WIDTH, 1), MAX_WARPS)
    programs, out = min(rows, BACKWARD_WARPS // warps), torch.empty_like(total)
    partials = inverse_rms.new_empty((programs, width)) if wants_grad_weight else None
    inputs = (gradient, residual_gradient, total, inverse_rms, weight, amax)
    norm_backward_kernel[(programs,)](*inputs, out, partials, rows, width, block, num_warps=warps)
    return out, None if partials is None else partials.sum(0)
