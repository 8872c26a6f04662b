"""What the kernels share that hold a whole row in registers, as a tuple of chunks: its scale needs no second read."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.tiles_triton import magnitude_bits, multiplied, multiplier_and_scale, rounded_for, update_amax

WARP_CHUNK = 256  # 16 bytes of bf16 for each of 32 threads
MOST_CHUNKS = 7
MOST_WARPS = 16


def row_options(width: int) -> dict[str, int]:
    """Chunks waste less than one power of two would, on widths such as 8960."""
    warps = min(triton.next_power_of_2(-(-width // (WARP_CHUNK * MOST_CHUNKS))), MOST_WARPS)
    return {"WIDTH": width, "CHUNK": warps * WARP_CHUNK, "num_warps": warps}


def launch_rows(kernel: Any, rows: int, width: int, how: RowCast, outputs: Any, *arguments: Any) -> None:
    """`outputs` are from `how.empty`. The kernel takes `write_row`'s pointers first."""
    (data, scale), plain = outputs
    options = row_options(width) | {"LIMIT": torch.finfo(how.dtype).max}
    for step in ("row",) if how.by_row else ("measure", "tensor"):
        kernel[(rows,)](data, scale, how.amax, plain, *arguments, STEP=step, **options)


@triton.jit
def read_chunk(row_ptr: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    col = start + tl.arange(0, CHUNK)
    return tl.load(row_ptr + col, mask=col < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def write_chunk(row_ptr: tl.tensor, x: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> None:
    col = start + tl.arange(0, x.shape[0])
    tl.store(row_ptr + col, rounded_for(row_ptr, x), mask=col < WIDTH)


@triton.jit
def write_row(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    chunks: tl.tuple,
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """STEP is `row`; or for one scale, `measure` in a first launch and `tensor` in a second."""
    row = tl.program_id(0).to(tl.int64)
    if STEP == "tensor":
        bits = magnitude_bits(tl.load(amax_ptr))
    else:
        largest = tl.zeros((CHUNK,), tl.int32)
        for index in tl.static_range(len(chunks)):
            largest = tl.maximum(largest, magnitude_bits(chunks[index]))
        bits = tl.max(largest)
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
            if plain_ptr is not None:
                write_chunk(plain_ptr + row * WIDTH, chunks[index], index * CHUNK, WIDTH)
