"""The casts with one scale for a whole tensor: by its present maximum, or by its past ones."""

import math

import torch

from fp8cli.kernels.layouts import Cast, Layouts, lay_out

# The least maximum for which every float8 type's scale, and its inverse, is a normal float32.
SMALLEST_AMAX = 2.0**-110


def amax_of(x: torch.Tensor) -> torch.Tensor:
    low, high = torch.aminmax(x)
    return torch.maximum(-low, high).float()


def multiplied(x: torch.Tensor, multiplier: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limit = torch.finfo(dtype).max
    # Clamp first: in the fnuz types, and in older releases of torch, overflow gives NaN.
    return (x.float() * multiplier).clamp_(-limit, limit).nan_to_num_(0.0).to(dtype)


def quantized(x: torch.Tensor, amax: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """(data, scale). A maximum that is not finite gives a NaN scale over zeros, so every product with them is NaN."""
    amax = amax.float()
    amax = torch.where(amax.isfinite(), amax.clamp(min=SMALLEST_AMAX), torch.nan)
    multiplier = torch.full_like(amax, torch.finfo(dtype).max) / amax
    return multiplied(x, multiplier, dtype), multiplier.reciprocal()


def cast_reference(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, amax: torch.Tensor | None = None) -> Cast:
    data, scale = quantized(x, amax_of(x) if amax is None else amax, dtype)
    return (*lay_out(data, layouts), scale)


def cast_delayed_reference(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, history: torch.Tensor) -> Cast:
    """Values above the largest in `history` are clamped to it. While that is zero, the present maximum serves."""
    seen, remembered = amax_of(x).abs().nan_to_num(math.inf, math.inf), history.amax()
    data, scale = quantized(x, torch.where(remembered > 0, remembered, seen), dtype)
    return (*lay_out(data, layouts), torch.where(seen.isfinite(), scale, torch.nan), seen)
