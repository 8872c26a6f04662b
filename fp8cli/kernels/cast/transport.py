"""Reference packing of a weight for the float8 all-gather, by the amaxes that its GEMM will scale it by.

Unpacking restores each amax exactly. The GEMM's cast therefore finds the same amaxes, and produces the same float8
values, as it would from the original weight.
"""

import torch

from fp8cli.kernels.cast.tensorwise import SMALLEST_AMAX, quantized


def pack(x: torch.Tensor, amaxes: torch.Tensor, out: torch.Tensor) -> None:
    """Quantize `x` into the float8 tensor `out`, both [R, C]. `amaxes` is float32 [R, 1], [1, C] or [1, 1]."""
    out.copy_(quantized(x, amaxes, out.dtype)[0])


def unpack(data: torch.Tensor, amaxes: torch.Tensor, out: torch.Tensor) -> None:
    """Dequantize `data` into `out`. An amax that is not finite gives NaN, because its data are zeros."""
    values, limit = data.float(), torch.finfo(data.dtype).max
    fractions = torch.where(values.abs() == limit, values.sign(), values * (1 / limit))
    out.copy_(fractions.mul_(amaxes.clamp(min=SMALLEST_AMAX)))
