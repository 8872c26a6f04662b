"""The tensorwise float8 cast: one scale, zero padding, and up to two layouts from one read."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8cli.hardware.archs import MULTIPLE

# The least maximum for which every float8 type's scale, and its inverse, is a normal float32.
SMALLEST_MAXIMUM = 2.0**-110


class Layouts(NamedTuple):
    """Which copies of an [R, C] tensor to write. Rp and Cp are R and C rounded up to the multiple."""

    straight: bool  # [R, Cp]
    transposed: bool  # [Cp, Rp]
    pad_rows: bool = False  # straight is [Rp, Cp], as the second operand of a product needs

    def shapes(self, rows: int, cols: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (
            (padded(rows) if self.pad_rows else rows, padded(cols)) if self.straight else (0,),
            (padded(cols), padded(rows)) if self.transposed else (0,),
        )


# (straight, transposed, scale): data * scale gives the values back. A layout that was not asked for is empty.
Cast = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def padded(size: int) -> int:
    return (size + MULTIPLE - 1) // MULTIPLE * MULTIPLE


def empty_cast(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts) -> Cast:
    straight, transposed = layouts.shapes(*x.shape)
    return (
        x.new_empty(straight, dtype=dtype),
        x.new_empty(transposed, dtype=dtype),
        x.new_empty((), dtype=torch.float32),
    )


def lay_out(data: torch.Tensor, layouts: Layouts) -> tuple[torch.Tensor, torch.Tensor]:
    """The padded, contiguous copies of `data`."""

    def copy(source: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if shape == (0,):
            return source.new_empty(0)
        if source.shape != shape:
            # Few ops take float8, but a zero byte is zero in every format.
            bits = source.view(torch.uint8) if source.itemsize == 1 else source
            source = F.pad(bits, (0, shape[1] - source.shape[1], 0, shape[0] - source.shape[0])).view(source.dtype)
        # A single row counts as contiguous whatever its stride, which the flat view resets.
        return source.contiguous().view(-1).view(shape)

    straight, transposed = layouts.shapes(*data.shape)
    return copy(data, straight), copy(data.t(), transposed)


def cast_twin(x: torch.Tensor, dtype: torch.dtype, layouts: Layouts, maximum: torch.Tensor | None = None) -> Cast:
    """An inf or NaN in `x` gives a NaN scale over zero data, so every product with it is NaN."""
    limit = torch.finfo(dtype).max
    if maximum is None:
        low, high = torch.aminmax(x)
        maximum = torch.maximum(-low, high)
    maximum = maximum.float()
    maximum = torch.where(maximum.isfinite(), maximum.clamp(min=SMALLEST_MAXIMUM), torch.nan)
    multiplier = torch.full_like(maximum, limit) / maximum
    # Clamp first: in the fnuz types, and in older releases of torch, overflow gives NaN.
    data = (x.float() * multiplier).clamp_(-limit, limit).nan_to_num_(0.0).to(dtype)
    return (*lay_out(data, layouts), multiplier.reciprocal())
