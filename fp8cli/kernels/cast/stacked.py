"""Casts of up to three matrices as if they were stacked, one layout at a time. Widths are multiples of 16.

The forward pass casts straight and notes the maximum in passing; the backward pass casts transposed by that maximum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8cli.kernels.cast.tensorwise import amax_of, cast_reference, quantized
from fp8cli.kernels.layouts import Layouts, Operand


class RowCast(NamedTuple):
    """How a kernel that holds whole rows writes them."""

    dtype: torch.dtype
    by_row: bool  # else one scale serves all rows, which takes a second pass
    amax: torch.Tensor  # float32 [], zero at first; it is raised to the largest magnitude
    plain_dtype: torch.dtype | None = None  # of a copy in high precision, if one is wanted

    def empty(self, like: torch.Tensor, rows: int, width: int) -> tuple[Operand, torch.Tensor | None]:
        scale = like.new_empty((rows, 1) if self.by_row else (), dtype=torch.float32)
        plain = None if self.plain_dtype is None else like.new_empty((rows, width), dtype=self.plain_dtype)
        return (like.new_empty((rows, width), dtype=self.dtype), scale), plain


def written(values: torch.Tensor, how: RowCast) -> tuple[Operand, torch.Tensor | None]:
    how.amax.copy_(amax_of(values))
    amaxes = values.abs().amax(1, keepdim=True) if how.by_row else how.amax
    return quantized(values, amaxes, how.dtype), None if how.plain_dtype is None else values.to(how.plain_dtype)


def cast_straight(parts: Sequence[torch.Tensor], how: RowCast) -> Operand:
    """[R, C]."""
    return written(torch.cat(list(parts)), how)[0]


def cast_transposed(
    parts: Sequence[torch.Tensor],
    dtype: torch.dtype,
    amax: torch.Tensor,
    factors: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> Operand:
    """[C, Rp]. `factors` multiply the rows and the columns first, which repeats a norm."""
    values = torch.cat([part.float() for part in parts])
    if factors is not None:
        values = values * factors[0][:, None] * factors[1].float()
    _, data, scale = cast_reference(values, dtype, Layouts(False, True), amax)
    return data, scale
