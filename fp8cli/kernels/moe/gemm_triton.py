"""Triton versions of the GEMMs in `gemm`, for Hopper. They move tiles by TMA, which pads and clips the edges.

Small experts give a tile only a few steps. So each program takes several tiles in one flattened loop, in which the
loads for its next tile overlap with the end of the current one.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8cli.kernels.layouts import Operand, ceil_div
from fp8cli.kernels.moe.grouped import BAND, Groups

WIDTH = 256  # A tile of the output is [BAND, WIDTH], and a step contracts over BAND.
OPTIONS = {"num_warps": 8, "num_stages": 3}
TILES_PER_PROGRAM = 3  # in `weights_gemm`, where experts differ in their number of steps

SIDE, STACK = tl.constexpr(BAND), tl.constexpr(8)


@triton.jit
def _corner(tile: tl.tensor, bands: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's band and first column. Going down STACK bands first lets neighbours share operands in L2."""
    tile, bands, in_stack = tl.cast(tile, tl.int32), tl.cast(bands, tl.int32), STACK * tl.cdiv(N, WIDTH)
    stack, within = tile // in_stack, tile % in_stack
    height = tl.minimum(bands - stack * STACK, STACK)
    return stack * STACK + within % height, within // height * WIDTH


@triton.jit
def _sources(band: tl.tensor, tokens_ptr: tl.tensor) -> tl.tensor:
    row = band * SIDE + tl.arange(0, SIDE)
    return row if tokens_ptr is None else tl.maximum(tl.load(tokens_ptr + row), 0)


@triton.jit
def rows_gemm_kernel(
    x: tl.tensor,  # a descriptor of the rows [P, K], or a pointer to the tokens [T, K]
    stack: tl.tensor,  # a descriptor of [E, N, K]
    out: tl.tensor,  # a descriptor of [P, N]
    x_scale_ptr: tl.tensor,
    stack_scale_ptr: tl.tensor,  # float32 [E]
    bias_ptr: tl.tensor,  # [E, N], or None
    tokens_ptr: tl.tensor,  # `Groups.tokens` to gather the rows, or None
    owners_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    experts: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write every `num_programs`-th tile of the bands that are in use."""
    bands = tl.load(ends_ptr + experts - 1) // SIDE
    for tile in tl.range(tl.program_id(0), bands * tl.cdiv(N, WIDTH), tl.num_programs(0), flatten=True):
        band, first_col = _corner(tile, bands, N, WIDTH)
        expert, source = tl.load(owners_ptr + band), _sources(band, tokens_ptr)
        total = tl.zeros((SIDE, WIDTH), tl.float32)
        for step in range(tl.cdiv(K, SIDE)):
            if tokens_ptr is None:
                a = x.load([band * SIDE, step * SIDE])
            else:
                inner = step * SIDE + tl.arange(0, SIDE)[None, :]
                # Past K, any of the row's values will do: they are finite, and the stack's are zeros.
                a = tl.load(x + source.to(tl.int64)[:, None] * K + (inner % K if K // SIDE * SIDE < K else inner))
            total = tl.dot(a, stack.load([expert, first_col, step * SIDE]).reshape(WIDTH, SIDE).T, total)
        col = first_col + tl.arange(0, WIDTH)
        # Finding the rows again here keeps them out of the registers that the loop carries.
        total *= (tl.load(x_scale_ptr + _sources(band, tokens_ptr)) * tl.load(stack_scale_ptr + expert))[:, None]
        if bias_ptr is not None:
            total += tl.load(bias_ptr + expert * N + col, mask=col < N, other=0.0)[None, :]
        out.store([band * SIDE, first_col], total.to(tl.bfloat16))


@triton.jit
def weights_gemm_kernel(
    a: tl.tensor,  # descriptors of [M, P], [N, P] and [E, M, N]
    b: tl.tensor,
    out: tl.tensor,
    squares_ptr: tl.tensor,  # float32 [E, programs], for partial sums of the output's squares, or None
    a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    FAST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write every `num_programs`-th tile of one expert's matrix."""
    expert = tl.program_id(1)
    start = tl.load(ends_ptr + expert - 1, mask=expert > 0, other=0)
    steps = (tl.load(ends_ptr + expert) - start) // SIDE
    tl.assume(steps > 0)
    scale, squares = tl.load(a_scale_ptr) * tl.load(b_scale_ptr), tl.zeros((SIDE,), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, SIDE) * tl.cdiv(N, WIDTH), tl.num_programs(0), flatten=True):
        band, first_col = _corner(tile, tl.cdiv(M, SIDE), N, WIDTH)
        total = tl.zeros((SIDE, WIDTH), tl.float32)
        for step in range(steps):
            left, right = a.load([band * SIDE, start + step * SIDE]), b.load([first_col, start + step * SIDE])
            total = tl.dot(left, right.T, total, max_num_imprecise_acc=None if FAST else SIDE)
        total *= scale
        out.store([expert, band * SIDE, first_col], total.to(tl.bfloat16).reshape(1, SIDE, WIDTH))
        if squares_ptr is not None:
            squares += tl.sum(total * total, 1)
    if squares_ptr is not None:
        tl.store(squares_ptr + expert * tl.num_programs(0) + tl.program_id(0), tl.sum(squares))


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


def _tiled(tensor: torch.Tensor, *tile: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, [*[1] * (tensor.ndim - 2), *tile])


def rows_gemm(
    x: Operand, stack: Operand, groups: Groups, gathers: bool, bias: torch.Tensor | None = None
) -> torch.Tensor:
    experts, cols, inner = stack[0].shape
    out = x[0].new_empty((len(groups.tokens), cols), dtype=torch.bfloat16)
    matrices = (x[0] if gathers else _tiled(x[0], BAND, BAND), _tiled(stack[0], WIDTH, BAND), _tiled(out, BAND, WIDTH))
    routing = (groups.tokens if gathers else None, groups.owners, groups.ends, experts)
    rows_gemm_kernel[(_multiprocessors(out.device),)](
        *matrices, x[1], stack[1], bias, *routing, cols, inner, WIDTH, **OPTIONS
    )
    return out


def weights_gemm(
    a: Operand, b: Operand, groups: Groups, is_fast: bool = True, wants_norm: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    rows, cols, width = len(a[0]), len(b[0]), WIDTH if is_fast else BAND  # Exact accumulation takes more registers.
    out = a[0].new_empty((len(groups.ends), rows, cols), dtype=torch.bfloat16)
    matrices = (_tiled(a[0], BAND, BAND), _tiled(b[0], width, BAND), _tiled(out, BAND, width))
    programs = ceil_div(ceil_div(rows, BAND) * ceil_div(cols, width), TILES_PER_PROGRAM)
    squares = out.new_empty((len(out), programs), dtype=torch.float32) if wants_norm else None
    arguments = (*matrices, squares, a[1], b[1], groups.ends, rows, cols, is_fast, width)
    weights_gemm_kernel[programs, len(out)](*arguments, **OPTIONS)
    return out, None if squares is None else squares.sum().sqrt()
