"""Reference casts of up to three matrices, stacked by rows, one layout at a time. Widths are multiples of 16.

The forward pass casts straight and records the amax. The backward pass casts transposed, by that amax.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8cli.kernels.cast.tensorwise import amax_of, cast_reference, quantized
from fp8cli.kernels.fused.normalizing import Norm, Statistics, normalized, with_affine
from fp8cli.kernels.layouts import Layouts, Operand, empty_by_row


class RowCast(NamedTuple):
    """The options of a cast by a kernel that holds whole rows, and the tensor that receives its amax."""

    dtype: torch.dtype
    by_row: bool  # a scale per row; one scale for all rows takes a second pass
    amax: torch.Tensor  # float32 [], zero on entry; receives the whole tensor's amax

    def empty(self, like: torch.Tensor, rows: int, width: int) -> Operand:
        if self.by_row:
            return empty_by_row(like, rows, width, self.dtype)
        return like.new_empty((rows, width), dtype=self.dtype), like.new_empty((), dtype=torch.float32)


class Gradient(NamedTuple):
    """The gradient of a GEMM's output, as two float8 operands and in high precision. Each may be missing."""

    straight: Operand | None
    transposed: Operand | None
    plain: torch.Tensor | None
    lora: tuple[torch.Tensor, torch.Tensor] | None = None  # the gradients of the adapters' hidden values, and of B


def cast_rows(values: torch.Tensor, row_cast: RowCast) -> Operand:
    """Return the float8 operand of `values`, and record their amax."""
    row_cast.amax.copy_(amax_of(values))
    amaxes = values.abs().amax(1, keepdim=True) if row_cast.by_row else row_cast.amax
    return quantized(values, amaxes, row_cast.dtype)


def cast_straight(parts: Sequence[torch.Tensor], row_cast: RowCast) -> Operand:
    """Cast the stacked parts to a float8 operand [R, C]."""
    return cast_rows(torch.cat(list(parts)), row_cast)


def cast_transposed(
    parts: Sequence[torch.Tensor],
    dtype: torch.dtype,
    amax: torch.Tensor,
    normed: tuple[Statistics, Norm] | None = None,
) -> Operand:
    """Cast the stacked parts to [C, Rp]. With `normed`, first recompute that norm of a single part."""
    values = torch.cat([part.float() for part in parts])
    if normed is not None:
        values = with_affine(normalized(values, normed[0]), normed[1])
    _, data, scale = cast_reference(values, dtype, Layouts(False, True), amax)
    return data, scale


def cast_gradients(
    parts: Sequence[torch.Tensor],
    amaxes: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    wants_transposed: bool,
    wants_plain: bool,
) -> Gradient:
    """Cast the gradients [T, O] of a stacked GEMM's outputs, side by side, under one scale. An amax may be None."""
    values = torch.cat(list(parts), dim=1)
    amax = torch.stack([amax_of(x) if known is None else known for x, known in zip(parts, amaxes, strict=True)]).amax()
    straight, transposed, scale = cast_reference(values, dtype, Layouts(True, wants_transposed), amax)
    return Gradient(
        (straight, scale), (transposed, scale) if wants_transposed else None, values if wants_plain else None
    )
