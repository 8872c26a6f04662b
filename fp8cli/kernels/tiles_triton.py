"""Helpers that read, scale and write one tile. LIMIT is always the largest value of the float8 dtype."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import target_info

from fp8cli.kernels.cast.tensorwise import SMALLEST_AMAX
from fp8cli.kernels.layouts import BLOCK, ceil_div

TILE = BLOCK

INF_BITS = tl.constexpr(0x7F800000)
SMALLEST = tl.constexpr(SMALLEST_AMAX)


class Tiling(NamedTuple):
    """The tile shape and launch options of a kernel that finds its tile with `tile_corner`."""

    height: int
    width: int
    stack: int
    warps: int

    @property
    def options(self) -> dict[str, int]:
        return {"HEIGHT": self.height, "WIDTH": self.width, "STACK": self.stack, "num_warps": self.warps}

    def grid(self, rows: int, cols: int) -> tuple[int]:
        return (ceil_div(rows, self.height) * ceil_div(cols, self.width),)


def kernel_input(x: torch.Tensor) -> torch.Tensor:
    """Make `x` contiguous, and widen a single column: Triton specializes on 1, and ptxas then merges casts of 0."""
    return torch.nn.functional.pad(x, (0, 1)).contiguous() if x.shape[-1] == 1 else x.contiguous()


def tile_count(rows: int, cols: int) -> int:
    return ceil_div(rows, TILE) * ceil_div(cols, TILE)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Return the bits of |x| as int32. They order like the magnitudes, with NaN above inf."""
    # This avoids the NaN-propagating float maximum, which Triton 3.8 miscompiles beside a transposed one-byte store.
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def load_tile(x_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's zero-padded square tile of a row-major matrix, and the tile's first row and column."""
    first_row, first_col = tile_corner(rows, cols, TILE, TILE, 1)
    return read_tile(x_ptr, first_row, first_col, rows, cols, cols, TILE, TILE), first_row, first_col


@triton.jit
def multiplier_and_scale(amax_bits: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return LIMIT / amax and its inverse, the scale. An amax that is not finite gives a NaN scale."""
    amax = tl.maximum(amax_bits.to(tl.float32, bitcast=True), tl.full((), SMALLEST, tl.float32))
    multiplier = tl.div_rn(tl.full(amax.shape, LIMIT, tl.float32), amax)
    scale = tl.div_rn(tl.full(amax.shape, 1.0, tl.float32), multiplier)
    return multiplier, tl.where(amax_bits < INF_BITS, scale, float("nan"))


@triton.jit
def multiplied(x: tl.tensor, multiplier: tl.tensor, amax_bits: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Return x * multiplier, clamped to the float8 range, or zeros where the amax is not finite."""
    scaled = tl.minimum(tl.maximum(x.to(tl.float32) * multiplier, -LIMIT), LIMIT)
    return tl.where(amax_bits < INF_BITS, scaled, 0.0)


@triton.jit
def rounded_to_odd(x: tl.tensor) -> tl.tensor:
    """Keep 8 significant bits, the last set if any dropped one was. That fits float16, and rounds to float8 as x."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits | ((bits & 0xFFFF) + 0xFFFF)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def rounded_for(out_ptr: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Round `x` to the dtype that `out_ptr` points to."""
    # On sm89, Triton first truncates to float16, which would turn a value just past a tie into the tie.
    if out_ptr.dtype.element_ty.is_fp8() and target_info.is_cuda() and not target_info.cuda_capability_geq(9, 0):
        x = rounded_to_odd(x)
    return x.to(out_ptr.dtype.element_ty)


@triton.jit
def update_amax(amax_ptr: tl.tensor, bits: tl.tensor) -> None:
    """Raise a float32 amax to at least `bits`. Integer atomics give the same result in any order."""
    tl.atomic_max(amax_ptr.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def update_row_amaxes(
    amaxes_ptr: tl.tensor, bits: tl.tensor, first_row: tl.tensor, rows: tl.tensor, AXIS: tl.constexpr
) -> None:
    """Fold a tile into the amaxes [rows] of a copy, straight (AXIS 1) or transposed (AXIS 0)."""
    row = first_row + tl.arange(0, bits.shape[1 - AXIS])
    tl.atomic_max(amaxes_ptr.to(tl.pointer_type(tl.int32)) + row, tl.max(bits, AXIS), mask=row < rows, sem="relaxed")


@triton.jit
def scaled_by_row(
    x: tl.tensor,
    amaxes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    first_row: tl.tensor,
    writes_scales: tl.tensor,
    unpadded_rows: tl.tensor,
    rows: tl.tensor,  # of the padded copy
    LIMIT: tl.constexpr,
    AXIS: tl.constexpr,  # the tile's axis that the copy contracts over
) -> tl.tensor:
    """Return a tile scaled by the amaxes from `update_row_amaxes`, and store its rows' scales if `writes_scales`."""
    row = first_row + tl.arange(0, x.shape[1 - AXIS])
    bits = magnitude_bits(tl.load(amaxes_ptr + row, mask=row < unpadded_rows, other=0.0))
    multiplier, scale = multiplier_and_scale(bits, LIMIT)
    tl.store(scale_ptr + row, scale, mask=(row < rows) & writes_scales)
    return multiplied(x, tl.expand_dims(multiplier, AXIS), tl.expand_dims(bits, AXIS), LIMIT)


@triton.jit
def program_from_the_end() -> tl.tensor:
    """Return this program's index, counted backwards. The end of what the last kernel wrote is still in L2."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def tile_corner(
    rows: tl.tensor, cols: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STACK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's first row and column. Going down STACK tiles first makes transposed writes longer."""
    band, within = tl.program_id(0) // (STACK * tl.cdiv(cols, WIDTH)), tl.program_id(0) % (STACK * tl.cdiv(cols, WIDTH))
    height = tl.minimum(tl.cdiv(rows, HEIGHT) - band * STACK, STACK)
    return (band * STACK + within % height) * HEIGHT, within // height * WIDTH


@triton.jit
def read_tile(
    x_ptr: tl.tensor,
    first_row: tl.tensor,
    first_col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load a [HEIGHT, WIDTH] tile of a row-major [rows, cols] matrix, with zeros outside the matrix."""
    row, col = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    corner = x_ptr + first_row.to(tl.int64) * stride + first_col
    return tl.load(corner + (row * stride + col), mask=(first_row + row < rows) & (first_col + col < cols), other=0.0)


@triton.jit
def read_rows(
    x_ptr: tl.tensor, row: tl.tensor, is_used: tl.tensor, col: tl.tensor, cols: tl.tensor, strides: tl.tuple
) -> tl.tensor:
    """Load these rows and columns of a strided matrix, with zeros in unused rows and past `cols`."""
    offsets = row[:, None] * strides[0] + col[None, :] * strides[1]
    return tl.load(x_ptr + offsets, mask=is_used[:, None] & (col < cols)[None, :], other=0.0)


@triton.jit
def store_tile(
    out_ptr: tl.tensor,
    tile: tl.tensor,
    first_row: tl.tensor,
    first_col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    stride: tl.tensor,
) -> None:
    """Round a float32 tile, and write the part of it that lies inside a row-major [rows, cols] matrix."""
    row, col = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    inside = (first_row + row < rows) & (first_col + col < cols)
    # The `where` keeps the compiler from merging the conversions of two stores. When one float8 conversion feeds
    # both a straight and a transposed store, ptxas 12.8 fills part of the transposed one from stale registers.
    # This works only if the two stores get their bounds from different arguments.
    data = rounded_for(out_ptr, tl.where(inside, tile, 0.0))
    # Only the tile's corner needs 64 bits.
    corner = out_ptr + first_row.to(tl.int64) * stride + first_col
    tl.store(corner + (row * stride + col), data, mask=inside)
