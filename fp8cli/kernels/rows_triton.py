"""Helpers for kernels that hold a whole row in registers, as a tuple of chunks, and so scale it in one read."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.layouts import Operand, ceil_div, next_power_of_2
from fp8cli.kernels.tiles_triton import (
    magnitude_bits,
    multiplied,
    multiplier_and_scale,
    program_from_the_end,
    rounded_for,
    update_amax,
)

WARP_CHUNK = 256  # 16 bytes of bf16 for each of 32 threads
MAX_CHUNKS = 7
MAX_WARPS = 16


def row_options(width: int) -> dict[str, int]:
    """Choose the chunk size and warps for a row. On a width such as 8960, chunks waste less than one power of two."""
    warps = min(next_power_of_2(ceil_div(width, WARP_CHUNK * MAX_CHUNKS)), MAX_WARPS)
    return {"WIDTH": width, "CHUNK": warps * WARP_CHUNK, "num_warps": warps}


def launch_rows(kernel: Any, rows: int, width: int, row_cast: RowCast, operand: Operand, *arguments: Any) -> None:
    """Launch one program per row, with `write_row`'s pointers before `arguments`. `row_cast.empty` gives `operand`."""
    options = row_options(width) | {"LIMIT": torch.finfo(row_cast.dtype).max}
    for step in ("row",) if row_cast.by_row else ("measure", "tensor"):
        kernel[(rows,)](*operand, row_cast.amax, *arguments, STEP=step, **options)


@triton.jit
def read_chunk(row_ptr: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Load CHUNK elements of a row as float32, from column `start`, with zeros past WIDTH."""
    col = start + tl.arange(0, CHUNK)
    return tl.load(row_ptr + col, mask=col < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def write_chunk(row_ptr: tl.tensor, x: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> None:
    col = start + tl.arange(0, x.shape[0])
    tl.store(row_ptr + col, rounded_for(row_ptr, x), mask=col < WIDTH)


@triton.jit
def write_row(
    data_ptr: tl.tensor,  # float8 [rows, WIDTH]
    scale_ptr: tl.tensor,  # float32 [rows, 1] if STEP is "row", else []
    amax_ptr: tl.tensor,  # float32 []
    chunks: tl.tuple,  # the row in float32, as blocks of [CHUNK]
    STEP: tl.constexpr,  # "row"; or, for one scale, "measure" in a first launch and "tensor" in a second
    LIMIT: tl.constexpr,  # the float8 dtype's largest value
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Scale this program's row, write it as float8, and fold its amax into that of the whole tensor."""
    row = program_from_the_end().to(tl.int64)
    if STEP == "tensor":
        bits = magnitude_bits(tl.load(amax_ptr))
    else:
        running_amax = tl.zeros((CHUNK,), tl.int32)
        for index in tl.static_range(len(chunks)):
            running_amax = tl.maximum(running_amax, magnitude_bits(chunks[index]))
        bits = tl.max(running_amax)
        update_amax(amax_ptr, bits)
    if STEP != "measure":
        multiplier, scale = multiplier_and_scale(bits, LIMIT)
        if STEP == "row":
            tl.store(scale_ptr + row, scale)
        else:
            tl.store(scale_ptr, scale, mask=row == 0)
        for index in tl.static_range(len(chunks)):
            data = multiplied(chunks[index], multiplier, bits, LIMIT)
            write_chunk(data_ptr + row * WIDTH, data, index * CHUNK, WIDTH)
