"""Triton versions of the functions in `norm`. All tensors must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.fused.norm import NormGradients
from fp8cli.kernels.fused.normalizing import Norm, Statistics
from fp8cli.kernels.layouts import Operand, next_power_of_2
from fp8cli.kernels.rows_triton import MAX_WARPS, launch_rows, read_chunk, row_options, write_chunk, write_row
from fp8cli.kernels.tiles_triton import magnitude_bits, program_from_the_end, update_amax

# Each backward program writes a partial sum of the weight's gradient, so only enough are launched to fill a GPU.
BACKWARD_WARPS = 132 * 16
BACKWARD_WARP_WIDTH = 512
# The backward kernel prefetches two rows if they fit in this much shared memory. Every NVIDIA arch with float8 has it.
PREFETCH_BYTES = 96 * 1024


@triton.jit
def _normed_row(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    inverse_rms_ptr: tl.tensor,  # float32 [rows], an output
    mean_ptr: tl.tensor,  # likewise, or None unless the norm is centered
    weight_ptr: tl.tensor,  # [WIDTH], or None, as is the bias
    bias_ptr: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """Return the norm of this program's row, as chunks with zeros past WIDTH."""
    row = program_from_the_end().to(tl.int64)
    values: tl.tuple = ()
    total = tl.zeros((CHUNK,), tl.float32)
    for start in tl.static_range(0, WIDTH, CHUNK):
        values += (read_chunk(x_ptr + row * WIDTH, start, WIDTH, CHUNK),)
        total += values[start // CHUNK]
    if mean_ptr is not None:
        mean = tl.sum(total) / WIDTH
        tl.store(mean_ptr + row, mean)
        centered: tl.tuple = ()
        for index in tl.static_range(len(values)):
            centered += (tl.where(index * CHUNK + tl.arange(0, CHUNK) < WIDTH, values[index] - mean, 0.0),)
        values = centered
    squares = tl.zeros((CHUNK,), tl.float32)
    for index in tl.static_range(len(values)):
        squares += values[index] * values[index]
    inverse_rms = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    tl.store(inverse_rms_ptr + row, inverse_rms)
    chunks: tl.tuple = ()
    for index in tl.static_range(len(values)):
        chunk = values[index] * inverse_rms
        if weight_ptr is not None:
            chunk *= read_chunk(weight_ptr, index * CHUNK, WIDTH, CHUNK) + OFFSET
        if bias_ptr is not None:
            chunk += read_chunk(bias_ptr, index * CHUNK, WIDTH, CHUNK)
        chunks += (chunk,)
    return chunks


@triton.jit
def norm_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    x_ptr: tl.tensor,
    inverse_rms_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Normalize and cast. A program handles one row. `write_row` and `_normed_row` describe the pointers."""
    chunks = _normed_row(x_ptr, inverse_rms_ptr, mean_ptr, weight_ptr, bias_ptr, eps, OFFSET, WIDTH, CHUNK)
    write_row(data_ptr, scale_ptr, amax_ptr, chunks, STEP, LIMIT, WIDTH, CHUNK)


@triton.jit
def norm_add_kernel(
    out_ptr: tl.tensor,  # [rows, WIDTH]
    residual_ptr: tl.tensor,  # [rows, WIDTH], or None
    multiplier: tl.tensor,
    x_ptr: tl.tensor,
    inverse_rms_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Normalize, multiply and add the residual. A program handles one row."""
    chunks = _normed_row(x_ptr, inverse_rms_ptr, mean_ptr, weight_ptr, bias_ptr, eps, OFFSET, WIDTH, CHUNK)
    offset = program_from_the_end().to(tl.int64) * WIDTH
    for index in tl.static_range(len(chunks)):
        out = chunks[index] * multiplier
        if residual_ptr is not None:
            out += read_chunk(residual_ptr + offset, index * CHUNK, WIDTH, CHUNK)
        write_chunk(out_ptr + offset, out, index * CHUNK, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    gradient_ptr: tl.tensor,  # [rows, WIDTH], the gradient of the norm's output
    residual_ptr: tl.tensor,  # [rows, WIDTH], the gradient of the residual stream, or None
    x_ptr: tl.tensor,  # [rows, WIDTH], the norm's input
    inverse_rms_ptr: tl.tensor,  # float32 [rows]
    mean_ptr: tl.tensor,  # float32 [rows], or None
    weight_ptr: tl.tensor,  # [WIDTH], or None
    amax_ptr: tl.tensor,  # float32 [], receives the amax of out
    out_ptr: tl.tensor,  # [rows, WIDTH]
    weight_sums_ptr: tl.tensor,  # float32 [programs, WIDTH] for partial sums of the weight's gradient, or None
    bias_sums_ptr: tl.tensor,  # likewise
    rows: tl.tensor,
    multiplier: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,  # WIDTH, rounded up to a power of two
    STAGES: tl.constexpr,
) -> None:
    """Backpropagate through the norm, and add the residual's gradient. A program takes every `num_programs`-th row."""
    weight = 1.0 if weight_ptr is None else read_chunk(weight_ptr, 0, WIDTH, BLOCK) + OFFSET
    weight_sum, bias_sum = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    running_amax = tl.zeros((BLOCK,), tl.int32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        offset = tl.cast(row, tl.int64) * WIDTH
        inverse_rms = tl.load(inverse_rms_ptr + row)
        gradient = read_chunk(gradient_ptr + offset, 0, WIDTH, BLOCK) * multiplier
        x = read_chunk(x_ptr + offset, 0, WIDTH, BLOCK)
        residual = 0.0 if residual_ptr is None else read_chunk(residual_ptr + offset, 0, WIDTH, BLOCK)
        unit = (x if mean_ptr is None else x - tl.load(mean_ptr + row)) * inverse_rms
        weight_sum, bias_sum, weighted = weight_sum + gradient * unit, bias_sum + gradient, gradient * weight
        out = weighted - unit * (tl.sum(weighted * unit) / WIDTH)
        if mean_ptr is not None:
            out = tl.where(tl.arange(0, BLOCK) < WIDTH, out - tl.sum(weighted) / WIDTH, 0.0)
        out = out * inverse_rms + residual
        running_amax = tl.maximum(running_amax, magnitude_bits(out.to(out_ptr.dtype.element_ty)))
        write_chunk(out_ptr + offset, out, 0, WIDTH)
    update_amax(amax_ptr, tl.max(running_amax))
    if weight_sums_ptr is not None:
        write_chunk(weight_sums_ptr + tl.program_id(0) * WIDTH, weight_sum, 0, WIDTH)
    if bias_sums_ptr is not None:
        write_chunk(bias_sums_ptr + tl.program_id(0) * WIDTH, bias_sum, 0, WIDTH)


def _empty_statistics(x: torch.Tensor, norm: Norm) -> Statistics:
    inverse_rms = x.new_empty(len(x), dtype=torch.float32)
    return Statistics(inverse_rms, torch.empty_like(inverse_rms) if norm.is_centered else None)


def norm_cast(x: torch.Tensor, norm: Norm, row_cast: RowCast) -> tuple[Operand, Statistics]:
    rows, width = x.shape
    operand, statistics = row_cast.empty(x, rows, width), _empty_statistics(x, norm)
    launch_rows(norm_kernel, rows, width, row_cast, operand, x, *statistics, *norm[:4])
    return operand, statistics


def norm_add(
    x: torch.Tensor, norm: Norm, residual: torch.Tensor | None, multiplier: float
) -> tuple[torch.Tensor, Statistics]:
    out = torch.empty_like(x, dtype=x.dtype if residual is None else torch.result_type(x, residual))
    statistics = _empty_statistics(x, norm)
    norm_add_kernel[(len(x),)](out, residual, multiplier, x, *statistics, *norm[:4], **row_options(x.shape[1]))
    return out, statistics


def norm_backward(
    gradient: torch.Tensor,
    residual_gradient: torch.Tensor | None,
    x: torch.Tensor,
    statistics: Statistics,
    norm: Norm,
    amax: torch.Tensor,
    trains: bool,
    multiplier: float = 1.0,
) -> NormGradients:
    rows, width = x.shape
    block = next_power_of_2(width)
    warps = min(max(block // BACKWARD_WARP_WIDTH, 1), MAX_WARPS)
    programs, out = min(rows, BACKWARD_WARPS // warps), torch.empty_like(x)
    sums = [amax.new_empty((programs, width)) if trains and part is not None else None for part in norm[:2]]
    pointers = (gradient, residual_gradient, x, *statistics, norm.weight, amax, out, *sums)
    row_bytes = block * sum(tensor.itemsize for tensor in (gradient, residual_gradient, x) if tensor is not None)
    stages = 3 if 2 * row_bytes <= PREFETCH_BYTES and not torch.version.hip else 1
    norm_backward_kernel[(programs,)](*pointers, rows, multiplier, norm.offset, width, block, stages, num_warps=warps)
    return NormGradients(out, *(None if partials is None else partials.sum(0) for partials in sums))
