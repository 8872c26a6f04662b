"""Triton versions of the functions in `adapted_gate`. Only the factors may be strided, and R is at most MOST_RANKS."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.fused.activation import Activation
from fp8cli.kernels.fused.activation_triton import STEEPEST, bound_kernel
from fp8cli.kernels.layouts import ceil_div
from fp8cli.kernels.lora.adapted_gate import Activated, AdaptedGradients, Term, largest_values
from fp8cli.kernels.lora.partial_sums_triton import can_prefetch, count_parts, rank_block, summed_parts
from fp8cli.kernels.math_triton import activated
from fp8cli.kernels.rows_triton import row_options

FORWARD = {"HEIGHT": 128, "WIDTH": 64, "num_warps": 8}
BACKWARD = {"HEIGHT": 32, "WIDTH": 64, "num_warps": 4}
FORWARD_PROGRAMS, BACKWARD_PROGRAMS = 528, 1584
STAGES = 3
BACKWARD_REGISTERS = 168  # Three programs then fit on a multiprocessor. Up to 32 ranks, nothing spills.


@triton.jit
def _factor_rows(factor: tl.tuple, row: tl.tensor, rows: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """Load these rows of a factor [rows, ranks], which comes as its pointer, `ranks` and its two strides."""
    return tiles.read_rows(factor[0], row, row < rows, tl.arange(0, RANKS), factor[1], factor[2:])


@triton.jit
def _factor_columns(factor: tl.tuple, col: tl.tensor, cols: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """Load these columns of a factor [ranks, cols]."""
    rank = tl.arange(0, RANKS)
    return tiles.read_rows(factor[0], rank, rank < factor[1], col, cols, factor[2:])


@triton.jit
def _with_term(x_ptr: tl.tensor, corner: tl.tuple, sizes: tl.tuple, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return a tile of x plus left @ right, in float32. `sizes` are x's rows, columns and stride."""
    x = tiles.read_tile(x_ptr, corner[0], corner[1], sizes[0], sizes[1], sizes[2], left.shape[0], right.shape[1])
    return x + tl.dot(left, right)


@triton.jit
def adapted_gate_kernel(
    out_ptr: tl.tensor,  # [rows, cols]
    max_gain_ptr: tl.tensor,  # float32 [rows], zero on entry
    sums_ptr: tl.tensor,  # [parts, rows, down ranks], for partial sums of out @ down_a.T
    wide_ptr: tl.tensor,  # [rows, 2 * cols]
    hidden: tl.tuple,  # the factors of the term of gate and up: [rows, ranks] and [ranks, 2 * cols]
    lora_b: tl.tuple,
    down_a: tl.tuple,  # [down ranks, cols], or None
    rows: tl.tensor,
    cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    RANKS: tl.constexpr,
    DOWN_RANKS: tl.constexpr,
    STAGES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Activate HEIGHT rows, in every `parts`-th tile of columns."""
    parts, bands = tl.num_programs(0) // tl.cdiv(rows, HEIGHT), tl.cdiv(cols, WIDTH)
    part, first_row = tl.program_id(0) % parts, tl.program_id(0) // parts * HEIGHT
    row, sizes = first_row + tl.arange(0, HEIGHT), (rows, cols, 2 * cols)
    left = _factor_rows(hidden, row, rows, RANKS)
    amaxes, total = tl.zeros((HEIGHT,), tl.float32), tl.zeros((HEIGHT, DOWN_RANKS), tl.float32)
    for band in tl.range(part, bands, parts, num_stages=STAGES):
        first_col = tl.cast(band * WIDTH, tl.int32)
        corner, col = (first_row, first_col), first_col + tl.arange(0, WIDTH)
        gate = _with_term(wide_ptr, corner, sizes, left, _factor_columns(lora_b, col, cols, RANKS))
        up = _with_term(wide_ptr + cols, corner, sizes, left, _factor_columns(lora_b, cols + col, 2 * cols, RANKS))
        out = (activated(gate, ACTIVATION)[0] * up).to(left.dtype)
        tiles.store_tile(out_ptr, out, first_row, first_col, rows, cols, cols)
        amaxes = tl.maximum(amaxes, tl.max(tl.maximum(tl.abs(gate), tl.abs(up)), 1))  # A NaN shows in the output.
        if down_a is not None:
            total = tl.dot(out, tl.trans(_factor_columns(down_a, col, cols, DOWN_RANKS)), total)
    tiles.update_row_amaxes(max_gain_ptr, tiles.magnitude_bits(amaxes * STEEPEST)[:, None], first_row, rows, 1)
    if down_a is not None:
        tiles.store_tile(sums_ptr + part * rows * down_a[1], total, first_row, 0, rows, down_a[1], down_a[1])


@triton.jit
def adapted_gate_backward_kernel(
    data_ptr: tl.tensor,  # float8 [rows, 2 * cols]
    scale_ptr: tl.tensor,
    grad_b_ptr: tl.tensor,  # [parts, 2 * cols, ranks], for partial sums
    grad_a_ptr: tl.tensor,  # [parts, down ranks, cols], likewise
    bound_ptr: tl.tensor,
    gradient_ptr: tl.tensor,  # [rows, cols]
    grad_hidden: tl.tuple,  # the factors of the gradient's term: [rows, down ranks] and [down ranks, cols], or None
    down_a: tl.tuple,
    wide_ptr: tl.tensor,  # This and the next two are as in `adapted_gate_kernel`.
    hidden: tl.tuple,
    lora_b: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    LIMIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RANKS: tl.constexpr,
    DOWN_RANKS: tl.constexpr,
    STAGES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Backpropagate through WIDTH columns of gate and of up, in every `parts`-th tile of rows."""
    first_col, part = tl.program_id(0) * WIDTH, tl.program_id(1)
    col, sizes = first_col + tl.arange(0, WIDTH), (rows, cols, 2 * cols)
    bits = tiles.magnitude_bits(tl.load(bound_ptr))
    multiplier, scale = tiles.multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr, scale, mask=first_col + part == 0)
    gate_b, up_b = _factor_columns(lora_b, col, cols, RANKS), _factor_columns(lora_b, cols + col, 2 * cols, RANKS)
    gate_sum, up_sum = tl.zeros((WIDTH, RANKS), tl.float32), tl.zeros((WIDTH, RANKS), tl.float32)
    down_sum = tl.zeros((WIDTH, DOWN_RANKS), tl.float32)
    if down_a is not None:
        down_right = _factor_columns(down_a, col, cols, DOWN_RANKS)
    for band in tl.range(part, tl.cdiv(rows, HEIGHT), tl.num_programs(1), num_stages=STAGES):
        first_row = tl.cast(band * HEIGHT, tl.int32)
        corner, row = (first_row, first_col), first_row + tl.arange(0, HEIGHT)
        left = _factor_rows(hidden, row, rows, RANKS)
        gate, up = (
            _with_term(wide_ptr, corner, sizes, left, gate_b),
            _with_term(wide_ptr + cols, corner, sizes, left, up_b),
        )
        if down_a is None:
            gradient = tiles.read_tile(gradient_ptr, first_row, first_col, rows, cols, cols, HEIGHT, WIDTH)
        else:
            down_left = _factor_rows(grad_hidden, row, rows, DOWN_RANKS)
            gradient = _with_term(gradient_ptr, corner, (rows, cols, cols), down_left, down_right)
        opening, slope = activated(gate, ACTIVATION)
        halves = (gradient * up * slope, gradient * opening)
        for half in tl.static_range(2):
            data = halves[half] * multiplier  # The bound makes a clamp needless. If it is not finite, the scale is NaN.
            tiles.store_tile(data_ptr + half * cols, data, first_row, first_col, rows, cols, 2 * cols)
        gate_sum = tl.dot(tl.trans(halves[0].to(left.dtype)), left, gate_sum)
        up_sum = tl.dot(tl.trans(halves[1].to(left.dtype)), left, up_sum)
        if down_a is not None:
            down_sum = tl.dot(tl.trans((opening * up).to(left.dtype)), down_left, down_sum)
    ranks = lora_b[1]
    tiles.store_tile(grad_b_ptr + 2 * part * cols * ranks, gate_sum, first_col, 0, cols, ranks, ranks)
    tiles.store_tile(grad_b_ptr + (2 * part + 1) * cols * ranks, up_sum, first_col, 0, cols, ranks, ranks)
    if down_a is not None:
        grad_a_ptr += part * down_a[1] * cols
        tiles.store_tile(grad_a_ptr, tl.trans(down_sum), 0 * part, first_col, down_a[1], cols, cols)


def _factors(term: Term | None) -> tuple[Any, ...]:
    return (None, None) if term is None else tuple((x, len(term[1]), *x.stride()) for x in term)


def _constants(kind: Activation, term: Term, down_a: torch.Tensor | None) -> tuple[Any, ...]:
    blocks = rank_block(len(term[1])), rank_block(0 if down_a is None else len(down_a))
    return kind.function, *blocks, STAGES if can_prefetch(term[0]) else 1


def activate(wide: torch.Tensor, term: Term, kind: Activation, lora_a: torch.Tensor | None) -> Activated:
    rows, cols = len(wide), wide.shape[1] // 2
    bands = ceil_div(rows, FORWARD["HEIGHT"])
    parts = count_parts(FORWARD_PROGRAMS, bands, ceil_div(cols, FORWARD["WIDTH"]))
    out, max_gain = wide.new_empty((rows, cols)), wide.new_zeros(rows, dtype=torch.float32)
    sums = None if lora_a is None else wide.new_empty((parts, rows, len(lora_a)), dtype=torch.float32)
    inputs = (wide, *_factors(term), None if lora_a is None else (lora_a, len(lora_a), *lora_a.stride()), rows, cols)
    adapted_gate_kernel[(bands * parts,)](out, max_gain, sums, *inputs, *_constants(kind, term, lora_a), **FORWARD)
    return Activated(out, max_gain, None if sums is None else summed_parts(sums, wide.dtype))


def activate_backward(
    gradient: torch.Tensor,
    gradient_term: Term | None,
    wide: torch.Tensor,
    term: Term,
    kind: Activation,
    max_gain: torch.Tensor,
    bound: torch.Tensor,
    dtype: torch.dtype,
) -> AdaptedGradients:
    (rows, cols), down_a = gradient.shape, None if gradient_term is None else gradient_term[1]
    bound_kernel[(rows,)](gradient, largest_values(gradient_term), max_gain, bound, **row_options(cols))
    strips = ceil_div(cols, BACKWARD["WIDTH"])
    parts = count_parts(BACKWARD_PROGRAMS, strips, ceil_div(rows, BACKWARD["HEIGHT"]))
    operand = torch.empty_like(wide, dtype=dtype), torch.empty_like(bound)
    grad_b = wide.new_empty((parts, 2 * cols, len(term[1])))
    grad_a = None if down_a is None else wide.new_empty((parts, *down_a.shape))
    inputs = (bound, gradient, *_factors(gradient_term), wide, *_factors(term), rows, cols, torch.finfo(dtype).max)
    constants = _constants(kind, term, down_a)
    is_lean = wide.is_cuda and can_prefetch(wide) and max(constants[1:3]) <= 32
    options = BACKWARD | {"maxnreg": BACKWARD_REGISTERS} if is_lean else BACKWARD
    adapted_gate_backward_kernel[strips, parts](*operand, grad_b, grad_a, *inputs, *constants, **options)
    return AdaptedGradients(operand, summed_parts(grad_b), None if grad_a is None else summed_parts(grad_a))
