"""Triton versions of the functions in `rotary`. Only x may have strides of its own, between tokens and between heads.

A token's heads are held as a tuple of blocks [heads, features], rounded up to powers of two: the first feature of each
rotated pair, the second, and then any features that are not rotated.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8cli.kernels.fused.normalizing import Norm
from fp8cli.kernels.fused.rotary import Rotation
from fp8cli.kernels.layouts import ceil_div, next_power_of_2
from fp8cli.kernels.tiles_triton import magnitude_bits, update_amax

# A backward program sums the gradient of a norm's weight over this many tokens.
TOKENS_PER_SUM = 8
WARP_ELEMENTS = {False: 2048, True: 1024}  # keyed by whether there is a norm


@triton.constexpr_function
def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _block(stride: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of SIZE features in each of COUNT heads, and their mask."""
    head, col = tl.arange(0, _power_of_two(COUNT))[:, None], tl.arange(0, _power_of_two(SIZE))[None, :]
    return head * stride + col, (head < COUNT) & (col < SIZE)


@triton.jit
def _load(ptr: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    offsets, inside = _block(stride, COUNT, SIZE)
    return tl.load(ptr + offsets, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _store(ptr: tl.tensor, x: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr) -> None:
    offsets, inside = _block(stride, COUNT, SIZE)
    tl.store(ptr + offsets, x.to(ptr.dtype.element_ty), mask=inside)


@triton.jit
def _read(
    ptr: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, D: tl.constexpr, R: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    if INTERLEAVED:
        pairs = _load(ptr, stride, COUNT, R)
        first, second = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    else:
        first, second = _load(ptr, stride, COUNT, R // 2), _load(ptr + R // 2, stride, COUNT, R // 2)
    blocks: tl.tuple = (first, second)
    if R < D:
        blocks += (_load(ptr + R, stride, COUNT, D - R),)
    return blocks


@triton.jit
def _write(
    ptr: tl.tensor, x: tl.tuple, COUNT: tl.constexpr, D: tl.constexpr, R: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    """Store heads contiguously."""
    if INTERLEAVED:
        _store(ptr, tl.interleave(x[0], x[1]), D, COUNT, R)
    else:
        _store(ptr, x[0], D, COUNT, R // 2)
        _store(ptr + R // 2, x[1], D, COUNT, R // 2)
    if R < D:
        _store(ptr + R, x[2], D, COUNT, D - R)


@triton.jit
def _mean_product(a: tl.tuple, b: tl.tuple, SPAN: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """Return the mean of a * b over each norm's features, which are those of SPAN heads: one, or all."""
    total = tl.sum(a[0] * b[0] + a[1] * b[1], 1, keep_dims=True)
    if len(a) == 3:
        total += tl.sum(a[2] * b[2], 1, keep_dims=True)
    return (total if SPAN == 1 else tl.sum(total, 0, keep_dims=True)) / (SPAN * D)


@triton.jit
def _scaled(x: tl.tuple, factor: tl.tensor, weight: tl.tuple, OFFSET: tl.constexpr) -> tl.tuple:
    """Return x * factor * (weight + OFFSET). An empty tuple is a weight of one."""
    out: tl.tuple = ()
    for index in tl.static_range(len(x)):
        out += (x[index] * factor if len(weight) == 0 else x[index] * factor * (weight[index] + OFFSET),)
    return out


@triton.jit(do_not_specialize=["positions"])
def rotary_kernel(
    out_ptr: tl.tensor,  # [tokens, HEADS, D]
    x_ptr: tl.tensor,  # the same shape
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    cos_ptr: tl.tensor,  # [positions, R], as is sin; token t uses row t % positions
    sin_ptr: tl.tensor,
    positions: tl.tensor,
    weight_ptr: tl.tensor,  # [SPAN * D], or None
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    SPAN: tl.constexpr,  # the number of heads under one norm, or 0 without a norm
    HEADS: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Normalize and rotate. A program handles all heads of one token."""
    token, angle = tl.program_id(0).to(tl.int64), tl.program_id(0) % positions * R
    cos, sin = _read(cos_ptr + angle, 0, 1, R, R, INTERLEAVED), _read(sin_ptr + angle, 0, 1, R, R, INTERLEAVED)
    x = _read(x_ptr + token * token_stride, head_stride, HEADS, D, R, INTERLEAVED)
    if SPAN:
        weight = () if weight_ptr is None else _read(weight_ptr, D, SPAN, D, R, INTERLEAVED)
        x = _scaled(x, tl.rsqrt(_mean_product(x, x, SPAN, D) + eps), weight, OFFSET)
    out: tl.tuple = (x[0] * cos[0] - x[1] * sin[0], x[1] * cos[1] + x[0] * sin[1])
    if R < D:
        out += (x[2],)
    _write(out_ptr + token * (HEADS * D), out, HEADS, D, R, INTERLEAVED)


@triton.jit(do_not_specialize=["tokens", "positions"])
def rotary_backward_kernel(
    gradient_ptr: tl.tensor,  # [tokens, HEADS, D]
    sums_ptr: tl.tensor,  # float32 [programs, SPAN * D] for partial sums of the weight's gradient, or None
    amax_ptr: tl.tensor,  # float32 [], receives the amax of out
    tokens: tl.tensor,
    out_ptr: tl.tensor,  # receives the gradient of x
    x_ptr: tl.tensor,  # the forward input, read only with a norm
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    positions: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Backpropagate through `rotary_kernel`, whose shapes apply. A program takes every `num_programs`-th token."""
    weight = () if weight_ptr is None else _read(weight_ptr, D, SPAN, D, R, INTERLEAVED)
    # Both stay with their threads until the loop ends, as a reduction across warps would stall each token.
    sums: tl.tuple = ()
    for index in tl.static_range(len(weight)):
        sums += (tl.zeros((_power_of_two(HEADS), weight[index].shape[1]), tl.float32),)
    bits = tl.zeros((_power_of_two(HEADS),), tl.int32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        angle, start = token % positions * R, tl.cast(token, tl.int64) * (HEADS * D)
        cos, sin = _read(cos_ptr + angle, 0, 1, R, R, INTERLEAVED), _read(sin_ptr + angle, 0, 1, R, R, INTERLEAVED)
        dy = _read(gradient_ptr + start, D, HEADS, D, R, INTERLEAVED)
        out: tl.tuple = (dy[0] * cos[0] + dy[1] * sin[1], dy[1] * cos[1] - dy[0] * sin[0])
        if R < D:
            out += (dy[2],)
        if SPAN:
            x = _read(x_ptr + tl.cast(token, tl.int64) * token_stride, head_stride, HEADS, D, R, INTERLEAVED)
            inverse_rms = tl.rsqrt(_mean_product(x, x, SPAN, D) + eps)
            unit = _scaled(x, inverse_rms, (), 0.0)
            new_sums: tl.tuple = ()
            for index in tl.static_range(len(sums)):
                new_sums += (sums[index] + out[index] * unit[index],)
            sums, weighted = new_sums, _scaled(out, inverse_rms, weight, OFFSET)
            projection = _mean_product(weighted, unit, SPAN, D)
            out = ()
            for index in tl.static_range(len(x)):
                out += (weighted[index] - unit[index] * projection,)
        _write(out_ptr + start, out, HEADS, D, R, INTERLEAVED)
        for index in tl.static_range(len(out)):  # The blocks' padding holds zeros.
            bits = tl.maximum(bits, tl.max(magnitude_bits(out[index].to(out_ptr.dtype.element_ty)), 1))
    update_amax(amax_ptr, tl.max(bits))
    if sums_ptr is not None:
        totals: tl.tuple = ()
        for index in tl.static_range(len(sums)):
            totals += (tl.sum(sums[index], 0, keep_dims=True) if SPAN == 1 else sums[index],)
        _write(sums_ptr + tl.program_id(0).to(tl.int64) * (SPAN * D), totals, SPAN, D, R, INTERLEAVED)


def _launch(kernel: Any, programs: int, x: torch.Tensor, rotation: Rotation, norm: Norm | None, *first: Any) -> Any:
    """Launch either kernel, with `first` before the arguments that they share, and return its output."""
    (_, heads, size), (positions, rotated), out = x.shape, rotation.cos.shape, x.new_empty(x.shape)
    span = heads if rotation.norm_spans_heads else 1
    norm_arguments = (None, 0.0, 0.0, 0) if norm is None else (norm.weight, norm.eps, norm.offset, span)
    arguments = (out, x, *x.stride()[:2], *rotation[:2], positions, *norm_arguments)
    warps = min(next_power_of_2(ceil_div(heads * size, WARP_ELEMENTS[norm is not None])), 16)
    kernel[(programs,)](*first, *arguments, heads, size, rotated, rotation.is_interleaved, num_warps=warps)
    return out


def rotate(x: torch.Tensor, rotation: Rotation, norm: Norm | None) -> torch.Tensor:
    return _launch(rotary_kernel, len(x), x, rotation, norm)


def rotate_backward(
    gradient: torch.Tensor, x: torch.Tensor | None, rotation: Rotation, norm: Norm | None, amax: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    tokens = len(gradient)
    programs = tokens if norm is None else ceil_div(tokens, TOKENS_PER_SUM)
    sums = None if norm is None or norm.weight is None else amax.new_empty((programs, len(norm.weight)))
    source = gradient if x is None else x
    out = _launch(rotary_backward_kernel, programs, source, rotation, norm, gradient, sums, amax, tokens)
    return out, None if sums is None else sums.sum(0)
