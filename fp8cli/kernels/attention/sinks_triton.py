"""Triton versions of the functions in `sinks`. The output and its gradient must be contiguous."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels.layouts import ceil_div, next_power_of_2

ELEMENTS = 4096  # A program handles about this many, as whole heads.


@triton.jit
def _heads(
    lse_ptr: tl.tensor,
    strides: tl.tuple,
    sinks_ptr: tl.tensor,
    count: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return this program's rows of [T * H, D], their elements' offsets and mask, their lse's pointers and sinks."""
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDE)[None, :]
    lse_pointers = lse_ptr + row // H * strides[0] + row % H * strides[1]
    sinks = tl.load(sinks_ptr + row % H).to(tl.float32)
    return row, row[:, None] * D + col, (row < count)[:, None] & (col < D), lse_pointers, sinks


@triton.jit
def sinks_kernel(
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    strides: tl.tuple,
    sinks_ptr: tl.tensor,
    count: tl.tensor,  # T * H
    UNIT: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    WIDE: tl.constexpr,  # D, rounded up to a power of two
    ROWS: tl.constexpr,
) -> None:
    row, offsets, inside, lse_pointers, sinks = _heads(lse_ptr, strides, sinks_ptr, count, H, D, WIDE, ROWS)
    lse = tl.load(lse_pointers, mask=row < count, other=0.0) / UNIT
    with_sinks = tl.maximum(lse, sinks) + tl.log(1.0 + tl.exp(-tl.abs(lse - sinks)))
    out = tl.load(out_ptr + offsets, mask=inside) * tl.exp(lse - with_sinks)[:, None]
    tl.debug_barrier()  # Several threads read each lse, and all must have it before one overwrites it.
    tl.store(out_ptr + offsets, out, mask=inside)
    tl.store(lse_pointers, with_sinks * UNIT, mask=row < count)


@triton.jit
def sink_gradient_kernel(
    terms_ptr: tl.tensor,  # float32 [T, H], for each token's term of the gradient
    gradient_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    strides: tl.tuple,
    sinks_ptr: tl.tensor,
    count: tl.tensor,
    UNIT: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, offsets, inside, lse_pointers, sinks = _heads(lse_ptr, strides, sinks_ptr, count, H, D, WIDE, ROWS)
    share = tl.exp(sinks - tl.load(lse_pointers, mask=row < count, other=0.0) / UNIT)
    gradient = tl.load(gradient_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    dots = tl.sum(gradient * tl.load(out_ptr + offsets, mask=inside, other=0.0), 1)
    tl.store(terms_ptr + row, -share * dots, mask=row < count)


def _launch(kernel: Any, *tensors: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor, unit: float) -> None:
    _, heads, size = tensors[-1].shape
    wide = next_power_of_2(size)
    rows = ELEMENTS // wide
    kernel[(ceil_div(lse.numel(), rows),)](
        *tensors, lse, lse.stride(), sinks, lse.numel(), unit, heads, size, wide, rows
    )


def add_sinks(out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor, unit: float) -> None:
    _launch(sinks_kernel, out, lse=lse, sinks=sinks, unit=unit)


def sink_gradient(
    gradient: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor, unit: float
) -> torch.Tensor:
    terms = lse.new_empty(lse.shape)
    _launch(sink_gradient_kernel, terms, gradient, out, lse=lse, sinks=sinks, unit=unit)
    return terms.sum(0).to(sinks.dtype)
