"""Triton versions of the functions in `gating`. All tensors must be contiguous.

Small experts have so many rows that launching a program for each would take longer than reading them. So a program
holds ROWS whole rows, as a tuple of chunks [ROWS, CHUNK].
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.fused.activation_triton import STEEPEST
from fp8cli.kernels.layouts import Operand, ceil_div, empty_by_row
from fp8cli.kernels.math_triton import activated
from fp8cli.kernels.moe.gating import GateGradients
from fp8cli.kernels.moe.grouped import BAND, Groups
from fp8cli.kernels.rows_triton import row_options
from fp8cli.kernels.tiles_triton import Tiling
from fp8cli.model.activations import Gate

WARPS = 4  # the fewest in a program that holds rows
BACKWARD_TILING = Tiling(32, 64, stack=16, warps=4)
GATHER_TILING = Tiling(BAND, 64, stack=4096, warps=4)  # Going down first keeps a stripe of all the tokens in L2.


@triton.jit
def _read_rows(
    x_ptr: tl.tensor, row: tl.tensor, is_used: tl.tensor, col: tl.tensor, cols: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return tiles.read_rows(x_ptr, row.to(tl.int64), is_used, col, cols, (stride, 1))


@triton.jit
def _write_rows(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    chunks: tl.tuple,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Scale this program's rows, and write them to float8 [rows, WIDTH], with their scales [rows]."""
    ROWS: tl.constexpr = chunks[0].shape[0]
    amaxes, first_row = tiles.magnitude_bits(chunks[0]), tl.program_id(0) * ROWS
    for index in tl.static_range(1, len(chunks)):
        amaxes = tl.maximum(amaxes, tiles.magnitude_bits(chunks[index]))
    bits, row = tl.max(amaxes, 1), first_row + tl.arange(0, ROWS)
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr + row, scale, mask=row < rows)
    for index in tl.static_range(len(chunks)):
        data = tiles.multiplied(chunks[index], multiplier[:, None], bits[:, None], LIMIT)
        tiles.store_tile(data_ptr, data, first_row, index * data.shape[1], rows, WIDTH, WIDTH)


@triton.jit
def _halves(
    wide_ptr: tl.tensor,
    row: tl.tensor,
    is_used: tl.tensor,
    first_col: tl.tensor,
    cols: tl.tensor,
    CHUNK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return CHUNK columns of gate and of up, in float32."""
    if INTERLEAVED:
        both = _read_rows(wide_ptr, row, is_used, 2 * first_col + tl.arange(0, 2 * CHUNK), 2 * cols, 2 * cols)
        gate, up = tl.split(both.reshape(row.shape[0], CHUNK, 2))
    else:
        gate = _read_rows(wide_ptr, row, is_used, first_col + tl.arange(0, CHUNK), cols, 2 * cols)
        up = _read_rows(wide_ptr + cols, row, is_used, first_col + tl.arange(0, CHUNK), cols, 2 * cols)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, CLAMP: tl.constexpr, OFFSET: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if CLAMP is not None:  # Unlike `minimum`, these let a NaN through.
        gate, up = tl.where(gate > CLAMP, CLAMP, gate), tl.where(up > CLAMP, CLAMP, tl.where(up < -CLAMP, -CLAMP, up))
    return gate, up if OFFSET == 0 else up + OFFSET


@triton.jit
def by_row_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    x_ptr: tl.tensor,  # [rows, WIDTH]
    rows: tl.tensor,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    chunks: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, CHUNK):
        chunks += (_read_rows(x_ptr, row, row < rows, start + tl.arange(0, CHUNK), WIDTH, WIDTH),)
    _write_rows(data_ptr, scale_ptr, chunks, rows, WIDTH, LIMIT)


@triton.jit
def gate_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    max_gain_ptr: tl.tensor,  # float32 [rows], an output
    wide_ptr: tl.tensor,  # [rows, 2 * WIDTH]
    weights_ptr: tl.tensor,  # float32 [rows]
    tokens_ptr: tl.tensor,
    rows: tl.tensor,
    LIMIT: tl.constexpr,
    FUNCTION: tl.constexpr,  # This and the next four are the Gate's.
    INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
    SHARPNESS: tl.constexpr,
    CLAMP: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_used, weight = tl.load(tokens_ptr + row) >= 0, tl.load(weights_ptr + row)
    amaxes = tl.zeros((ROWS, CHUNK), tl.float32)
    chunks: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, CHUNK):
        gate, up = _halves(wide_ptr, row, is_used, start, WIDTH, CHUNK, INTERLEAVED)
        gate, up = _clamped(gate, up, CLAMP, OFFSET)
        amaxes = tl.maximum(amaxes, tl.maximum(tl.abs(gate), tl.abs(up)))  # A NaN shows in the output's scale.
        chunks += (activated(gate * SHARPNESS, FUNCTION)[0] * up * (weight / SHARPNESS)[:, None],)
    tl.store(max_gain_ptr + row, tl.max(amaxes, 1) * tl.abs(weight) * STEEPEST)
    _write_rows(data_ptr, scale_ptr, chunks, rows, WIDTH, LIMIT)


@triton.jit
def gate_bounds_kernel(
    bounds_ptr: tl.tensor,  # float32 [rows], for the amax of each row of the gradient times its max_gain
    gradient_ptr: tl.tensor,  # [rows, WIDTH]
    max_gain_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_used, amaxes = tl.load(tokens_ptr + row) >= 0, tl.zeros((ROWS, CHUNK), tl.int32)
    for start in tl.static_range(0, WIDTH, CHUNK):
        chunk = _read_rows(gradient_ptr, row, is_used, start + tl.arange(0, CHUNK), WIDTH, WIDTH)
        amaxes = tl.maximum(amaxes, tiles.magnitude_bits(chunk))
    tl.store(bounds_ptr + row, tl.max(amaxes, 1).to(tl.float32, bitcast=True) * tl.load(max_gain_ptr + row))


@triton.jit
def _write_transposed(
    pointers: tl.tuple,  # to the float8 [at least cols, rows], its scale, and the bound on its amax
    tile: tl.tensor,
    first_col: tl.tensor,
    first_row: tl.tensor,
    cols: tl.tensor,
    rows: tl.tensor,
    LIMIT: tl.constexpr,
) -> None:
    bits = tiles.magnitude_bits(tl.load(pointers[2]))
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(pointers[1], scale, mask=tl.program_id(0) == 0)
    data = tl.where(bits < tiles.INF_BITS, tile * multiplier, 0.0)  # The bound makes a clamp needless.
    tiles.store_tile(pointers[0], tl.trans(data), first_col, first_row, cols, rows, rows)


@triton.jit
def gathered_transposed_kernel(
    x_ptr: tl.tensor,  # [T, cols]
    tokens_ptr: tl.tensor,
    out: tl.tuple,  # the pointers of `_write_transposed` for [cols, rows]
    rows: tl.tensor,
    cols: tl.tensor,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    first_row, first_col = tiles.tile_corner(rows, cols, HEIGHT, WIDTH, STACK)
    token = tl.load(tokens_ptr + first_row + tl.arange(0, HEIGHT))
    tile = _read_rows(x_ptr, token, token >= 0, first_col + tl.arange(0, WIDTH), cols, cols)
    _write_transposed(out, tile.to(tl.float32), first_col, first_row, cols, rows, LIMIT)


@triton.jit
def gate_backward_kernel(
    gradient_ptr: tl.tensor,  # [rows, cols]
    wide_ptr: tl.tensor,  # [rows, 2 * cols]
    weights_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    bounds_ptr: tl.tensor,  # float32 [rows], from `gate_bounds_kernel`
    straight_ptr: tl.tensor,  # float8 [rows, 2 * cols]
    scales_ptr: tl.tensor,  # float32 [rows]
    sums_ptr: tl.tensor,  # float32 [cols / WIDTH, rows], for partial sums of the routing weights' gradient
    transposed: tl.tuple,  # the pointers of `_write_transposed` for [2 * cols, rows], or None
    output: tl.tuple,  # likewise for [cols, rows]
    rows: tl.tensor,
    cols: tl.tensor,
    LIMIT: tl.constexpr,
    TRANSPOSED_LIMIT: tl.constexpr,
    FUNCTION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
    SHARPNESS: tl.constexpr,
    CLAMP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """Cast the gradients of gate and up. A program handles one [HEIGHT, WIDTH] tile of each."""
    first_row, col = tiles.tile_corner(rows, cols, HEIGHT, WIDTH, STACK)
    row = first_row + tl.arange(0, HEIGHT)
    is_used, weight = tl.load(tokens_ptr + row) >= 0, tl.load(weights_ptr + row)[:, None]
    raw_gate, raw_up = _halves(wide_ptr, row, is_used, col, cols, WIDTH, INTERLEAVED)
    gradient = _read_rows(gradient_ptr, row, is_used, col + tl.arange(0, WIDTH), cols, cols).to(tl.float32)
    gate, up = _clamped(raw_gate, raw_up, CLAMP, OFFSET)
    opening, slope = activated(gate * SHARPNESS, FUNCTION)
    opening *= 1.0 / SHARPNESS
    tl.store(sums_ptr + col // WIDTH * rows + row, tl.sum(gradient * (opening * up), 1))
    if output is not None:
        _write_transposed(output, opening * up * weight, col, first_row, cols, rows, LIMIT)

    bits = tiles.magnitude_bits(tl.load(bounds_ptr + row))
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(scales_ptr + row, scale, mask=col == 0)
    grad_gate, grad_up = gradient * weight * up * slope, gradient * weight * opening
    if CLAMP is not None:
        grad_gate, grad_up = (
            tl.where(raw_gate <= CLAMP, grad_gate, 0.0),
            tl.where(tl.abs(raw_up) <= CLAMP, grad_up, 0.0),
        )
    halves = (tl.interleave(grad_gate, grad_up),) if INTERLEAVED else (grad_gate, grad_up)
    for half in tl.static_range(len(halves)):
        start, end = (2 * col, 2 * cols) if INTERLEAVED else (half * cols + col, (half + 1) * cols)
        data = tl.where((bits < tiles.INF_BITS)[:, None], halves[half] * multiplier[:, None], 0.0)
        tiles.store_tile(straight_ptr, data, first_row, start, rows, end, 2 * cols)
        if transposed is not None:
            _write_transposed(transposed, halves[half], start, first_row, end, rows, TRANSPOSED_LIMIT)


def _launch_rows(kernel: Any, rows: int, width: int, *arguments: Any) -> None:
    options = row_options(width)
    each = max(WARPS // options["num_warps"], 1)
    kernel[(ceil_div(rows, each),)](*arguments, **options | {"ROWS": each, "num_warps": each * options["num_warps"]})


def _constants(gate: Gate) -> tuple[Any, ...]:
    return *gate[:-1], None if gate.limit == math.inf else gate.limit


def cast_by_row(x: torch.Tensor, dtype: torch.dtype) -> Operand:
    operand = empty_by_row(x, len(x), x.shape[1], dtype)
    _launch_rows(by_row_kernel, *x.shape, *operand, x, len(x), torch.finfo(dtype).max)
    return operand


def gathered_transposed(x: torch.Tensor, groups: Groups, dtype: torch.dtype, amax: torch.Tensor) -> Operand:
    rows, cols = len(groups.tokens), x.shape[1]
    operand = x.new_empty((cols, rows), dtype=dtype), torch.empty_like(amax)
    arguments = (x, groups.tokens, (*operand, amax), rows, cols, torch.finfo(dtype).max)
    gathered_transposed_kernel[GATHER_TILING.grid(rows, cols)](*arguments, **GATHER_TILING.options)
    return operand


def gate_cast(
    wide: torch.Tensor, weights: torch.Tensor, groups: Groups, gate: Gate, dtype: torch.dtype
) -> tuple[Operand, torch.Tensor]:
    rows, cols = len(wide), wide.shape[1] // 2
    operand, max_gain = empty_by_row(wide, rows, cols, dtype), torch.empty_like(weights)
    inputs = (wide, weights, groups.tokens, rows, torch.finfo(dtype).max, *_constants(gate))
    _launch_rows(gate_kernel, rows, cols, *operand, max_gain, *inputs)
    return operand, max_gain


def gate_backward(
    gradient: torch.Tensor,
    wide: torch.Tensor,
    weights: torch.Tensor,
    groups: Groups,
    gate: Gate,
    max_gain: torch.Tensor,
    dtype: torch.dtype,
    transposed: tuple[torch.dtype, torch.Tensor] | None,
) -> GateGradients:
    (rows, cols), bounds, tiling = gradient.shape, torch.empty_like(weights), BACKWARD_TILING
    _launch_rows(gate_bounds_kernel, rows, cols, bounds, gradient, max_gain, groups.tokens)
    straight, sums = (
        empty_by_row(wide, rows, 2 * cols, dtype),
        weights.new_empty((ceil_div(cols, tiling.width), rows)),
    )
    copies: list[Any] = [None, None]
    if transposed is not None:
        kinds = ((2 * cols, transposed[0], bounds.amax()), (cols, dtype, transposed[1]))
        copies = [
            (wide.new_empty((size, rows), dtype=kind), torch.empty_like(amax), amax) for size, kind, amax in kinds
        ]
    pointers = (gradient, wide, weights, groups.tokens, bounds, *straight, sums, *copies)
    constants = (torch.finfo(dtype).max, transposed and torch.finfo(transposed[0]).max, *_constants(gate))
    gate_backward_kernel[tiling.grid(rows, cols)](*pointers, rows, cols, *constants, **tiling.options)
    return GateGradients(straight, copies[0] and copies[0][:2], copies[1] and copies[1][:2], sums.sum(0))
