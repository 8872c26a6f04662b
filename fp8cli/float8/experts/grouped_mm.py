"""One GEMM for all E experts: torch's grouped GEMM where the GPU has it, or else one scaled-mm per expert.

rows [P, K] by stack [E, N, K] -> [P, N]       forward and grad_input, over the P rows that `routing` lays out
[M, P] by [N, P]               -> [E, M, N]    grad_weight, contracted over each expert's rows
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from fp8cli.compat.torch_ops import define_op, scaled_grouped_mm
from fp8cli.float8.emulation import check_grouped_mm
from fp8cli.float8.experts.operands import GroupedOperand
from fp8cli.float8.scaled_mm import FAST_ACCUMULATION_LIMIT, scaled_gemm
from fp8cli.float8.spec import Format, Spec, is_emulated
from fp8cli.hardware.archs import MULTIPLE, arch_named
from fp8cli.hardware.scalings import MOST_GROUPS
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.layouts import MX_BLOCK, Operand, scale_shape
from fp8cli.kernels.moe import grouped
from fp8cli.kernels.moe.grouped import Groups


def grouped_gemm(
    a: GroupedOperand,
    b: GroupedOperand,
    groups: Groups,
    spec: Spec,
    sizes: Sequence[int],
    dtype: torch.dtype,
    sums: bool = False,
) -> torch.Tensor:
    """Multiply `a` by `b`. `sizes` is the unpadded [N] or [M, N]. `sums` adds up each token's rows, giving [T, N]."""
    gemm = torch.ops.fp8cli.grouped_gemm if torch.compiler.is_compiling() or a[0].is_meta else _gemm
    return gemm(*a, *b, list(groups), sizes, dtype, sums, spec.arch, is_emulated(a[0], spec), spec.is_grouped)


def grouped_arguments(a: Operand, b: Operand, ends: torch.Tensor) -> tuple[Any, Any, Any, Any, Any]:
    """Build the positional arguments of `torch._scaled_grouped_mm`."""

    def scales(data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        if scale.dtype == torch.uint8:
            return scale.view(torch.float8_e8m0fnu)
        return scale if data.ndim == 3 else scale.flatten()

    return a[0], b[0].mT, scales(*a), scales(*b), ends


def _gemm(
    a: torch.Tensor,
    a_scale: torch.Tensor | None,
    b: torch.Tensor,
    b_scale: torch.Tensor | None,
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[int],
    dtype: torch.dtype,
    sums: bool,
    arch: str,
    emulated: bool,
    is_grouped: bool,
) -> torch.Tensor:
    groups, spec = Groups(*tensors), Spec(arch, emulated)
    ends = groups.ends
    is_grouped = is_grouped and len(ends) <= MOST_GROUPS
    if is_grouped and emulated and a_scale is not None:
        check_grouped_mm(arch, a, b.mT, a_scale, ends)
    is_grouped = is_grouped and not emulated
    # Without fast accumulation, small experts are slower than in bf16.
    inner = a.shape[1] // (len(ends) if b.ndim == 2 else 1)
    is_fast = arch_named(arch).fast_accumulation and inner <= FAST_ACCUMULATION_LIMIT
    with torch.autocast(a.device.type, enabled=False):
        if a_scale is not None and b_scale is not None and is_grouped:
            arguments = grouped_arguments((a, a_scale), (b, b_scale), ends)
            out = scaled_grouped_mm(*arguments, out_dtype=torch.bfloat16, use_fast_accum=is_fast)
        elif is_grouped and a.dtype == torch.bfloat16 and not any(x % MULTIPLE for x in (*a.shape, *b.shape[-2:])):
            out = F.grouped_mm(a, b.mT, offs=ends)
        else:
            out = _gemm_loop((a, a_scale), (b, b_scale), ends, spec, is_fast)
    if sums:
        return kernels_for(grouped, out, emulated).summed(out, groups.slots, sizes[0], dtype)
    if b.ndim == 2:
        return out[:, : sizes[0], : sizes[1]].to(dtype).contiguous()
    # No GEMM writes the unused rows. Zero them, or a gate with parameters would get gradients from their garbage.
    pairs = groups.slots.numel()
    out[pairs:].masked_fill_(groups.tokens[pairs:, None] < 0, 0.0)
    return out[:, : sizes[0]].to(dtype).contiguous()


def _gemm_loop(a: GroupedOperand, b: GroupedOperand, ends: torch.Tensor, spec: Spec, is_fast: bool) -> torch.Tensor:
    """Run one GEMM per expert. Reading the group sizes on the host waits for the GPU."""
    is_stack, dtype = b[0].ndim == 3, a[0].dtype if a[1] is None else torch.bfloat16
    out = a[0].new_empty((*(() if is_stack else ends.shape), len(a[0]), b[0].shape[-2]), dtype=dtype)
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        rows = slice(start, end)
        if is_stack:
            left, right, target = _part(a, rows), _part(b, expert), out[rows]
        else:
            left, right, target = _columns(a, expert, rows), _columns(b, expert, rows), out[expert]
        if left[1] is None:
            torch.mm(left[0], right[0].t(), out=target)
        else:
            format = Format("mx-swizzled" if left[1].dtype == torch.uint8 else "row", left[0].dtype, MULTIPLE)
            left, right = ((x, scale.view(scale_shape(format.granularity, *x.shape))) for x, scale in (left, right))
            target.copy_(scaled_gemm(left, right, (format, format), spec, len(target), dtype, None, is_fast))
    return out


def _part(operand: GroupedOperand, index: slice | int) -> Any:
    data, scale = operand
    return data[index], None if scale is None else scale[index]


def _columns(operand: GroupedOperand, expert: int, rows: slice) -> Any:
    """Return one expert's columns of a transposed operand [C, P], with their scales."""
    data, scale = operand
    if scale is None:
        return data[:, rows], None
    if scale.dtype == torch.uint8:
        expert_scales = scale.flatten()[len(scale) * rows.start // MX_BLOCK : len(scale) * rows.stop // MX_BLOCK]
        return data[:, rows].contiguous(), expert_scales
    return data[:, rows].contiguous(), scale[expert]


def _empty_gemm(a: torch.Tensor, _a_scale: Any, b: torch.Tensor, _b_scale: Any, *args: Any) -> torch.Tensor:
    groups, sizes, dtype, sums, *_ = args
    first = Groups(*groups).slots if sums else Groups(*groups).ends if b.ndim == 2 else a
    return a.new_empty((first.shape[0], *sizes), dtype=dtype)


define_op(
    "grouped_gemm(Tensor a, Tensor? a_scale, Tensor b, Tensor? b_scale, Tensor[] groups, SymInt[] sizes, "
    "ScalarType dtype, bool sums, str arch, bool emulated, bool is_grouped) -> Tensor",
    _gemm,
    _empty_gemm,
    exact_strides=True,
)
