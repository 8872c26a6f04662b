"""The Triton version of the convolution in `conv`. A program walks down a run of tokens, one channel to a lane."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from fp8cli.kernels.layouts import ceil_div
from fp8cli.kernels.math_triton import activated

RUN, CHANNELS, WARPS = 64, 512, 4


@triton.jit
def _row(ptr: tl.tensor, token: tl.tensor, col: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    inside = (col < WIDTH) & (token >= 0) & (token < tokens)
    return tl.load(ptr + tl.cast(token, tl.int64) * WIDTH + col, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _slide(window: tl.tuple, newest: tl.tensor, keeps_older: tl.tensor) -> tl.tuple:
    """Drop the oldest row of a window, and append one. At the start of a sample, the older rows become zeros."""
    moved: tl.tuple = ()
    for tap in tl.static_range(1, len(window)):
        moved += (tl.where(keeps_older, window[tap], 0.0),)
    moved += (newest,)
    return moved


@triton.jit(do_not_specialize=["tokens"])
def conv_kernel(
    x_ptr: tl.tensor,  # [tokens, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH, TAPS]
    bias_ptr: tl.tensor,  # [WIDTH], or None
    positions_ptr: tl.tensor,  # [tokens]
    dy_ptr: tl.tensor,  # [tokens, WIDTH], the output's gradient, or None in the forward pass
    out_ptr: tl.tensor,  # [tokens, WIDTH], receives the output, or the gradient of x
    partials_ptr: tl.tensor,  # float32 [runs, TAPS + 1, WIDTH] for the weight's and the bias's gradients, or None
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RUN: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Convolve RUN tokens, or backpropagate to them, which needs the outputs of TAPS - 1 later tokens too."""
    start, col = tl.program_id(1) * RUN, tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    zeros = tl.zeros((CHANNELS,), tl.float32)
    bias = zeros if bias_ptr is None else tl.load(bias_ptr + col, mask=col < WIDTH, other=0.0).to(tl.float32)
    before = tl.load(positions_ptr + start)
    weights: tl.tuple = ()
    window: tl.tuple = ()  # the last TAPS rows of x
    pending: tl.tuple = ()  # their gradients so far
    for tap in tl.static_range(TAPS):
        weights += (tl.load(weight_ptr + col * TAPS + tap, mask=col < WIDTH, other=0.0).to(tl.float32),)
        window += (tl.where(before >= TAPS - tap, _row(x_ptr, start - TAPS + tap, col, tokens, WIDTH), 0.0),)
        pending += (zeros,)
    grad_weights, grad_bias = pending, zeros

    for step in tl.range(RUN if dy_ptr is None else RUN + TAPS - 1, num_stages=4):
        token = start + step
        position = tl.load(positions_ptr + token, mask=token < tokens, other=0)
        window = _slide(window, _row(x_ptr, token, col, tokens, WIDTH), position > 0)
        total = bias
        for tap in tl.static_range(TAPS):
            total += window[tap] * weights[tap]
        out, slope = activated(total, "silu")
        if dy_ptr is not None:
            gradient = _row(dy_ptr, token, col, tokens, WIDTH) * slope
            own = tl.where(step < RUN, gradient, 0.0)  # The next program counts the later tokens.
            pending = _slide(pending, zeros, True)
            sums: tl.tuple = ()
            grads: tl.tuple = ()
            for tap in tl.static_range(TAPS):
                sums += (grad_weights[tap] + own * window[tap],)
                grads += (pending[tap] + tl.where(position >= TAPS - 1 - tap, gradient * weights[tap], 0.0),)
            grad_weights, pending, grad_bias = sums, grads, grad_bias + own
            out, token = pending[0], token - (TAPS - 1)
        inside = (col < WIDTH) & (token >= start) & (token < tokens)
        tl.store(out_ptr + tl.cast(token, tl.int64) * WIDTH + col, out.to(out_ptr.dtype.element_ty), mask=inside)

    if dy_ptr is not None:
        grad_weights += (grad_bias,)
        for tap in tl.static_range(TAPS + 1):
            offset = (tl.program_id(1).to(tl.int64) * (TAPS + 1) + tap) * WIDTH
            tl.store(partials_ptr + offset + col, grad_weights[tap], mask=col < WIDTH)


def _launch(inputs: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
    x, weight, *_ = inputs
    (tokens, width), taps = x.shape, weight.shape[1]
    grid, out = (ceil_div(width, CHANNELS), ceil_div(tokens, RUN)), torch.empty_like(x)
    partials = None if gradient is None else x.new_empty((grid[1], taps + 1, width), dtype=torch.float32)
    with torch.cuda.device_of(x):
        conv_kernel[grid](*inputs, gradient, out, partials, tokens, width, taps, RUN, CHANNELS, num_warps=WARPS)
    return out, partials


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        return _launch(inputs, None)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        grad_x, partials = _launch(ctx.saved_tensors, gradient.contiguous())
        sums = partials.sum(0)
        return grad_x, sums[:-1].t(), sums[-1] if ctx.needs_input_grad[2] else None, None


def convolve(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, positions: torch.Tensor) -> torch.Tensor:
    return _Convolve.apply(x.contiguous(), weight.contiguous(), bias, positions)
