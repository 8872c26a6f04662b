"""Triton versions of the functions in `activation`. All tensors must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.cast.stacked import Gradient, RowCast
from fp8cli.kernels.fused.activation import MAX_SLOPE, Activation
from fp8cli.kernels.layouts import Operand, padded
from fp8cli.kernels.math_triton import activated
from fp8cli.kernels.rows_triton import launch_rows, read_chunk, row_options, write_row
from fp8cli.kernels.tiles_triton import Tiling

# Keyed by whether the transposed copies are written.
TILES = {True: Tiling(32, 128, stack=16, warps=4), False: Tiling(32, 128, stack=1, warps=8)}
STEEPEST = tl.constexpr(MAX_SLOPE)


@triton.jit
def activation_kernel(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    x_ptr: tl.tensor,  # [rows, 2 * WIDTH] if GATED, else [rows, WIDTH]
    max_gain_ptr: tl.tensor,  # float32 [rows], an output
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Activate and cast. A program handles one row. `write_row` describes the first three pointers."""
    row_ptr = x_ptr + tiles.program_from_the_end().to(tl.int64) * ((2 if GATED else 1) * WIDTH)
    amaxes = tl.full((CHUNK,), 0.0 if GATED else 1.0, tl.float32)
    chunks: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, CHUNK):
        gate = read_chunk(row_ptr, start, WIDTH, CHUNK)
        hidden, _ = activated(gate, ACTIVATION)
        if GATED:
            up = read_chunk(row_ptr + WIDTH, start, WIDTH, CHUNK)
            amaxes = tl.maximum(amaxes, tl.maximum(tl.abs(gate), tl.abs(up)))  # A NaN shows in the output's scale.
            hidden *= up
        chunks += (hidden,)
    tl.store(max_gain_ptr + tiles.program_from_the_end(), tl.max(amaxes) * STEEPEST)
    write_row(data_ptr, scale_ptr, amax_ptr, chunks, STEP, LIMIT, WIDTH, CHUNK)


@triton.jit
def bound_kernel(
    gradient_ptr: tl.tensor,  # [rows, WIDTH]
    extra_ptr: tl.tensor,  # float32 [rows], a bound on what will be added to each row, or None
    max_gain_ptr: tl.tensor,
    bound_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Raise bound [] to the amax of a row of the gradient times its max_gain [rows]. One program per row."""
    row_ptr = gradient_ptr + tl.program_id(0).to(tl.int64) * WIDTH
    amaxes = tl.zeros((CHUNK,), tl.int32)
    for start in tl.static_range(0, WIDTH, CHUNK):
        amaxes = tl.maximum(amaxes, tiles.magnitude_bits(read_chunk(row_ptr, start, WIDTH, CHUNK)))
    amax = tl.max(amaxes).to(tl.float32, bitcast=True)
    if extra_ptr is not None:
        amax += tl.load(extra_ptr + tl.program_id(0))
    tiles.update_amax(bound_ptr, tiles.magnitude_bits(amax * tl.load(max_gain_ptr + tl.program_id(0))))


@triton.jit
def activation_backward_kernel(
    gradient_ptr: tl.tensor,  # [rows, cols]
    x_ptr: tl.tensor,  # [rows, PARTS * cols]
    bound_ptr: tl.tensor,  # float32 [], from `bound_kernel`
    straight_ptr: tl.tensor,  # float8 [rows, PARTS * cols]
    transposed_ptr: tl.tensor,  # float8 [PARTS * cols, padded_rows], or None
    scale_ptr: tl.tensor,  # float32 [], for both copies
    plain_ptr: tl.tensor,  # [rows, PARTS * cols] in high precision, or None
    output_amax_ptr: tl.tensor,  # float32 [], from the forward pass
    output_ptr: tl.tensor,  # float8 [cols, padded_rows] for the recomputed forward output, or None
    output_scale_ptr: tl.tensor,  # float32 []
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    LIMIT: tl.constexpr,
    OUTPUT_LIMIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,  # 2 with gate and up, and else 1
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """Cast the gradients of gate and up. A program handles one [HEIGHT, WIDTH] tile of each."""
    row, col = tiles.tile_corner(rows, cols, HEIGHT, WIDTH, STACK)
    gate = tiles.read_tile(x_ptr, row, col, rows, cols, PARTS * cols, HEIGHT, WIDTH).to(tl.float32)
    up = (
        tiles.read_tile(x_ptr + cols, row, col, rows, cols, 2 * cols, HEIGHT, WIDTH).to(tl.float32)
        if PARTS == 2
        else 1.0
    )
    gradient = tiles.read_tile(gradient_ptr, row, col, rows, cols, cols, HEIGHT, WIDTH).to(tl.float32)
    bits = tiles.magnitude_bits(tl.load(bound_ptr))
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
    opening, slope = activated(gate, ACTIVATION)

    if output_ptr is not None:
        output_bits = tiles.magnitude_bits(tl.load(output_amax_ptr))
        output_multiplier, output_scale = tiles.multiplier_and_scale(output_bits, OUTPUT_LIMIT)
        tl.store(output_scale_ptr, output_scale, mask=tl.program_id(0) == 0)
        output = tiles.multiplied(opening * up, output_multiplier, output_bits, OUTPUT_LIMIT)
        tiles.store_tile(output_ptr, tl.trans(output), col, row, cols, padded_rows, padded_rows)
    halves = (gradient * up * slope, gradient * opening)
    for half in tl.static_range(PARTS):
        if plain_ptr is not None:
            tiles.store_tile(plain_ptr + half * cols, halves[half], row, col, rows, cols, PARTS * cols)
        data = tl.where(bits < tiles.INF_BITS, halves[half] * multiplier, 0.0)  # The bound makes a clamp needless.
        tiles.store_tile(straight_ptr + half * cols, data, row, col, rows, cols, PARTS * cols)
        if transposed_ptr is not None:
            half_ptr = transposed_ptr + half * tl.cast(cols, tl.int64) * padded_rows
            tiles.store_tile(half_ptr, tl.trans(data), col, row, cols, padded_rows, padded_rows)


def activate_cast(x: torch.Tensor, activation: Activation, row_cast: RowCast) -> tuple[Operand, torch.Tensor]:
    rows, width = x.shape[0], x.shape[1] // (1 + activation.is_gated)
    operand, max_gain = row_cast.empty(x, rows, width), x.new_empty(rows, dtype=torch.float32)
    launch_rows(activation_kernel, rows, width, row_cast, operand, x, max_gain, *activation)
    return operand, max_gain


def activate_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    activation: Activation,
    max_gain: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
    wants_transposed: bool,
    wants_plain: bool,
    output: tuple[torch.dtype, torch.Tensor] | None,
) -> tuple[Gradient, Operand | None]:
    rows, cols = gradient.shape
    bound_kernel[(rows,)](gradient, None, max_gain, bound, **row_options(cols))
    straight, scale = torch.empty_like(x, dtype=dtype), torch.empty_like(bound)
    transposed = straight.new_empty((x.shape[1], padded(rows))) if wants_transposed else None
    plain = torch.empty_like(x) if wants_plain else None
    recomputed = output and (straight.new_empty((cols, padded(rows)), dtype=output[0]), torch.empty_like(bound))
    tiling = TILES[wants_transposed]
    pointers = (gradient, x, bound, straight, transposed, scale, plain)
    output_pointers = (output and output[1], *(recomputed or (None, None)))
    sizes, limits = (rows, cols, padded(rows)), (torch.finfo(dtype).max, output and torch.finfo(output[0]).max)
    arguments = (*pointers, *output_pointers, *sizes, *limits, activation.function, 1 + activation.is_gated)
    activation_backward_kernel[tiling.grid(rows, cols)](*arguments, **tiling.options)
    return Gradient((straight, scale), None if transposed is None else (transposed, scale), plain), recomputed
