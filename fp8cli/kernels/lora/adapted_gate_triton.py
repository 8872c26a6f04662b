"""Triton versions of the functions in `adapted_gate`. Only the terms' factors may be strided."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.fused.activation import Activation
from fp8cli.kernels.fused.activation_triton import STEEPEST, bound_kernel
from fp8cli.kernels.layouts import Operand
from fp8cli.kernels.lora.adapted_gate import Term, largest_values
from fp8cli.kernels.lora.low_rank_triton import low_rank_tile, rank_block
from fp8cli.kernels.math_triton import activated
from fp8cli.kernels.rows_triton import row_options
from fp8cli.kernels.tiles_triton import Tiling

FORWARD_TILING = Tiling(64, 64, stack=1, warps=4)
BACKWARD_TILING = Tiling(64, 64, stack=1, warps=4)


@triton.jit
def _gate_and_up(
    wide_ptr: tl.tensor,  # [rows, 2 * cols]
    term: tl.tuple,  # as `low_rank_tile` takes it
    first_row: tl.tensor,
    first_col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile of gate and one of up, with the term added, in float32."""
    gate = tiles.read_tile(wide_ptr, first_row, first_col, rows, cols, 2 * cols, HEIGHT, WIDTH)
    up = tiles.read_tile(wide_ptr + cols, first_row, first_col, rows, cols, 2 * cols, HEIGHT, WIDTH)
    row, col = first_row + tl.arange(0, HEIGHT), first_col + tl.arange(0, WIDTH)
    gate += low_rank_tile(term, row, col, rows, cols, RANKS)
    return gate, up + low_rank_tile(term, row, cols + col, rows, 2 * cols, RANKS)


@triton.jit
def adapted_gate_kernel(
    out_ptr: tl.tensor,  # [rows, cols]
    max_gain_ptr: tl.tensor,  # float32 [rows], zero on entry
    wide_ptr: tl.tensor,  # [rows, 2 * cols]
    term: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    row, col = tiles.tile_corner(rows, cols, HEIGHT, WIDTH, STACK)
    gate, up = _gate_and_up(wide_ptr, term, row, col, rows, cols, RANKS, HEIGHT, WIDTH)
    tiles.store_tile(out_ptr, activated(gate, ACTIVATION)[0] * up, row, col, rows, cols, cols)
    gains = tl.maximum(tl.abs(gate), tl.abs(up)) * STEEPEST  # A NaN shows in the output.
    tiles.update_row_amaxes(max_gain_ptr, tiles.magnitude_bits(gains), row, rows, 1)


@triton.jit
def adapted_gate_backward_kernel(
    data_ptr: tl.tensor,  # float8 [rows, 2 * cols]
    scale_ptr: tl.tensor,
    bound_ptr: tl.tensor,
    gradient_ptr: tl.tensor,  # [rows, cols]
    gradient_term: tl.tuple,
    wide_ptr: tl.tensor,
    term: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    LIMIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GRADIENT_RANKS: tl.constexpr,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    row, col = tiles.tile_corner(rows, cols, HEIGHT, WIDTH, STACK)
    gradient = tiles.read_tile(gradient_ptr, row, col, rows, cols, cols, HEIGHT, WIDTH).to(tl.float32)
    gate, up = _gate_and_up(wide_ptr, term, row, col, rows, cols, RANKS, HEIGHT, WIDTH)
    if gradient_term is not None:
        tile = (row + tl.arange(0, HEIGHT), col + tl.arange(0, WIDTH))
        gradient += low_rank_tile(gradient_term, tile[0], tile[1], rows, cols, GRADIENT_RANKS)
    bits = tiles.magnitude_bits(tl.load(bound_ptr))
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
    opening, slope = activated(gate, ACTIVATION)
    halves = (gradient * up * slope, gradient * opening)
    for half in tl.static_range(2):
        data = tl.where(bits < tiles.INF_BITS, halves[half] * multiplier, 0.0)  # The bound makes a clamp needless.
        tiles.store_tile(data_ptr + half * cols, data, row, col, rows, cols, 2 * cols)


def _arguments(term: Term | None) -> Any:
    return term and (term[0], term[0].stride(), term[1], term[1].stride(), len(term[1]))


def activate(wide: torch.Tensor, term: Term, kind: Activation) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, cols), tiling = (len(wide), wide.shape[1] // 2), FORWARD_TILING
    out, max_gain = wide.new_empty((rows, cols)), wide.new_zeros(rows, dtype=torch.float32)
    arguments = (out, max_gain, wide, _arguments(term), rows, cols, kind.function, rank_block(len(term[1])))
    adapted_gate_kernel[tiling.grid(rows, cols)](*arguments, **tiling.options)
    return out, max_gain


def activate_backward(
    gradient: torch.Tensor,
    gradient_term: Term | None,
    wide: torch.Tensor,
    term: Term,
    kind: Activation,
    max_gain: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
) -> Operand:
    (rows, cols), tiling = gradient.shape, BACKWARD_TILING
    bound_kernel[(rows,)](gradient, largest_values(gradient_term), max_gain, bound, **row_options(cols))
    operand = torch.empty_like(wide, dtype=dtype), torch.empty_like(bound)
    inputs = (bound, gradient, _arguments(gradient_term), wide, _arguments(term), rows, cols)
    constants = (torch.finfo(dtype).max, kind.function, *(x and rank_block(len(x[1])) for x in (gradient_term, term)))
    adapted_gate_backward_kernel[tiling.grid(rows, cols)](*operand, *inputs, *constants, **tiling.options)
    return operand
