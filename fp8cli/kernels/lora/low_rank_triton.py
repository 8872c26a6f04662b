"""Triton versions of the functions in `low_rank`. x and `out` must be contiguous, and C a multiple of 16."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels.hashing_triton import mix
from fp8cli.kernels.layouts import Operand, ceil_div
from fp8cli.kernels.lora.low_rank import MASK_BITS, MOST_RANKS, Mask
from fp8cli.kernels.lora.partial_sums_triton import count_parts, rank_block, summed_parts
from fp8cli.kernels.moe.grouped import BAND, Groups
from fp8cli.kernels.tiles_triton import program_from_the_end, read_rows

SHRINK = {"HEIGHT": 64, "WIDTH": 128, "num_warps": 4, "num_stages": 3}
OUTER = {"HEIGHT": 64, "WIDTH": 256, "num_warps": 4, "num_stages": 3}
EXPAND = {"HEIGHT": 64, "WIDTH": 128, "num_warps": 4}
PROGRAMS = 396  # A sum is split into parts until there are about this many programs, which fill a GPU.

BAND_ROWS, LARGEST_BLOCK, UNUSED_BITS = tl.constexpr(BAND), tl.constexpr(MOST_RANKS), tl.constexpr(32 - MASK_BITS)


@triton.jit
def _masked(tile: tl.tensor, row: tl.tensor, col: tl.tensor, seed_ptr: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Return a tile with zeros where dropout, if there is any, removes a value."""
    if seed_ptr is not None:
        bits = mix(mix((row + tl.load(seed_ptr)).to(tl.uint32))[:, None] + col.to(tl.uint32)[None, :])
        tile = tl.where((bits >> UNUSED_BITS).to(tl.int32) >= threshold, tile, 0.0)
    return tile


@triton.jit
def _sources(row: tl.tensor, rows: tl.tensor, tokens_ptr: tl.tensor, GATHERS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return where in x these rows are, and which of them hold a token."""
    if tokens_ptr is None:
        return row.to(tl.int64), row < rows
    else:
        token = tl.load(tokens_ptr + row)
        return (token if GATHERS else row).to(tl.int64), token >= 0


@triton.constexpr_function
def _move_fields(shift: int, is_low: bool) -> str:
    return f"""{{
        .reg .b32 high, size;
        shl.b32 high, $1, {8 * is_low};
        and.b32 size, high, 0x7F007F00;
        shr.u32 size, size, {shift};
        lop3.b32 $0, high, 0x80008000, size, 0xEA;
    }}"""  # The last line is (high & signs) | size.


@triton.jit
def _bytes(bits: tl.tensor, FLOAT8: tl.constexpr, IN_PTX: tl.constexpr, LOW: tl.constexpr) -> tl.tensor:
    """Return the finite float8 values in int16's high or LOW bytes as bf16: move their fields, and fix the bias."""
    shift: tl.constexpr = FLOAT8.fp_mantissa_width + 1
    if IN_PTX:  # This moves two values at once, which the compiler would not.
        moved = tl.inline_asm_elementwise(_move_fields(shift, LOW), "=r,r", [bits], tl.int16, True, 2)
    else:
        moved = ((bits << 8 if LOW else bits) >> shift) & (-0x8000 | 0x7F00 >> shift)
    return moved.to(tl.bfloat16, bitcast=True) * tl.full((), 2.0 ** (127 - FLOAT8.exponent_bias), tl.bfloat16)


@triton.jit
def shrink_kernel(
    x_ptr: tl.tensor,  # float8 [rows, cols], or [T, cols] if GATHERS
    scale_ptr: tl.tensor,  # float32, one for each row of x if BY_ROW
    tokens_ptr: tl.tensor,  # `Groups.tokens`, or None
    seed_ptr: tl.tensor,  # the Mask's, or None
    threshold: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ranks: tl.tensor,
    factor_ptr: tl.tensor,  # [E, ranks, cols]
    strides: tl.tuple,
    owners_ptr: tl.tensor,  # `Groups.owners`, or None
    out_ptr: tl.tensor,  # [parts, rows, ranks]
    GATHERS: tl.constexpr,
    BY_ROW: tl.constexpr,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write a partial sum for HEIGHT rows and RANKS ranks, over every `parts`-th tile of columns."""
    row, rank = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(2) * RANKS + tl.arange(0, RANKS)
    source, has_token = _sources(row, rows, tokens_ptr, GATHERS)
    if owners_ptr is not None:
        factor_ptr += tl.load(owners_ptr + tl.program_id(0) * HEIGHT // BAND_ROWS) * strides[0]
    total = tl.zeros((HEIGHT, RANKS), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(cols, WIDTH), tl.num_programs(1)):
        col = tile * WIDTH + tl.arange(0, WIDTH)
        x = _masked(
            read_rows(x_ptr, source, has_token, col, cols, (cols, 1)).to(tl.float32), row, col, seed_ptr, threshold
        )
        factor = read_rows(factor_ptr, rank, rank < ranks, col, cols, strides[1:])
        total = tl.dot(x.to(factor.dtype), tl.trans(factor), total)
    total *= tl.load(scale_ptr + source * BY_ROW, mask=has_token, other=0.0)[:, None] * gain
    offsets = (tl.program_id(1) * rows + row).to(tl.int64)[:, None] * ranks + rank[None, :]
    tl.store(out_ptr + offsets, total, mask=(row < rows)[:, None] & (rank < ranks)[None, :])


@triton.jit
def outer_kernel(
    x_ptr: tl.tensor,  # This and the next eight are as in `shrink_kernel`.
    scale_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ranks: tl.tensor,
    hidden_ptr: tl.tensor,  # [rows, ranks]
    strides: tl.tuple,
    ends_ptr: tl.tensor,  # `Groups.ends`, or None
    out_ptr: tl.tensor,  # [parts or E, ranks, cols]
    IN_PTX: tl.constexpr,
    GATHERS: tl.constexpr,
    BY_ROW: tl.constexpr,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write a sum for WIDTH columns and RANKS ranks, over one expert's rows or every `parts`-th tile of rows."""
    pair = tl.program_id(0) * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
    rank = tl.program_id(2) * RANKS + tl.arange(0, RANKS)
    part = tl.program_id(1)
    if ends_ptr is None:
        start, end, step = part * HEIGHT, rows, tl.num_programs(1) * HEIGHT
    else:
        start, end, step = tl.load(ends_ptr + part - 1, mask=part > 0, other=0), tl.load(ends_ptr + part), HEIGHT
    # The sum runs down x's columns, and a GPU transposes 16-bit values far faster than bytes. So x is read in pairs.
    pairs_ptr, pairs = x_ptr.to(tl.pointer_type(tl.int16)), cols // 16 * 8
    even, odd = tl.zeros((RANKS, WIDTH // 2), tl.float32), tl.zeros((RANKS, WIDTH // 2), tl.float32)
    for first_row in range(start, end, step):
        row = first_row + tl.arange(0, HEIGHT)
        source, has_token = _sources(row, rows, tokens_ptr, GATHERS)
        bits = read_rows(pairs_ptr, source, has_token, pair, pairs, (pairs, 1))
        hidden = read_rows(hidden_ptr, row, has_token, rank, ranks, strides)
        if BY_ROW:
            hidden = (hidden * tl.load(scale_ptr + source, mask=has_token, other=0.0)[:, None]).to(hidden.dtype)
        x = _masked(_bytes(bits, x_ptr.dtype.element_ty, IN_PTX, True), row, 2 * pair, seed_ptr, threshold)
        even = tl.dot(tl.trans(hidden), x.to(hidden.dtype), even)
        x = _masked(_bytes(bits, x_ptr.dtype.element_ty, IN_PTX, False), row, 2 * pair + 1, seed_ptr, threshold)
        odd = tl.dot(tl.trans(hidden), x.to(hidden.dtype), odd)
    total = tl.interleave(even, odd) * (gain if BY_ROW else gain * tl.load(scale_ptr))
    col = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    offsets = (part * ranks + rank).to(tl.int64)[:, None] * cols + col[None, :]
    tl.store(out_ptr + offsets, total, mask=(rank < ranks)[:, None] & (col < cols)[None, :])


@triton.jit
def expand_kernel(
    out_ptr: tl.tensor,  # [rows, cols]
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ranks: tl.tensor,
    hidden_ptr: tl.tensor,  # [rows, ranks]
    hidden_strides: tl.tuple,
    factor_ptr: tl.tensor,  # [E, ranks, cols]
    strides: tl.tuple,
    owners_ptr: tl.tensor,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Add the low-rank term to one [HEIGHT, WIDTH] tile."""
    tile = program_from_the_end()
    first_row = tile // tl.cdiv(cols, WIDTH) * HEIGHT
    row, col = first_row + tl.arange(0, HEIGHT), tile % tl.cdiv(cols, WIDTH) * WIDTH + tl.arange(0, WIDTH)
    pointers, inside = out_ptr + row.to(tl.int64)[:, None] * cols + col[None, :], (row < rows)[:, None] & (col < cols)
    out = tl.load(pointers, mask=inside)
    if owners_ptr is not None:
        factor_ptr += tl.load(owners_ptr + first_row // BAND_ROWS) * strides[0]
    rank = tl.arange(0, RANKS)
    hidden = read_rows(hidden_ptr, row, row < rows, rank, ranks, hidden_strides)
    term = tl.dot(hidden, read_rows(factor_ptr, rank, rank < ranks, col, cols, strides[1:]))
    if RANKS == LARGEST_BLOCK:  # Fewer ranks take no loop.
        for start in tl.range(RANKS, ranks, RANKS, num_stages=1):
            later = start + rank
            hidden = read_rows(hidden_ptr, row, row < rows, later, ranks, hidden_strides)
            term = tl.dot(hidden, read_rows(factor_ptr, later, later < ranks, col, cols, strides[1:]), term)
    tl.store(pointers, out + _masked(term * gain, row, col, seed_ptr, threshold), mask=inside)


def _dropout(mask: Mask | None) -> tuple[torch.Tensor | None, int, float]:
    return (None, 0, 1.0) if mask is None else (mask.seed, mask.threshold, mask.gain)


def _stack_strides(factor: torch.Tensor) -> tuple[int, ...]:
    return (0, *factor.stride())[-3:]


def _inputs(x: Operand, groups: Groups | None, mask: Mask | None, ranks: int) -> tuple[Any, ...]:
    rows = len(x[0] if groups is None else groups.tokens)
    return *x, groups and groups.tokens, *_dropout(mask), rows, x[0].shape[1], ranks


def shrink(
    x: Operand, factor: torch.Tensor, groups: Groups | None = None, gathers: bool = False, mask: Mask | None = None
) -> torch.Tensor:
    *_, rows, cols, ranks = inputs = _inputs(x, groups, mask, factor.shape[-2])
    tiles, block = ceil_div(rows, SHRINK["HEIGHT"]), rank_block(ranks)
    parts = count_parts(PROGRAMS, tiles, ceil_div(cols, SHRINK["WIDTH"]))
    out = factor.new_empty((parts, rows, ranks), dtype=torch.float32 if parts > 1 else None)
    own = (factor, _stack_strides(factor), groups and groups.owners, out)
    shrink_kernel[tiles, parts, ceil_div(ranks, block)](*inputs, *own, gathers, x[1].ndim > 0, block, **SHRINK)
    return summed_parts(out, factor.dtype) if parts > 1 else out[0]


def outer(
    hidden: torch.Tensor, x: Operand, groups: Groups | None = None, gathers: bool = False, mask: Mask | None = None
) -> torch.Tensor:
    *_, rows, cols, ranks = inputs = _inputs(x, groups, mask, hidden.shape[1])
    tiles, block = ceil_div(cols, OUTER["WIDTH"]), rank_block(ranks)
    parts = len(groups.ends) if groups else count_parts(PROGRAMS, tiles, ceil_div(rows, OUTER["HEIGHT"]))
    out = hidden.new_empty((parts, ranks, cols), dtype=None if groups else torch.float32)
    own = (hidden, hidden.stride(), groups and groups.ends, out, out.is_cuda and not torch.version.hip)
    outer_kernel[tiles, parts, ceil_div(ranks, block)](*inputs, *own, gathers, x[1].ndim > 0, block, **OUTER)
    return out if groups else summed_parts(out, hidden.dtype)


def expand(
    out: torch.Tensor,
    hidden: torch.Tensor,
    factor: torch.Tensor,
    groups: Groups | None = None,
    mask: Mask | None = None,
) -> None:
    (rows, cols), ranks = out.shape, hidden.shape[1]
    tiles = ceil_div(rows, EXPAND["HEIGHT"]) * ceil_div(cols, EXPAND["WIDTH"])
    factors = (hidden, hidden.stride(), factor, _stack_strides(factor), groups and groups.owners)
    expand_kernel[(tiles,)](out, *_dropout(mask), rows, cols, ranks, *factors, rank_block(ranks), **EXPAND)
