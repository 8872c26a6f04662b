"""Triton version of `adamw.adamw_twin`."""

import torch
import triton
import triton.language as tl

from fp8cli.kernels.adamw import MIX_A, MIX_B, Update

BLOCK = 2048


@triton.jit
def _mix(h: tl.tensor, MIX_A: tl.constexpr, MIX_B: tl.constexpr) -> tl.tensor:
    h = (h ^ (h >> 16)) * tl.full((), MIX_A, tl.uint32)
    h = (h ^ (h >> 13)) * tl.full((), MIX_B, tl.uint32)
    return h ^ (h >> 16)


@triton.jit
def _round_stochastically(value: tl.tensor, noise: tl.tensor) -> tl.tensor:
    bits = value.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["key"])
def adamw_kernel(
    weight_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    gradient_scale_ptr: tl.tensor,
    size: tl.tensor,
    key: tl.tensor,
    beta1: tl.tensor,
    one_minus_beta1: tl.tensor,
    beta2: tl.tensor,
    one_minus_beta2: tl.tensor,
    step_size: tl.tensor,
    second_correction: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    MIX_A: tl.constexpr,
    MIX_B: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    w = tl.load(weight_ptr + index, mask=inside, other=0.0).to(tl.float32)
    g = tl.load(gradient_ptr + index, mask=inside, other=0.0).to(tl.float32)
    m = tl.load(first_ptr + index, mask=inside, other=0.0).to(tl.float32)
    v = tl.load(second_ptr + index, mask=inside, other=0.0).to(tl.float32)
    gradient_scale = tl.load(gradient_scale_ptr)

    g = g * gradient_scale
    m = m * beta1 + g * one_minus_beta1
    v = v * beta2 + g * g * one_minus_beta2
    w = w - (tl.div_rn(m, tl.sqrt_rn(v) * second_correction + eps) * step_size + w * decay)
    if weight_ptr.dtype.element_ty == tl.bfloat16:
        noise = _mix(index.to(tl.uint32) + key.to(tl.uint32), MIX_A, MIX_B)
        w = _round_stochastically(w, noise)
        m = _round_stochastically(m, noise >> 16)
        v = _round_stochastically(v, _mix(noise, MIX_A, MIX_B))

    if gradient_scale == gradient_scale:
        tl.store(weight_ptr + index, w, mask=inside)
        tl.store(first_ptr + index, m, mask=inside)
        tl.store(second_ptr + index, v, mask=inside)


def adamw(
    weight: torch.Tensor,
    gradient: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    gradient_scale: torch.Tensor,
    update: Update,
    key: int,
) -> None:
    """The weight and its moments must be contiguous."""
    size = weight.numel()
    with torch.cuda.device_of(weight):
        adamw_kernel[(-(-size // BLOCK),)](
            weight,
            gradient.contiguous(),
            first,
            second,
            gradient_scale,
            size,
            key,
            *update,
            MIX_A,
            MIX_B,
            BLOCK,
            num_warps=8,
            enable_fp_fusion=False,  # the twin rounds after every multiplication
        )
