"""A weight on its way between ranks: float8 under the maxima that a product will scale it by.

Unpacking gives each largest magnitude back exactly. The product's own cast therefore finds the same maxima, and
makes the same float8 values as it would of the original.
"""

import torch

from fp8cli.kernels.cast.tensorwise import SMALLEST_AMAX, quantized


def pack(x: torch.Tensor, amaxes: torch.Tensor, out: torch.Tensor) -> None:
    """`x` and `out` are [R, C]. `maxima` is float32, and [R, 1], [1, C] or [1, 1]."""
    out.copy_(quantized(x, amaxes, out.dtype)[0])


def unpack(data: torch.Tensor, amaxes: torch.Tensor, out: torch.Tensor) -> None:
    """A maximum that is not finite gives NaN, as its data are zeros."""
    values, limit = data.float(), torch.finfo(data.dtype).max
    shares = torch.where(values.abs() == limit, values.sign(), values * (1 / limit))
    out.copy_(shares.mul_(amaxes.clamp(min=SMALLEST_AMAX)))
