"""Reference cast of fused experts' weights [E, R, C], with one scale for each expert. R and C are multiples of 16.

Measuring an amax would take a second read of the weights. So the scale comes from an estimate, which a few rows give,
and an expert that exceeds its estimate is cast again by its true amax. Either way the result depends only on the
weights, and nothing is clipped. The estimate's headroom costs at most 4 of e4m3's 15 powers of two.
"""

from typing import Any, NamedTuple

import torch

from fp8cli.kernels.cast.tensorwise import quantized
from fp8cli.kernels.layouts import Layouts

SAMPLE_STRIDE = 128
HEADROOM = 16.0


class StackCast(NamedTuple):
    straight: Any  # [E, R, C], or None if it was not requested
    transposed: Any  # [E, C, R], likewise
    scales: torch.Tensor  # float32 [E]


def estimated_amaxes(stack: torch.Tensor) -> torch.Tensor:
    return stack[:, ::SAMPLE_STRIDE].abs().amax((1, 2)).float() * HEADROOM


def cast(stack: torch.Tensor, dtype: torch.dtype, layouts: Layouts) -> StackCast:
    bounds = torch.maximum(estimated_amaxes(stack), stack.abs().amax((1, 2)).float())
    data, scales = quantized(stack, bounds[:, None, None], dtype)
    return StackCast(
        data if layouts.straight else None, transposed(data) if layouts.transposed else None, scales.flatten()
    )


def transposed(stack: torch.Tensor) -> torch.Tensor:
    """Return a stack that is float8 already as [E, C, R]."""
    return stack.mT.contiguous()
