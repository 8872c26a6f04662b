"""Reference casts with one scale per tensor, from its current amax or (delayed scaling) from its past amaxes."""

import math

import torch

from fp8cli.kernels.layouts import Cast, Layouts, lay_out

# The smallest amax whose scale and inverse scale are normal float32 numbers for every float8 dtype.
SMALLEST_AMAX = 2.0**-110


def amax_of(x: torch.Tensor) -> torch.Tensor:
    low, high = torch.aminmax(x)
    return torch.maximum(-low, high).float()


def multiplied(x: torch.Tensor, multiplier: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return x * multiplier in a float8 dtype, clamped to its range, with NaN as zero."""
    limit = torch.finfo(dtype).max
    # Clamp first: in the fnuz types, and in older releases of torch, overflow gives NaN.
    return (x.float() * multiplier).clamp_(-limit, limit).nan_to_num_(0.0).to(dtype)


def quantized(x: torch.Tensor, amax: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (data, scale). An amax that is not finite gives zeros and a NaN scale, so a GEMM with them is NaN."""
    amax = amax.float()
    amax = torch.where(amax.isfinite(), amax.clamp(min=SMALLEST_AMAX), torch.nan)
    multiplier = torch.full_like(amax, torch.finfo(dtype).max) / amax
    return multiplied(x, multiplier, dtype), multiplier.reciprocal()


def cast_reference(
    x: torch.Tensor,
    dtype: torch.dtype,
    layouts: Layouts,
    amax: torch.Tensor | None = None,
    center: torch.Tensor | None = None,
) -> Cast:
    """Cast x [R, C] by its own amax, or by `amax`. A float32 `center` [C] is taken from each row, and adds its amax."""
    amax = amax_of(x) if amax is None else amax
    data, scale = quantized(x, amax, dtype) if center is None else quantized(x - center, amax + amax_of(center), dtype)
    return (*lay_out(data, layouts), scale)


def cast_delayed_reference(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, history: torch.Tensor) -> Cast:
    """Cast by the largest amax in `history`, clamping above it. While that is zero, use the amax of `x`."""
    current, past = amax_of(x).abs().nan_to_num(math.inf, math.inf), history.amax()
    data, scale = quantized(x, torch.where(past > 0, past, current), dtype)
    return (*lay_out(data, layouts), torch.where(current.isfinite(), scale, torch.nan), current)
