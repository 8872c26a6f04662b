"""Triton version of the function in `adamw`."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.hashing_triton import mix
from fp8cli.kernels.layouts import ceil_div
from fp8cli.kernels.optim import moments
from fp8cli.kernels.optim.adamw import Update

BLOCK = 2048
RUN = tl.constexpr(moments.RUN)
MIN_BITS = tl.constexpr(moments.MIN_BITS)
FIRST_BITS, SECOND_BITS = tl.constexpr(moments.FIRST_BITS), tl.constexpr(moments.SECOND_BITS)


@triton.jit
def _round_stochastically(value: tl.tensor, noise: tl.tensor) -> tl.tensor:
    bits = value.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _decoded(codes: tl.tensor, scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return ((codes << (23 - BITS)) + MIN_BITS).to(tl.float32, bitcast=True) * scales


@triton.jit
def _encoded(magnitudes: tl.tensor, noise: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.max(magnitudes, 1, keep_dims=True)
    inverse = tl.where(scales > 1e-37, tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales), 0.0)
    bits = tl.minimum(magnitudes * inverse, 1.0).to(tl.int32, bitcast=True)
    dither = (noise & 0xFFFF).to(tl.int32) << (7 - BITS)
    return tl.maximum(bits - MIN_BITS + dither, 0) >> (23 - BITS), scales


@triton.jit(do_not_specialize=["key"])
def adamw_kernel(
    weight_ptr: tl.tensor,  # [size], as are the gradient and both moments
    gradient_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # float32 [runs, 2] for 8-bit moments, else None
    gradient_scale_ptr: tl.tensor,  # float32 []; NaN skips the update
    size: tl.tensor,
    key: tl.tensor,  # seed of the stochastic rounding
    beta1: tl.tensor,
    one_minus_beta1: tl.tensor,
    beta2: tl.tensor,
    one_minus_beta2: tl.tensor,
    step_size: tl.tensor,
    second_correction: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Update a weight and its moments in place. A program handles BLOCK elements, as BLOCK / RUN whole runs."""
    run = tl.program_id(0).to(tl.int64) * (BLOCK // RUN) + tl.arange(0, BLOCK // RUN)[:, None]
    index = run * RUN + tl.arange(0, RUN)[None, :]
    inside = index < size
    w = tl.load(weight_ptr + index, mask=inside, other=0.0).to(tl.float32)
    g = tl.load(gradient_ptr + index, mask=inside, other=0.0).to(tl.float32)
    m = tl.load(first_ptr + index, mask=inside, other=0)
    v = tl.load(second_ptr + index, mask=inside, other=0)
    if scales_ptr is None:
        m, v = m.to(tl.float32), v.to(tl.float32)
    else:
        has_scales, code = run * RUN < size, m.to(tl.int32)
        m = _decoded(code & 0x7F, tl.load(scales_ptr + 2 * run, mask=has_scales, other=0.0), FIRST_BITS)
        m = tl.where((code & 0x7F) == 0, 0.0, tl.where(code >= 0x80, -m, m))
        v = _decoded(v.to(tl.int32), tl.load(scales_ptr + 2 * run + 1, mask=has_scales, other=0.0), SECOND_BITS)
        v = tl.where(inside, v * v, 0.0)
    gradient_scale = tl.load(gradient_scale_ptr)

    g = g * gradient_scale
    m = m * beta1 + g * one_minus_beta1
    v = v * beta2 + g * g * one_minus_beta2
    root = tl.sqrt_rn(v)
    w = w - (tl.div_rn(m, root * second_correction + eps) * step_size + w * decay)
    noise = mix(index.to(tl.uint32) + key.to(tl.uint32))
    if weight_ptr.dtype.element_ty == tl.bfloat16:
        w = _round_stochastically(w, noise)
    if scales_ptr is not None:
        code, first_scales = _encoded(tl.abs(m), noise >> 16, FIRST_BITS)
        m = code + tl.where(m < 0, 0x80, 0)
        v, second_scales = _encoded(root, mix(noise), SECOND_BITS)
    elif weight_ptr.dtype.element_ty == tl.bfloat16:
        m = _round_stochastically(m, noise >> 16)
        v = _round_stochastically(v, mix(noise))

    if gradient_scale == gradient_scale:
        tl.store(weight_ptr + index, w, mask=inside)
        tl.store(first_ptr + index, m, mask=inside)
        tl.store(second_ptr + index, v, mask=inside)
        if scales_ptr is not None:
            tl.store(scales_ptr + 2 * run, first_scales, mask=has_scales)
            tl.store(scales_ptr + 2 * run + 1, second_scales, mask=has_scales)


def adamw(
    weight: torch.Tensor,
    gradient: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    gradient_scale: torch.Tensor,
    update: Update,
    key: int,
    scales: torch.Tensor | None = None,
) -> None:
    """Run the update as one kernel. The weight and its moments must be contiguous."""
    size = weight.numel()
    pointers = (weight, gradient.contiguous(), first, second, scales, gradient_scale)
    with torch.cuda.device_of(weight):
        # Fused multiply-adds are off, because the reference rounds after every multiplication.
        adamw_kernel[(ceil_div(size, BLOCK),)](
            *pointers, size, key, *update, BLOCK, num_warps=8, enable_fp_fusion=False
        )
