"""Triton versions of the functions in `swiglu`. All tensors must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.fused.swiglu import MAX_SILU_SLOPE, Gradient
from fp8cli.kernels.layouts import Operand, padded
from fp8cli.kernels.rows_triton import launch_rows, read_chunk, row_options, write_row
from fp8cli.kernels.tiles_triton import Tiling

# Keyed by whether the transposed copies are written.
TILES = {True: Tiling(32, 128, stack=16, warps=8), False: Tiling(32, 128, stack=1, warps=8)}
MAX_SLOPE = tl.constexpr(MAX_SILU_SLOPE)


@triton.jit
def quick_sigmoid(x: tl.tensor) -> tl.tensor:
    """Return sigmoid(x). A squared rsqrt gives the reciprocal without the range checks of a division."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def swiglu_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,  # [rows, 2 * WIDTH]
    max_gain_ptr: tl.tensor,  # float32 [rows], an output
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Cast silu(gate) * up. A program handles one row. `write_row` describes the first four pointers."""
    row_ptr = gate_up_ptr + tl.program_id(0).to(tl.int64) * (2 * WIDTH)
    amaxes = tl.zeros((CHUNK,), tl.float32)
    chunks: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, CHUNK):
        gate, up = read_chunk(row_ptr, start, WIDTH, CHUNK), read_chunk(row_ptr + WIDTH, start, WIDTH, CHUNK)
        amaxes = tl.maximum(amaxes, tl.maximum(tl.abs(gate), tl.abs(up)))  # A NaN shows in the output's scale.
        chunks += (gate * quick_sigmoid(gate) * up,)
    tl.store(max_gain_ptr + tl.program_id(0), tl.max(amaxes) * MAX_SLOPE)
    write_row(data_ptr, scale_ptr, amax_ptr, plain_ptr, chunks, STEP, LIMIT, WIDTH, CHUNK)


@triton.jit
def bound_kernel(
    gradient_ptr: tl.tensor, max_gain_ptr: tl.tensor, bound_ptr: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Raise bound [] to the amax of a row of gradient [rows, WIDTH] times its max_gain [rows]. One program per row."""
    row_ptr = gradient_ptr + tl.program_id(0).to(tl.int64) * WIDTH
    amaxes = tl.zeros((CHUNK,), tl.int32)
    for start in tl.static_range(0, WIDTH, CHUNK):
        amaxes = tl.maximum(amaxes, tiles.magnitude_bits(read_chunk(row_ptr, start, WIDTH, CHUNK)))
    bound = tl.max(amaxes).to(tl.float32, bitcast=True) * tl.load(max_gain_ptr + tl.program_id(0))
    tiles.update_amax(bound_ptr, tiles.magnitude_bits(bound))


@triton.jit
def swiglu_backward_kernel(
    gradient_ptr: tl.tensor,  # [rows, cols]
    gate_up_ptr: tl.tensor,  # [rows, 2 * cols]
    bound_ptr: tl.tensor,  # float32 [], from `bound_kernel`
    straight_ptr: tl.tensor,  # float8 [rows, 2 * cols]
    transposed_ptr: tl.tensor,  # float8 [2 * cols, padded_rows], or None
    scale_ptr: tl.tensor,  # float32 [], for both copies
    plain_ptr: tl.tensor,  # [rows, 2 * cols] in high precision, or None
    output_amax_ptr: tl.tensor,  # float32 [], from the forward pass
    output_ptr: tl.tensor,  # float8 [cols, padded_rows] for the recomputed forward output, or None
    output_scale_ptr: tl.tensor,  # float32 []
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    LIMIT: tl.constexpr,
    OUTPUT_LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """Cast the gradients of gate and up. A program handles one [HEIGHT, WIDTH] tile of each."""
    row, col = tiles.tile_corner(rows, cols, HEIGHT, WIDTH, STACK)
    gate = tiles.read_tile(gate_up_ptr, row, col, rows, cols, 2 * cols, HEIGHT, WIDTH).to(tl.float32)
    up = tiles.read_tile(gate_up_ptr + cols, row, col, rows, cols, 2 * cols, HEIGHT, WIDTH).to(tl.float32)
    gradient = tiles.read_tile(gradient_ptr, row, col, rows, cols, cols, HEIGHT, WIDTH).to(tl.float32)
    bits = tiles.magnitude_bits(tl.load(bound_ptr))
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
    sigmoid = quick_sigmoid(gate)
    silu = gate * sigmoid

    if output_ptr is not None:
        output_bits = tiles.magnitude_bits(tl.load(output_amax_ptr))
        output_multiplier, output_scale = tiles.multiplier_and_scale(output_bits, OUTPUT_LIMIT)
        tl.store(output_scale_ptr, output_scale, mask=tl.program_id(0) == 0)
        output = tiles.multiplied(silu * up, output_multiplier, output_bits, OUTPUT_LIMIT)
        tiles.store_tile(output_ptr, tl.trans(output), col, row, cols, padded_rows, padded_rows)
    halves = (gradient * up * (sigmoid + silu * (1.0 - sigmoid)), gradient * silu)
    for half in tl.static_range(2):
        if plain_ptr is not None:
            tiles.store_tile(plain_ptr + half * cols, halves[half], row, col, rows, cols, 2 * cols)
        data = tl.where(bits < tiles.INF_BITS, halves[half] * multiplier, 0.0)  # The bound makes a clamp needless.
        tiles.store_tile(straight_ptr + half * cols, data, row, col, rows, cols, 2 * cols)
        if transposed_ptr is not None:
            half_ptr = transposed_ptr + half * tl.cast(cols, tl.int64) * padded_rows
            tiles.store_tile(half_ptr, tl.trans(data), col, row, cols, padded_rows, padded_rows)


def swiglu_cast(gate_up: torch.Tensor, row_cast: RowCast) -> tuple[Operand, torch.Tensor | None, torch.Tensor]:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    outputs, max_gain = row_cast.empty(gate_up, rows, width), gate_up.new_empty(rows, dtype=torch.float32)
    launch_rows(swiglu_kernel, rows, width, row_cast, outputs, gate_up, max_gain)
    return *outputs, max_gain


def swiglu_backward(
    gradient: torch.Tensor,
    gate_up: torch.Tensor,
    max_gain: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
    wants_transposed: bool,
    wants_plain: bool,
    output: tuple[torch.dtype, torch.Tensor] | None,
) -> tuple[Gradient, Operand | None]:
    rows, cols = gradient.shape
    bound_kernel[(rows,)](gradient, max_gain, bound, **row_options(cols))
    straight, scale = torch.empty_like(gate_up, dtype=dtype), torch.empty_like(bound)
    transposed = straight.new_empty((2 * cols, padded(rows))) if wants_transposed else None
    plain = torch.empty_like(gate_up) if wants_plain else None
    recomputed = output and (straight.new_empty((cols, padded(rows)), dtype=output[0]), torch.empty_like(bound))
    tiling = TILES[wants_transposed]
    pointers = (gradient, gate_up, bound, straight, transposed, scale, plain)
    output_pointers = (output and output[1], *(recomputed or (None, None)))
    sizes, limits = (rows, cols, padded(rows)), (torch.finfo(dtype).max, output and torch.finfo(output[0]).max)
    swiglu_backward_kernel[tiling.grid(rows, cols)](*pointers, *output_pointers, *sizes, *limits, **tiling.options)
    return Gradient((straight, scale), None if transposed is None else (transposed, scale), plain), recomputed
