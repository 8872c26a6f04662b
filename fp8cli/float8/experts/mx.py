"""The experts' operands with MX scales, as Blackwell's grouped product reads them: each expert's, swizzled, in turn.

A band is as high as a tile of scales and as long, so no scale or tile serves two experts, and the plain cast will do.
"""

import torch
import torch.nn.functional as F

from fp8cli.float8.operands import cast_operands
from fp8cli.float8.spec import Format, Spec
from fp8cli.kernels.layouts import MX_BLOCK, Cast, Layouts, Operand, padded, scale_shape
from fp8cli.kernels.moe import grouped
from fp8cli.kernels.moe.grouped import BAND, Groups

_TILE_BYTES = BAND * BAND // MX_BLOCK


def empty_cast(x: torch.Tensor, groups: Groups, dtype: torch.dtype, layouts: Layouts) -> Cast:
    def scales_of(data: torch.Tensor) -> torch.Tensor:
        shape = scale_shape("mx-swizzled", *data.shape[-2:]) if data.ndim > 1 else (0,)
        return x.new_empty((data.shape[0], shape[0] * shape[1]) if data.ndim == 3 else shape, dtype=torch.uint8)

    straight, transposed, _, _ = grouped.empty_cast(x, groups, dtype, layouts)
    return straight, transposed, scales_of(straight), scales_of(transposed)


def cast(x: torch.Tensor, groups: Groups, gathers: bool, format: Format, spec: Spec, layouts: Layouts) -> Cast:
    if x.ndim == 3:
        straight = _cast_stack(x, format, spec) if layouts.straight else None
        transposed = _cast_stack(x.mT, format, spec) if layouts.transposed else None
    else:
        formats = (format if layouts.straight else None, format if layouts.transposed else None)
        straight, transposed, _ = cast_operands(grouped.arranged(x, groups, gathers), spec, *formats)
        transposed = transposed and (transposed[0], _by_expert(transposed[1], groups))
    (data, scale), (data_t, scale_t) = (
        operand or (x.new_empty(0, dtype=format.dtype), x.new_empty(0, dtype=torch.uint8))
        for operand in (straight, transposed)
    )
    return data, data_t, scale, scale_t


def _cast_stack(stack: torch.Tensor, format: Format, spec: Spec) -> Operand:
    experts, rows, _ = stack.shape
    operand, _, _ = cast_operands(F.pad(stack, (0, 0, 0, padded(rows, BAND) - rows)).flatten(0, 1), spec, format, None)
    assert operand
    data = operand[0].unflatten(0, (experts, -1))[:, : padded(rows, format.multiple)]
    return data.contiguous(), operand[1].view(experts, -1)


def _by_expert(scales: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Tiles lie by row of tiles, then band. They go by expert first; the spare bands stay last."""
    tiles = scales.view(len(scales) // BAND, -1, _TILE_BYTES)
    first_rows = torch.arange(tiles.shape[1], device=scales.device) * BAND
    owners = groups.owners + (first_rows >= groups.ends[-1])
    order = owners.expand(tiles.shape[:2]).flatten().argsort(stable=True)
    return tiles.flatten(0, 1)[order].view(scales.shape)
