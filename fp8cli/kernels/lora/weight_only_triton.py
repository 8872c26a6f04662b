"""The Triton version of the function in `weight_only`. The weight and the bias must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.layouts import ceil_div, next_power_of_2
from fp8cli.kernels.tiles_triton import read_rows

FEWEST_ROWS, MOST_ROWS = 16, 64  # `tl.dot` needs 16 rows.
OUTPUTS = 32  # Each program writes only this many outputs, so that there are enough programs to fill a GPU.
X_TILE_BYTES = 8192


@triton.jit
def weight_only_kernel(
    x_ptr: tl.tensor,  # [rows, inputs]
    weight_ptr: tl.tensor,  # float8 [E, outputs, inputs]
    scale_ptr: tl.tensor,  # float32 []
    bias_ptr: tl.tensor,  # [E, outputs], or None
    experts_ptr: tl.tensor,  # [rows], or None if E is 1
    out_ptr: tl.tensor,  # [rows, outputs]
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write OUTPUTS outputs of ROWS rows, or of a single row if each row has its own expert."""
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if experts_ptr is None:
        row, weight_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS), output.to(tl.int64)
        has_row = row < rows
    else:
        row = tl.program_id(0) + tl.arange(0, ROWS)
        weight_row = tl.load(experts_ptr + tl.program_id(0)).to(tl.int64) * outputs + output
        has_row = row == tl.program_id(0)
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in range(0, inputs, WIDTH):
        col = start + tl.arange(0, WIDTH)
        x = read_rows(x_ptr, row, has_row, col, inputs, (inputs, 1))
        weight = read_rows(weight_ptr, weight_row, output < outputs, col, inputs, (inputs, 1))
        total = tl.dot(weight.to(tl.float32).to(x.dtype), tl.trans(x), total)
    total *= tl.load(scale_ptr)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + weight_row, mask=output < outputs, other=0.0).to(tl.float32)[:, None]
    offsets = row[None, :] * outputs + output[:, None]
    tl.store(out_ptr + offsets, total, mask=has_row[None, :] & (output < outputs)[:, None])


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    experts: torch.Tensor | None = None,
) -> torch.Tensor:
    outputs, inputs = weight.shape[-2:]
    rows, out = x.numel() // inputs, x.new_empty((*x.shape[:-1], outputs))
    height = min(max(next_power_of_2(rows), FEWEST_ROWS), MOST_ROWS) if experts is None else FEWEST_ROWS
    grid = (ceil_div(rows, height) if experts is None else rows, ceil_div(outputs, OUTPUTS))
    tile = (height, OUTPUTS, X_TILE_BYTES // (height * x.itemsize))
    with torch.cuda.device_of(x):
        weight_only_kernel[grid](x.contiguous(), weight, scale, bias, experts, out, rows, outputs, inputs, *tile)
    return out
