"""Reference casts with a scale per row or per block. The straight and transposed copies are rounded separately."""

import torch

from fp8cli.kernels.cast.tensorwise import SMALLEST_AMAX, amax_of, multiplied, quantized
from fp8cli.kernels.layouts import BLOCK, MX_BLOCK, Cast, Layouts, scale_dtype, scale_shape, swizzled, zero_padded

MANTISSA_BITS = 23
EXPONENT_BIAS = 127
E8M0_NAN = 255


def cast_fine_reference(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, *amaxes: torch.Tensor) -> Cast:
    """Cast `x`. `amaxes`, if known, has one tensor per requested copy: [rows] or [], by its granularity."""
    known, copies, scales = iter(amaxes), [], []
    for matrix, shape, granularity in zip((x, x.t()), layouts.shapes(*x.shape), layouts.granularities, strict=True):
        if len(shape) == 2:
            data, scale = _cast_copy(zero_padded(matrix, shape), dtype, granularity, next(known, None))
        else:
            data, scale = x.new_empty(0, dtype=dtype), x.new_zeros((), dtype=scale_dtype(granularity))
        copies.append(data.view(shape))
        scales.append(scale)
    return (*copies, *scales)


def _cast_copy(
    x: torch.Tensor, dtype: torch.dtype, granularity: str, amaxes: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, inner = x.shape
    shape = scale_shape(granularity, rows, inner)
    if granularity == "tensor":
        return quantized(x, amax_of(x) if amaxes is None else amaxes, dtype)
    if granularity == "row":
        return quantized(x, _amaxes(x, 1) if amaxes is None else zero_padded(amaxes[:, None], shape), dtype)
    if granularity == "128x128":
        blocks = x.view(rows // BLOCK, BLOCK, -1, BLOCK)
        data, scale = quantized(blocks, _amaxes(blocks, 1, 3), dtype)
        return data, zero_padded(scale[:, 0, :, 0], shape)
    if granularity == "1x128":
        blocks = x.view(rows, -1, BLOCK)
        data, scale = quantized(blocks, _amaxes(blocks, 2), dtype)
        return data, zero_padded(scale[..., 0].t(), shape)
    # The padding of the scales gets the scale of a block of zeros.
    blocks = zero_padded(x, (shape[0], shape[1] * MX_BLOCK)).view(*shape, MX_BLOCK)
    data, exponents = _quantized_by_powers_of_two(blocks, dtype)
    scale = swizzled(exponents) if granularity == "mx-swizzled" else exponents
    return data.flatten(1)[:rows, :inner].contiguous(), scale


def _amaxes(x: torch.Tensor, *dims: int) -> torch.Tensor:
    return x.abs().amax(dims, keepdim=True)


def _quantized_by_powers_of_two(blocks: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return MX data and e8m0 scales. Scales round up, so nothing is clamped. Subtracting bits is an exact log2."""
    amaxes = _amaxes(blocks, 2).float()
    limit = amaxes.new_full((), torch.finfo(dtype).max).view(torch.int32)
    bits = amaxes.clamp(min=SMALLEST_AMAX).nan_to_num(1.0, 1.0).view(torch.int32)
    exponents = (bits - limit + (2**MANTISSA_BITS - 1)) >> MANTISSA_BITS
    multiplier = ((EXPONENT_BIAS - exponents) << MANTISSA_BITS).view(torch.float32)
    finite = amaxes.isfinite()
    data = multiplied(blocks, torch.where(finite, multiplier, torch.nan), dtype)
    return data, torch.where(finite, EXPONENT_BIAS + exponents, E8M0_NAN)[..., 0].to(torch.uint8)
