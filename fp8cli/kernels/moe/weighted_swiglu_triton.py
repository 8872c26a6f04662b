"""Triton versions of the functions in `weighted_swiglu`. All tensors must be contiguous."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.math_triton import quick_sigmoid
from fp8cli.kernels.rows_triton import read_chunk, write_chunk


@triton.jit
def weighted_swiglu_kernel(
    gate_up_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Write out [rows, WIDTH] from gate_up [rows, 2 * WIDTH] and weights [rows]. A program handles one row."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr, weight = gate_up_ptr + row * (2 * WIDTH), tl.load(weights_ptr + row)
    for start in range(0, WIDTH, CHUNK):
        gate, up = read_chunk(row_ptr, start, WIDTH, CHUNK), read_chunk(row_ptr + WIDTH, start, WIDTH, CHUNK)
        write_chunk(out_ptr + row * WIDTH, gate * quick_sigmoid(gate) * up * weight, start, WIDTH)


@triton.jit
def weighted_swiglu_backward_kernel(
    gradient_ptr: tl.tensor,  # [rows, WIDTH]
    gate_up_ptr: tl.tensor,  # [rows, 2 * WIDTH], as is its gradient
    weights_ptr: tl.tensor,  # [rows], as is its gradient
    grad_gate_up_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write the gradients of gate_up and of the routing weights. A program handles one row, a chunk at a time."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr, out_ptr = gate_up_ptr + row * (2 * WIDTH), grad_gate_up_ptr + row * (2 * WIDTH)
    weight, total = tl.load(weights_ptr + row), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        gate, up = read_chunk(row_ptr, start, WIDTH, CHUNK), read_chunk(row_ptr + WIDTH, start, WIDTH, CHUNK)
        gradient, sigmoid = read_chunk(gradient_ptr + row * WIDTH, start, WIDTH, CHUNK), quick_sigmoid(gate)
        silu, weighted = gate * sigmoid, gradient * weight
        write_chunk(out_ptr, weighted * up * (sigmoid + silu * (1.0 - sigmoid)), start, WIDTH)
        write_chunk(out_ptr + WIDTH, weighted * silu, start, WIDTH)
        total += gradient * silu * up
    tl.store(grad_weights_ptr + row, tl.sum(total))


def _options(width: int) -> dict[str, int]:
    return {"WIDTH": width, "CHUNK": 1024 if width <= 4096 else 2048, "num_warps": 4 if width <= 4096 else 8}


def forward(gate_up: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    with torch.cuda.device_of(out):
        weighted_swiglu_kernel[(len(out),)](gate_up, weights, out, **_options(out.shape[1]))
    return out


def backward(gradient: torch.Tensor, gate_up: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    outputs = torch.empty_like(gate_up), torch.empty_like(weights)
    with torch.cuda.device_of(gradient):
        weighted_swiglu_backward_kernel[(len(gradient),)](
            gradient, gate_up, weights, *outputs, **_options(gradient.shape[1])
        )
    return outputs
