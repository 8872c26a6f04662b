"""Activation functions for Triton kernels, on float32."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def quick_sigmoid(x: tl.tensor) -> tl.tensor:
    """Return sigmoid(x). A squared rsqrt gives the reciprocal without the range checks of a division."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x), with an absolute error of about 2e-7."""
    return 2.0 * quick_sigmoid(2.0 * x) - 1.0


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return silu, gelu or gelu_tanh of x, and its slope. Each is x times a function that rises from 0 to 1."""
    if ACTIVATION == "silu":
        share = quick_sigmoid(x)
        rise = share * (1.0 - share)
    elif ACTIVATION == "gelu_tanh":
        # 0.5 * (1 + tanh(u)) is sigmoid(2u), and 1.5957... is 2 * sqrt(2 / pi).
        share = quick_sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
        rise = share * (1.0 - share) * 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2_E))
    return x * share, share + x * rise
