"""Triton versions of `transport.pack` and `transport.unpack`. All tensors are contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.tiles_triton import (
    SMALLEST,
    Tiling,
    magnitude_bits,
    multiplied,
    multiplier_and_scale,
    read_tile,
    store_tile,
    tile_corner,
)

TILING = Tiling(height=16, width=256, stack=1, warps=4)


@triton.jit
def _maxima(
    maxima_ptr: tl.tensor,
    first_row: tl.tensor,
    first_col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    GRAIN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if GRAIN == "rows":
        row = first_row + tl.arange(0, HEIGHT)[:, None]
        maxima = tl.load(maxima_ptr + row, mask=row < rows, other=0.0)
    elif GRAIN == "columns":
        col = first_col + tl.arange(0, WIDTH)[None, :]
        maxima = tl.load(maxima_ptr + col, mask=col < cols, other=0.0)
    else:
        maxima = tl.load(maxima_ptr)
    return maxima


@triton.jit(do_not_specialize_on_alignment=["maxima_ptr"])
def transport_kernel(
    x_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    LIMIT: tl.constexpr,
    GRAIN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """Packs if the output is float8, and else unpacks."""
    first_row, first_col = tile_corner(rows, cols, HEIGHT, WIDTH, STACK)
    x = read_tile(x_ptr, first_row, first_col, rows, cols, cols, HEIGHT, WIDTH).to(tl.float32)
    maxima = _maxima(maxima_ptr, first_row, first_col, rows, cols, GRAIN, HEIGHT, WIDTH)
    if out_ptr.dtype.element_ty.is_fp8():
        multiplier, _ = multiplier_and_scale(magnitude_bits(maxima), LIMIT)
        values = multiplied(x, multiplier, magnitude_bits(maxima), LIMIT)
    else:
        shares = tl.where(tl.abs(x) == LIMIT, tl.where(x < 0, -1.0, 1.0), x * (1.0 / LIMIT))
        values = shares * tl.where(maxima < SMALLEST, SMALLEST, maxima)
    store_tile(out_ptr, values, first_row, first_col, rows, cols, cols)


def pack(x: torch.Tensor, maxima: torch.Tensor, out: torch.Tensor) -> None:
    _launch(x, maxima, out, out.dtype)


def unpack(data: torch.Tensor, maxima: torch.Tensor, out: torch.Tensor) -> None:
    _launch(data, maxima, out, data.dtype)


def _launch(source: torch.Tensor, maxima: torch.Tensor, out: torch.Tensor, dtype: torch.dtype) -> None:
    grain = "rows" if maxima.shape[0] > 1 else "columns" if maxima.shape[1] > 1 else "tensor"
    with torch.cuda.device_of(source):
        transport_kernel[TILING.grid(*source.shape)](
            source, maxima, out, *source.shape, torch.finfo(dtype).max, grain, **TILING.options
        )
