"""Runs one float8 GEMM through torch's scaled-mm, real or emulated, with arguments that every arch accepts."""

from typing import Any

import torch
import torch.nn.functional as F

from fp8cli.compat.torch_ops import define_op, rowwise_runs_in_cublas, scaled_mm
from fp8cli.float8.emulation import emulated_block_scaled_mm, emulated_scaled_mm, emulated_scaled_mm_op
from fp8cli.float8.operands import Operand, has_block_scales, rows_of
from fp8cli.float8.spec import Formats, Spec, is_emulated

# Up to this contracted size, fast accumulation's error is about a tenth of float8's rounding.
FAST_ACCUMULATION_LIMIT = 32768
# Row scales are faster from this many multiply-adds, which pay for writing them, and up to this contracted size.
_ROW_SCALES_FROM, _ROW_SCALES_UP_TO = 2**36, 16384

_SCALING_TYPES = {
    "1x128": F.ScalingType.BlockWise1x128,
    "128x128": F.ScalingType.BlockWise128x128,
    "mx": F.ScalingType.BlockWise1x32,
    "mx-swizzled": F.ScalingType.BlockWise1x32,
}
_SWIZZLES = {"mx": F.SwizzleType.NO_SWIZZLE, "mx-swizzled": F.SwizzleType.SWIZZLE_32_4_4}


def scaled_gemm(
    a: Operand,
    b: Operand,
    formats: Formats,
    spec: Spec,
    rows: int,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    fast_accumulation: bool = False,
) -> torch.Tensor:
    """Return the first `rows` rows of a [Mp, Kp] @ b [Np, Kp].T + bias [N], as [rows, Np]."""
    if bias is not None:
        bias = bias.to(out_dtype)
        if bias.shape[0] != b[0].shape[0]:
            bias = F.pad(bias, (0, b[0].shape[0] - bias.shape[0]))
    dtype = _gemm_dtype(formats[0].granularity, out_dtype)
    fused_bias = None
    if has_block_scales(formats[0]):
        granularities = formats[0].granularity, formats[1].granularity
        arguments = (*a, *b, *granularities, rows, dtype, spec.arch, is_emulated(a[0], spec))
        out = (torch.ops.fp8cli.block_gemm if _is_traced(a[0]) else _block_gemm)(*arguments)
    else:
        # Scaled-mm takes a bias only with a 16-bit output.
        fused_bias = bias if dtype == out_dtype != torch.float32 else None
        a_rows = a if a[0].shape[0] == rows else rows_of(a, formats[0], slice(rows))
        out = _tensor_or_row_gemm(a_rows, b, spec, dtype, fused_bias, fast_accumulation)
    # Avoid a no-op `.to()`. When torch 2.11 compiles an autograd function whose output aliases one of its
    # intermediates, the gradient is silently zero.
    if out.dtype != out_dtype:
        out = out.to(out_dtype)
    return out if bias is None or fused_bias is not None else out + bias


def with_fastest_scales(a: Operand, b: Operand, arch: str) -> tuple[Operand, Operand]:
    """Repeat tensorwise scales for each row, where that is faster for a bf16 output with fast accumulation.

    On Hopper, cuBLAS then chooses a kernel that takes up to 7% less time. The GEMM computes the same product.
    """
    (rows, inner), cols = a[0].shape, len(b[0])
    is_suited = rows * cols * inner >= _ROW_SCALES_FROM and inner <= _ROW_SCALES_UP_TO
    if not (is_suited and arch == "sm90" and rowwise_runs_in_cublas()):
        return a, b
    # One kernel writes both. `cols` is a multiple of 16, which keeps the second part aligned.
    b_scales, a_scales = torch.cat([b[1].expand(cols, 1), a[1].expand(rows, 1)]).split_with_sizes([cols, rows])
    return (a[0], a_scales), (b[0], b_scales)


def _gemm_dtype(granularity: str, wanted: torch.dtype) -> torch.dtype:
    """Pick the output dtype. Rowwise and MX GEMMs write only bf16 on some archs, and none writes float64."""
    if wanted == torch.bfloat16 or granularity in ("row", "mx", "mx-swizzled"):
        return torch.bfloat16
    return torch.float16 if wanted == torch.float16 and granularity != "1x128" else torch.float32


def _is_traced(x: torch.Tensor) -> bool:
    return torch.compiler.is_compiling() or x.is_meta


def _tensor_or_row_gemm(
    a: Operand, b: Operand, spec: Spec, dtype: torch.dtype, bias: torch.Tensor | None, fast_accumulation: bool
) -> torch.Tensor:
    (a_data, a_scale), (b_data, b_scale) = a, b
    if b_scale.ndim:
        b_scale = b_scale.view(1, -1)
    if is_emulated(a_data, spec):
        emulate = emulated_scaled_mm_op if _is_traced(a_data) else emulated_scaled_mm
        return emulate(a_data, b_data.t(), a_scale, b_scale, bias, dtype, spec.arch)
    return scaled_mm(a_data, b_data.t(), a_scale, b_scale, bias=bias, out_dtype=dtype, use_fast_accum=fast_accumulation)


def block_arguments(
    a: Operand, b: Operand, a_granularity: str, b_granularity: str, dtype: torch.dtype
) -> dict[str, Any]:
    """Build the arguments of `F.scaled_mm`. `torch._scaled_mm` misreads 128x128 scales unless 512 divides K."""
    arguments: dict[str, Any] = {"mat_a": a[0], "mat_b": b[0].t(), "output_dtype": dtype}
    for side, scale, granularity in (("a", a[1], a_granularity), ("b", b[1], b_granularity)):
        arguments[f"scale_{side}"] = scale.view(torch.float8_e8m0fnu) if granularity in _SWIZZLES else scale.t()
        arguments[f"scale_recipe_{side}"] = _SCALING_TYPES[granularity]
        arguments[f"swizzle_{side}"] = _SWIZZLES.get(granularity)
    return arguments


def _block_gemm(
    a: torch.Tensor,
    a_scale: torch.Tensor,
    b: torch.Tensor,
    b_scale: torch.Tensor,
    a_granularity: str,
    b_granularity: str,
    rows: int,
    dtype: torch.dtype,
    arch: str,
    emulated: bool,
) -> torch.Tensor:
    arguments = block_arguments((a, a_scale), (b, b_scale), a_granularity, b_granularity, dtype)
    out = emulated_block_scaled_mm(arch, **arguments) if emulated else F.scaled_mm(**arguments)
    return out.resize_(rows, b.shape[0])  # This drops the padded rows without a copy or a view.


# The op is opaque so that the compiler cannot change a scale's strides, and never sees the e8m0 dtype.
define_op(
    "block_gemm(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, str a_granularity, str b_granularity, SymInt rows, "
    "ScalarType dtype, str arch, bool emulated) -> Tensor",
    _block_gemm,
    lambda a, a_scale, b, b_scale, _a, _b, rows, dtype, *_: a.new_empty((rows, b.shape[0]), dtype=dtype),
    exact_strides=True,
)
