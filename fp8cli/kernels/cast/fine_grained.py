"""The casts whose scales run along the contracted size. Each layout is rounded on its own."""

import torch

from fp8cli.kernels.cast.tensorwise import SMALLEST_MAXIMUM, largest_magnitude, multiplied, quantized
from fp8cli.kernels.layouts import BLOCK, MX_BLOCK, Cast, Layouts, scale_dtype, scale_shape, swizzled, zero_padded

MANTISSA_BITS = 23
EXPONENT_BIAS = 127
E8M0_NAN = 255


def cast_fine_twin(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, *maxima: torch.Tensor) -> Cast:
    """`maxima`, if they are known, are those of each layout that is asked for: [rows] or [], by its grain."""
    known, copies, scales = iter(maxima), [], []
    for matrix, shape, grain in zip((x, x.t()), layouts.shapes(*x.shape), layouts.grains, strict=True):
        if len(shape) == 2:
            data, scale = _cast_copy(zero_padded(matrix, shape), dtype, grain, next(known, None))
        else:
            data, scale = x.new_empty(0, dtype=dtype), x.new_zeros((), dtype=scale_dtype(grain))
        copies.append(data.view(shape))
        scales.append(scale)
    return (*copies, *scales)


def _cast_copy(
    x: torch.Tensor, dtype: torch.dtype, grain: str, maxima: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, inner = x.shape
    shape = scale_shape(grain, rows, inner)
    if grain == "tensor":
        return quantized(x, largest_magnitude(x) if maxima is None else maxima, dtype)
    if grain == "row":
        return quantized(x, _maxima(x, 1) if maxima is None else zero_padded(maxima[:, None], shape), dtype)
    if grain == "128x128":
        blocks = x.view(rows // BLOCK, BLOCK, -1, BLOCK)
        data, scale = quantized(blocks, _maxima(blocks, 1, 3), dtype)
        return data, zero_padded(scale[:, 0, :, 0], shape)
    if grain == "1x128":
        blocks = x.view(rows, -1, BLOCK)
        data, scale = quantized(blocks, _maxima(blocks, 2), dtype)
        return data, zero_padded(scale[..., 0].t(), shape)
    # Scales beyond the data are those of zeros.
    blocks = zero_padded(x, (shape[0], shape[1] * MX_BLOCK)).view(*shape, MX_BLOCK)
    data, exponents = _quantized_by_powers_of_two(blocks, dtype)
    return data.flatten(1)[:rows, :inner].contiguous(), swizzled(exponents) if grain == "mx-swizzled" else exponents


def _maxima(x: torch.Tensor, *dims: int) -> torch.Tensor:
    return x.abs().amax(dims, keepdim=True)


def _quantized_by_powers_of_two(blocks: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Each scale is rounded up, so that no value is clamped. The subtraction of bits is an exact logarithm."""
    maxima = _maxima(blocks, 2).float()
    limit = maxima.new_full((), torch.finfo(dtype).max).view(torch.int32)
    bits = maxima.clamp(min=SMALLEST_MAXIMUM).nan_to_num(1.0, 1.0).view(torch.int32)
    exponents = (bits - limit + (2**MANTISSA_BITS - 1)) >> MANTISSA_BITS
    multiplier = ((EXPONENT_BIAS - exponents) << MANTISSA_BITS).view(torch.float32)
    finite = maxima.isfinite()
    data = multiplied(blocks, torch.where(finite, multiplier, torch.nan), dtype)
    return data, torch.where(finite, EXPONENT_BIAS + exponents, E8M0_NAN)[..., 0].to(torch.uint8)
