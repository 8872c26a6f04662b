"""One projection of all experts as an autograd function: three grouped GEMMs, each in float8 or high precision."""

from typing import Any

import torch

from fp8cli.float8.experts.grouped_mm import grouped_gemm
from fp8cli.float8.experts.operands import CopyFormat, GroupedOperand, grouped_operands
from fp8cli.float8.experts.weights import stored_dtype
from fp8cli.float8.linear_gemms import LinearCall, describe_call
from fp8cli.float8.spec import Spec
from fp8cli.kernels.moe.grouped import Groups


def project(
    x: torch.Tensor,
    weight: torch.Tensor,
    groups: Groups,
    spec: Spec,
    is_transposed: bool = False,
    is_sharded: bool = False,
    gathers: bool = False,
    sums: bool = False,
    frozen_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Project rows [P, I] by weights [E, O, I] to [P, O]. `gathers` takes tokens [T, I]; `sums` returns [T, O].

    With a `frozen_scale`, the weight holds the bytes of float8 values, and is dequantized for each pass.
    """
    # Frozen experts are cast again in the backward pass: saved copies would add half of the model's size.
    like = weight if frozen_scale is None else x.new_empty(()).expand(weight.shape)
    call = describe_call(x, like, spec, is_transposed, is_sharded or not weight.requires_grad)
    return _ExpertProjection.apply(x, weight, frozen_scale, *groups, call, gathers, sums)


def _gemm_formats(call: LinearCall) -> list[CopyFormat]:
    """Return the format of each of the three GEMMs. Both operands of a grouped GEMM have the same one."""
    runs = (True, call.wants_grad_input, call.wants_grad_weight)
    return [
        (call.out_dtype if format is None else format) if does_run else None
        for format, does_run in zip(call.formats(0), runs, strict=False)
    ]


def _weight_operands(
    weight: torch.Tensor,
    scale: torch.Tensor | None,
    groups: Groups,
    call: LinearCall,
    forward: CopyFormat,
    backward: CopyFormat,
) -> tuple[GroupedOperand | None, GroupedOperand | None]:
    if scale is not None:  # The scale is a power of two, so this is exact.
        weight = weight.view(stored_dtype(call.spec.arch)).to(call.out_dtype).mul_(scale)
    if call.weight_is_transposed:
        return grouped_operands(weight, groups, call.spec, backward, forward)[::-1]
    return grouped_operands(weight, groups, call.spec, forward, backward)


def _features(weight: torch.Tensor, call: LinearCall) -> tuple[int, int]:
    """Return (in_features, out_features)."""
    _, rows, cols = weight.shape
    return (rows, cols) if call.weight_is_transposed else (cols, rows)


class _ExpertProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor | None,
        ends: torch.Tensor,
        owners: torch.Tensor,
        tokens: torch.Tensor,
        slots: torch.Tensor,
        call: LinearCall,
        gathers: bool,
        sums: bool,
    ) -> torch.Tensor:
        groups, (forward, grad_input, grad_weight) = Groups(ends, owners, tokens, slots), _gemm_formats(call)
        rows, rows_t = grouped_operands(x, groups, call.spec, forward, grad_weight, gathers, weight)
        saves_cast = call.spec.grad_input is not None and not call.recasts_weight
        stack, stack_t = _weight_operands(weight, scale, groups, call, forward, grad_input if saves_cast else None)
        assert rows is not None and stack is not None
        ctx.save_for_backward(weight, scale, *(rows_t or (None, None)), *(stack_t or (None, None)), *groups)
        ctx.call, ctx.gathers, ctx.sums = call, gathers, sums
        return grouped_gemm(rows, stack, groups, call.spec, [_features(weight, call)[1]], call.out_dtype, sums)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, scale, x_t, x_scale, w_t, w_scale, *tensors = ctx.saved_tensors
        call, groups = ctx.call, Groups(*tensors)
        spec, (_, for_input, for_weight) = call.spec, _gemm_formats(call)
        # The gradient of a sum over rows is a gather, and vice versa.
        rows, rows_t = grouped_operands(dy, groups, spec, for_input, for_weight, ctx.sums, weight)
        grad_input = grad_weight = None
        if rows is not None:
            stack_t = (
                _weight_operands(weight, scale, groups, call, None, for_input)[1] if w_t is None else (w_t, w_scale)
            )
            assert stack_t is not None
            sizes = [_features(weight, call)[0]]
            grad_input = grouped_gemm(rows, stack_t, groups, spec, sizes, call.input_dtype, ctx.gathers)
        if rows_t is not None:
            a, b = ((x_t, x_scale), rows_t) if call.weight_is_transposed else (rows_t, (x_t, x_scale))
            grad_weight = grouped_gemm(a, b, groups, spec, list(weight.shape[1:]), weight.dtype)
        return grad_input, grad_weight, *[None] * 8
