"""Casts for the grouped products of E experts, scaled by row, and the sum that brings their results back to the tokens.

Each expert's share is cast as a rowwise layer of its own would be. A `p` marks a size padded with zeros.

                       straight                     transposed
    rows [P, C]        [P, Cp], scales [P]          [Cp, P], scales [E, Cp]
    stack [E, R, C]    [E, Rp, Cp], [E, Rp]         [E, Cp, Rp], [E, Cp]
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8cli.kernels.cast.tensorwise import quantized
from fp8cli.kernels.layouts import BLOCK, Cast, Layouts, padded

BAND = BLOCK  # rows; no tile of a cast or of a product then serves two experts


class Groups(NamedTuple):
    """T tokens, each sent to k experts, as P rows in order of expert. Every expert has whole bands, at least one."""

    ends: torch.Tensor  # int32 [E]: where each expert's rows end. The rows after the last are spare
    owners: torch.Tensor  # int32 [P / BAND]: each band's expert; the last one for spare bands
    tokens: torch.Tensor  # int32 [P]: each row's token, or -1 for a row of zeros
    slots: torch.Tensor  # int64 [T, k]: each token's rows


def arranged(x: torch.Tensor, groups: Groups, gathers: bool) -> torch.Tensor:
    """[P, C], from [T, C] if it gathers. Whatever a row without a token held, it is now zero."""
    if gathers:
        return F.pad(x, (0, 0, 0, 1))[groups.tokens]
    return x.masked_fill(groups.tokens[:, None] < 0, 0.0)


def empty_cast(x: torch.Tensor, groups: Groups, dtype: torch.dtype, layouts: Layouts) -> Cast:
    """(straight, transposed, and the scales of each). A layout that was not asked for is empty."""
    experts, cols = groups.ends.shape[0], padded(x.shape[-1], layouts.multiple)
    *stack, rows = (experts, padded(x.shape[1], layouts.multiple)) if x.ndim == 3 else groups.tokens.shape
    shapes = ((*stack, rows, cols), (*stack, cols, rows), (*stack, rows), (experts, cols))
    return tuple(
        x.new_empty(shape if layouts[index % 2] else (0,), dtype=dtype if index < 2 else torch.float32)
        for index, shape in enumerate(shapes)
    )


def cast(x: torch.Tensor, groups: Groups, gathers: bool, dtype: torch.dtype, layouts: Layouts) -> Cast:
    """Of a stack of weights, or of what `arranged` takes."""
    straight, transposed, scale, scale_t = empty_cast(x, groups, dtype, layouts)
    is_stack, spare_cols = x.ndim == 3, padded(x.shape[-1]) - x.shape[-1]
    x = x if is_stack else arranged(x, groups, gathers)
    x = F.pad(x, (0, spare_cols, 0, padded(x.shape[-2]) - x.shape[-2]))
    magnitudes = x.abs().nan_to_num(math.inf, math.inf)
    if layouts.straight:
        straight, scale = quantized(x, magnitudes.amax(-1, keepdim=True), dtype)
        scale = scale[..., 0]
    if layouts.transposed and is_stack:
        data, scale_t = quantized(x, magnitudes.amax(1, keepdim=True), dtype)
        transposed, scale_t = data.mT.contiguous(), scale_t[:, 0]
    elif layouts.transposed:
        by_band, owners = magnitudes.unflatten(0, (-1, BAND)).amax(1).float(), groups.owners.long()
        amaxes = torch.zeros_like(scale_t).scatter_reduce_(0, owners[:, None].expand_as(by_band), by_band, "amax")
        data, _ = quantized(x.unflatten(0, (-1, BAND)), amaxes[owners, None], dtype)
        transposed, scale_t = data.flatten(0, 1).t().contiguous(), quantized(amaxes, amaxes, dtype)[1]
    return straight, transposed, scale, scale_t


def summed(rows: torch.Tensor, slots: torch.Tensor, cols: int, dtype: torch.dtype) -> torch.Tensor:
    """[T, cols]: the sum of each token's rows, one after another in float32."""
    total = rows.new_zeros((len(slots), cols), dtype=torch.float32)
    for slot in slots.unbind(1):
        total += rows[slot, :cols]
    return total.to(dtype)
