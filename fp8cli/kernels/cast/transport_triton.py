"""Triton versions of `transport.pack` and `transport.unpack`. All tensors must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels import tiles_triton as tiles
from fp8cli.kernels.tiles_triton import Tiling

TILING = Tiling(height=16, width=256, stack=1, warps=4)


@triton.jit
def _amaxes(
    amaxes_ptr: tl.tensor,
    first_row: tl.tensor,
    first_col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    GRANULARITY: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if GRANULARITY == "rows":
        row = first_row + tl.arange(0, HEIGHT)[:, None]
        amaxes = tl.load(amaxes_ptr + row, mask=row < rows, other=0.0)
    elif GRANULARITY == "columns":
        col = first_col + tl.arange(0, WIDTH)[None, :]
        amaxes = tl.load(amaxes_ptr + col, mask=col < cols, other=0.0)
    else:
        amaxes = tl.load(amaxes_ptr)
    return amaxes


@triton.jit(do_not_specialize_on_alignment=["amaxes_ptr"])
def transport_kernel(
    x_ptr: tl.tensor,  # [rows, cols]
    amaxes_ptr: tl.tensor,  # float32 [rows], [cols] or [1]
    out_ptr: tl.tensor,  # [rows, cols]
    rows: tl.tensor,
    cols: tl.tensor,
    LIMIT: tl.constexpr,
    GRANULARITY: tl.constexpr,  # "rows", "columns" or "tensor"
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """Pack x if the output is float8, and otherwise unpack it. A program handles one [HEIGHT, WIDTH] tile."""
    first_row, first_col = tiles.tile_corner(rows, cols, HEIGHT, WIDTH, STACK)
    x = tiles.read_tile(x_ptr, first_row, first_col, rows, cols, cols, HEIGHT, WIDTH).to(tl.float32)
    amaxes = _amaxes(amaxes_ptr, first_row, first_col, rows, cols, GRANULARITY, HEIGHT, WIDTH)
    if out_ptr.dtype.element_ty.is_fp8():
        multiplier, _ = tiles.multiplier_and_scale(tiles.magnitude_bits(amaxes), LIMIT)
        values = tiles.multiplied(x, multiplier, tiles.magnitude_bits(amaxes), LIMIT)
    else:
        fractions = tl.where(tl.abs(x) == LIMIT, tl.where(x < 0, -1.0, 1.0), x * (1.0 / LIMIT))
        values = fractions * tl.where(amaxes < tiles.SMALLEST, tiles.SMALLEST, amaxes)
    tiles.store_tile(out_ptr, values, first_row, first_col, rows, cols, cols)


def pack(x: torch.Tensor, amaxes: torch.Tensor, out: torch.Tensor) -> None:
    _launch(x, amaxes, out, out.dtype)


def unpack(data: torch.Tensor, amaxes: torch.Tensor, out: torch.Tensor) -> None:
    _launch(data, amaxes, out, data.dtype)


def _launch(source: torch.Tensor, amaxes: torch.Tensor, out: torch.Tensor, dtype: torch.dtype) -> None:
    granularity = "rows" if amaxes.shape[0] > 1 else "columns" if amaxes.shape[1] > 1 else "tensor"
    with torch.cuda.device_of(source):
        transport_kernel[TILING.grid(*source.shape)](
            source, amaxes, out, *source.shape, torch.finfo(dtype).max, granularity, **TILING.options
        )
