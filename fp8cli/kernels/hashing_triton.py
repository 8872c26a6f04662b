"""Triton version of the function in `hashing`, on uint32."""

import triton
import triton.language as tl

from fp8cli.kernels import hashing

MIX_A, MIX_B = tl.constexpr(hashing.MIX_A), tl.constexpr(hashing.MIX_B)


@triton.jit
def mix(h: tl.tensor) -> tl.tensor:
    h = (h ^ (h >> 16)) * tl.full((), MIX_A, tl.uint32)
    h = (h ^ (h >> 13)) * tl.full((), MIX_B, tl.uint32)
    return h ^ (h >> 16)
