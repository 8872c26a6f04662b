"""Makes the operands of grouped products from tokens, rows or stacked weights, eager or compiled."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8cli.float8.experts import mx
from fp8cli.float8.observers import notify_observers
from fp8cli.float8.operands import require_arch
from fp8cli.float8.ops import define_op
from fp8cli.float8.spec import Format, Spec, is_emulated
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.layouts import Layouts
from fp8cli.kernels.moe import grouped
from fp8cli.kernels.moe.grouped import Groups

# Data and its scales. Without scales it is in high precision, and not padded.
GroupedOperand = tuple[torch.Tensor, torch.Tensor | None]
# For one layout: its float8 format, or the dtype to leave it in, or None if it is not needed.
Wanted = Format | torch.dtype | None


def grouped_operands(
    x: torch.Tensor,
    groups: Groups,
    spec: Spec,
    straight: Wanted,
    transposed: Wanted,
    gathers: bool = False,
    owner: torch.Tensor | None = None,
) -> tuple[GroupedOperand | None, GroupedOperand | None]:
    """As `kernels.grouped` lays them out. `owner` is the layer's weight, for watchers."""
    first: GroupedOperand | None = None
    second: GroupedOperand | None = None
    layouts = isinstance(straight, Format), isinstance(transposed, Format)
    format = straight if layouts[0] else transposed
    if isinstance(format, Format):
        cast = torch.ops.fp8cli.grouped_cast if torch.compiler.is_compiling() else _cast
        how = (gathers, *format, *layouts, spec.arch, is_emulated(x, spec))
        data, data_t, scale, scale_t = cast(x, list(groups), owner, *how)
        first, second = (data, scale) if layouts[0] else None, (data_t, scale_t) if layouts[1] else None
    dtype = straight if isinstance(straight, torch.dtype) else transposed
    if isinstance(dtype, torch.dtype):
        plain = (x if x.ndim == 3 else grouped.arranged(x, groups, gathers)).to(dtype)
        first = (plain, None) if isinstance(straight, torch.dtype) else first
        second = (plain.mT, None) if isinstance(transposed, torch.dtype) else second
    return first, second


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
        notify_observers(owner, x if gathers else owner)  # they count the tokens of anything but a weight
    if not emulated:
        require_arch(x, arch)
    layouts = Layouts(straight, transposed, multiple=multiple)
    if granularity == "row":
        return kernels_for(grouped, x, emulated).cast(x, Groups(*groups), gathers, dtype, layouts)
    return mx.cast(x, Groups(*groups), gathers, Format(granularity, dtype, multiple), Spec(arch, emulated), layouts)


def _empty_cast(x: torch.Tensor, groups: Sequence[torch.Tensor], _owner: Any, _gathers: bool, *how: Any) -> Any:
    granularity, dtype, multiple, straight, transposed, _, _ = how
    layouts = Layouts(straight, transposed, multiple=multiple)
    return list((grouped if granularity == "row" else mx).empty_cast(x, Groups(*groups), dtype, layouts))


define_op(
    "grouped_cast(Tensor x, Tensor[] groups, Tensor? owner, bool gathers, str granularity, ScalarType dtype, "
    "int multiple, bool straight, bool transposed, str arch, bool emulated) -> Tensor[]",
    _cast,
    _empty_cast,
)
