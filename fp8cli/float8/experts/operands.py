"""Casts tokens, rows or stacked weights to the operands of grouped GEMMs, in eager mode or inside a compiled graph.

Scales are rowwise, or MX as Blackwell reads them: swizzled, one expert after another. A tile of MX scales covers one
band in each direction, so no scale or tile spans two experts, and the ordinary MX cast can be reused.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fp8cli.compat.torch_ops import define_op
from fp8cli.float8.observers import notify_observers
from fp8cli.float8.operands import cast_operands, require_arch
from fp8cli.float8.spec import Format, Spec, is_emulated
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.layouts import MX_BLOCK, Cast, Layouts, Operand, padded, scale_shape
from fp8cli.kernels.moe import grouped
from fp8cli.kernels.moe.grouped import BAND, Groups

# An operand is data and its scales. Without scales, the data is in high precision and not padded.
GroupedOperand = tuple[torch.Tensor, torch.Tensor | None]
# A copy is requested by its float8 format, by its high-precision dtype, or as None if it is not needed.
CopyFormat = Format | torch.dtype | None

_TILE_BYTES = BAND * BAND // MX_BLOCK


def grouped_operands(
    x: torch.Tensor,
    groups: Groups,
    spec: Spec,
    straight: CopyFormat,
    transposed: CopyFormat,
    gathers: bool = False,  # whether x is tokens [T, C], to be gathered into rows
    owner: torch.Tensor | None = None,  # the weight of the layer to report to the observers
) -> tuple[GroupedOperand | None, GroupedOperand | None]:
    """Return the straight and transposed copies of rows [P, C] or a stack [E, R, C]; see `kernels.moe.grouped`."""
    operand: GroupedOperand | None = None
    operand_t: GroupedOperand | None = None
    layouts = isinstance(straight, Format), isinstance(transposed, Format)
    format = straight if layouts[0] else transposed
    if isinstance(format, Format):
        cast = torch.ops.fp8cli.grouped_cast if torch.compiler.is_compiling() else _cast
        args = (gathers, *format, *layouts, spec.arch, is_emulated(x, spec))
        data, data_t, scale, scale_t = cast(x, list(groups), owner, *args)
        operand, operand_t = (data, scale) if layouts[0] else None, (data_t, scale_t) if layouts[1] else None
    dtype = straight if isinstance(straight, torch.dtype) else transposed
    if isinstance(dtype, torch.dtype):
        plain = (x if x.ndim == 3 else grouped.arranged(x, groups, gathers)).to(dtype)
        operand = (plain, None) if isinstance(straight, torch.dtype) else operand
        operand_t = (plain.mT, None) if isinstance(transposed, torch.dtype) else operand_t
    return operand, operand_t


def _cast(
    x: torch.Tensor,
    groups: Sequence[torch.Tensor],
    owner: torch.Tensor | None,
    gathers: bool,
    granularity: str,
    dtype: torch.dtype,
    multiple: int,
    straight: bool,
    transposed: bool,
    arch: str,
    emulated: bool,
) -> Sequence[torch.Tensor]:
    if owner is not None:
        notify_observers(owner, x if gathers else owner)  # Observers count tokens in all but a weight.
    if not emulated:
        require_arch(x, arch)
    layouts = Layouts(straight, transposed, multiple=multiple)
    if granularity == "row":
        return kernels_for(grouped, x, emulated).cast(x, Groups(*groups), gathers, dtype, layouts)
    return _mx_cast(x, Groups(*groups), gathers, Format(granularity, dtype, multiple), Spec(arch, emulated), layouts)


def _empty_cast(x: torch.Tensor, groups: Sequence[torch.Tensor], _owner: Any, _gathers: bool, *args: Any) -> Any:
    granularity, dtype, multiple, straight, transposed, _, _ = args
    layouts = Layouts(straight, transposed, multiple=multiple)
    return list((grouped.empty_cast if granularity == "row" else _empty_mx_cast)(x, Groups(*groups), dtype, layouts))


def _empty_mx_cast(x: torch.Tensor, groups: Groups, dtype: torch.dtype, layouts: Layouts) -> Cast:
    def scales_of(data: torch.Tensor) -> torch.Tensor:
        shape = scale_shape("mx-swizzled", *data.shape[-2:]) if data.ndim > 1 else (0,)
        return x.new_empty((data.shape[0], shape[0] * shape[1]) if data.ndim == 3 else shape, dtype=torch.uint8)

    straight, transposed, _, _ = grouped.empty_cast(x, groups, dtype, layouts)
    return straight, transposed, scales_of(straight), scales_of(transposed)


def _mx_cast(x: torch.Tensor, groups: Groups, gathers: bool, format: Format, spec: Spec, layouts: Layouts) -> Cast:
    if x.ndim == 3:
        straight = _mx_cast_stack(x, format, spec) if layouts.straight else None
        transposed = _mx_cast_stack(x.mT, format, spec) if layouts.transposed else None
    else:
        formats = (format if layouts.straight else None, format if layouts.transposed else None)
        straight, transposed, _ = cast_operands(grouped.arranged(x, groups, gathers), spec, *formats)
        transposed = transposed and (transposed[0], _tiles_by_expert(transposed[1], groups))
    (data, scale), (data_t, scale_t) = (
        operand or (x.new_empty(0, dtype=format.dtype), x.new_empty(0, dtype=torch.uint8))
        for operand in (straight, transposed)
    )
    return data, data_t, scale, scale_t


def _mx_cast_stack(stack: torch.Tensor, format: Format, spec: Spec) -> Operand:
    experts, rows, _ = stack.shape
    operand, _, _ = cast_operands(F.pad(stack, (0, 0, 0, padded(rows, BAND) - rows)).flatten(0, 1), spec, format, None)
    assert operand
    data = operand[0].unflatten(0, (experts, -1))[:, : padded(rows, format.multiple)]
    return data.contiguous(), operand[1].view(experts, -1)


def _tiles_by_expert(scales: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Reorder tiles of scales from (tile row, band) to (expert, tile row, band). Unused bands stay last."""
    tiles = scales.view(len(scales) // BAND, -1, _TILE_BYTES)
    first_rows = torch.arange(tiles.shape[1], device=scales.device) * BAND
    owners = groups.owners + (first_rows >= groups.ends[-1])
    order = owners.expand(tiles.shape[:2]).flatten().argsort(stable=True)
    return tiles.flatten(0, 1)[order].view(scales.shape)


define_op(
    "grouped_cast(Tensor x, Tensor[] groups, Tensor? owner, bool gathers, str granularity, ScalarType dtype, "
    "int multiple, bool straight, bool transposed, str arch, bool emulated) -> Tensor[]",
    _cast,
    _empty_cast,
)
