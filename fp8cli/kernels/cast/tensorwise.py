"""The casts with one scale for a whole tensor: by its present maximum, or by its past ones."""

import math

import torch

from fp8cli.kernels.layouts import Cast, Layouts, lay_out

# The least maximum for which every float8 type's scale, and its inverse, is a normal float32.
SMALLEST_MAXIMUM = 2.0**-110


def largest_magnitude(x: torch.Tensor) -> torch.Tensor:
    low, high = torch.aminmax(x)
    return torch.maximum(-low, high).float()


def multiplied(x: torch.Tensor, multiplier: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limit = torch.finfo(dtype).max
    # Clamp first: in the fnuz types, and in older releases of torch, overflow gives NaN.
    return (x.float() * multiplier).clamp_(-limit, limit).nan_to_num_(0.0).to(dtype)


def quantized(x: torch.Tensor, maximum: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """(data, scale). A maximum that is not finite gives a NaN scale over zeros, so every product with them is NaN."""
    maximum = maximum.float()
    maximum = torch.where(maximum.isfinite(), maximum.clamp(min=SMALLEST_MAXIMUM), torch.nan)
    multiplier = torch.full_like(maximum, torch.finfo(dtype).max) / maximum
    return multiplied(x, multiplier, dtype), multiplier.reciprocal()


def cast_twin(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, maximum: torch.Tensor | None = None) -> Cast:
    data, scale = quantized(x, largest_magnitude(x) if maximum is None else maximum, dtype)
    return (*lay_out(data, layouts), scale)


def cast_delayed_twin(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, history: torch.Tensor) -> Cast:
    """Values above the largest in `history` are clamped to it. While that is zero, the present maximum serves."""
    seen, remembered = largest_magnitude(x).abs().nan_to_num(math.inf, math.inf), history.amax()
    data, scale = quantized(x, torch.where(remembered > 0, remembered, seen), dtype)
    return (*lay_out(data, layouts), torch.where(seen.isfinite(), scale, torch.nan), seen)
