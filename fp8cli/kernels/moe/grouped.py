"""Reference rowwise casts for the grouped GEMMs of E experts, and the sum of each token's results over its experts.

Each expert's part is cast as if it were a separate rowwise layer. A `p` marks a size padded with zeros.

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

BAND = BLOCK  # Each expert's rows are padded to whole bands of this many, so no tile of a cast or GEMM spans two.


class Groups(NamedTuple):
    """The routing of T tokens to k experts each, as P rows sorted by expert. Every expert has at least one band."""

    ends: torch.Tensor  # int32 [E]: where each expert's rows end. Rows after the last end are unused
    owners: torch.Tensor  # int32 [P / BAND]: each band's expert; the last expert for unused bands
    tokens: torch.Tensor  # int32 [P]: each row's token, or -1 for a row of zeros
    slots: torch.Tensor  # int64 [T, k]: each token's rows


def arranged(x: torch.Tensor, groups: Groups, gathers: bool) -> torch.Tensor:
    """Return the rows [P, C], gathered from tokens [T, C] if `gathers`. Rows without a token become zeros."""
    if gathers:
        return F.pad(x, (0, 0, 0, 1))[groups.tokens]
    return x.masked_fill(groups.tokens[:, None] < 0, 0.0)


def empty_cast(x: torch.Tensor, groups: Groups, dtype: torch.dtype, layouts: Layouts) -> Cast:
    """Allocate (straight, transposed, straight scale, transposed scale). A copy that was not requested is empty."""
    experts, cols = groups.ends.shape[0], padded(x.shape[-1], layouts.multiple)
    *stack, rows = (experts, padded(x.shape[1], layouts.multiple)) if x.ndim == 3 else groups.tokens.shape
    shapes = ((*stack, rows, cols), (*stack, cols, rows), (*stack, rows), (experts, cols))
    return tuple(
        x.new_empty(shape if layouts[index % 2] else (0,), dtype=dtype if index < 2 else torch.float32)
        for index, shape in enumerate(shapes)
    )


def cast(x: torch.Tensor, groups: Groups, gathers: bool, dtype: torch.dtype, layouts: Layouts) -> Cast:
    """Cast a stack of weights [E, R, C], tokens [T, C] if `gathers`, or else rows [P, C]."""
    straight, transposed, scale, scale_t = empty_cast(x, groups, dtype, layouts)
    is_stack, extra_cols = x.ndim == 3, padded(x.shape[-1]) - x.shape[-1]
    x = x if is_stack else arranged(x, groups, gathers)
    x = F.pad(x, (0, extra_cols, 0, padded(x.shape[-2]) - x.shape[-2]))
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
    """Return the sum of each token's rows, [T, cols], added in order in float32."""
    total = rows.new_zeros((len(slots), cols), dtype=torch.float32)
    for slot in slots.unbind(1):
        total += rows[slot, :cols]
    return total.to(dtype)
