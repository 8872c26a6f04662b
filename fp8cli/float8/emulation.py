"""Emulates scaled-mm for a GPU that is not present: it computes the same numbers and rejects the same arguments."""

from typing import Any

import torch
import torch.nn.functional as F

from fp8cli.compat.torch_ops import CPU_HAS_ROWWISE_SCALED_MM, scaled_mm, without_onednn
from fp8cli.errors import Fp8Error
from fp8cli.hardware.archs import MULTIPLE, Arch, arch_named, dtype_name
from fp8cli.hardware.scalings import gemm_error, grouped_gemm_error, output_dtypes, size_multiples
from fp8cli.kernels.layouts import dequantized, scale_shape

_BLOCK_GRANULARITIES = {F.ScalingType.BlockWise1x128: "1x128", F.ScalingType.BlockWise128x128: "128x128"}


def emulated_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    arch: str,
) -> torch.Tensor:
    """Emulate tensorwise or rowwise `torch._scaled_mm` of a [M, K] and b [K, N]. The CPU op checks no GPU's rules."""
    scaling = "tensorwise" if scale_a.numel() == scale_b.numel() == 1 else "rowwise"
    _check(arch, _operand_error(arch_named(arch), scaling, a, b, out_dtype))
    if scaling == "rowwise":
        _check(arch, _layout_error(scale_a, (a.shape[0], 1)) or _layout_error(scale_b, (1, b.shape[1])))
    if not scale_a.dtype == scale_b.dtype == torch.float32:
        _check(arch, "the scales must be float32")
    if bias is not None and (out_dtype == torch.float32 or bias.dtype != out_dtype or bias.numel() != b.shape[1]):
        _check(arch, "a bias needs N elements, in the dtype of a 16-bit output")
    with torch.autocast(a.device.type, enabled=False):
        if a.device.type == "cpu" and (scaling == "tensorwise" or CPU_HAS_ROWWISE_SCALED_MM):
            with without_onednn():
                return scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype)
        out = (a.float() * scale_a) @ (b.float() * scale_b)
    return (out if bias is None else out + bias).to(out_dtype)


def emulated_block_scaled_mm(
    arch: str,
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_recipe_a: Any,
    scale_b: torch.Tensor,
    scale_recipe_b: Any,
    swizzle_a: Any,
    swizzle_b: Any,
    output_dtype: torch.dtype,
) -> torch.Tensor:
    """Emulate `F.scaled_mm` of mat_a [M, K] and mat_b [K, N] with block scales, which torch lacks on the CPU."""
    target, recipes = arch_named(arch), (scale_recipe_a, scale_recipe_b)
    is_mx = all(recipe == F.ScalingType.BlockWise1x32 for recipe in recipes)
    _check(arch, _operand_error(target, "mxfp8" if is_mx else "blockwise", mat_a, mat_b, output_dtype))
    is_blockwise = F.ScalingType.BlockWise1x128 in recipes and all(x in _BLOCK_GRANULARITIES for x in recipes)
    if not is_mx and not is_blockwise:
        _check(arch, "one operand must be scaled 1x128, and the other 1x128 or 128x128")
    values = []
    for data, scale, recipe, swizzle in (
        (mat_a, scale_a, scale_recipe_a, swizzle_a),
        (mat_b.t(), scale_b, scale_recipe_b, swizzle_b),
    ):
        granularity, dtype = _BLOCK_GRANULARITIES.get(recipe), torch.float32
        if granularity is None:
            wanted = F.SwizzleType.NO_SWIZZLE if target.is_amd else F.SwizzleType.SWIZZLE_32_4_4
            _check(arch, None if swizzle == wanted else f"the scales must be passed as {wanted.name}")
            granularity, dtype = "mx" if target.is_amd else "mx-swizzled", torch.float8_e8m0fnu
        _check(arch, None if scale.dtype == dtype else f"the scales must be {dtype_name(dtype)}")
        raw_scale = scale.view(torch.uint8) if is_mx else scale.t()
        _check(arch, _layout_error(raw_scale, scale_shape(granularity, *data.shape)))
        values.append(dequantized(data, raw_scale, granularity))
    with torch.autocast(mat_a.device.type, enabled=False):
        return (values[0] @ values[1].t()).to(output_dtype)


def check_grouped_mm(arch: str, a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, ends: torch.Tensor) -> None:
    """Check the rules that `torch._scaled_grouped_mm` adds to those of each group's GEMM."""
    scaling = "rowwise" if scale_a.dtype == torch.float32 else "mxfp8"
    _check(arch, grouped_gemm_error(arch_named(arch), scaling, dtype_name(a.dtype), dtype_name(b.dtype)))
    if not a.is_contiguous() or not b.mT.is_contiguous():
        _check(arch, "a grouped GEMM needs a dense row-major first operand and a dense column-major second")
    if ends.dtype != torch.int32 or ends.ndim != 1:
        _check(arch, "the groups' offsets must be a vector of int32")


def _check(arch: str, error: str | None) -> None:
    if error:
        raise Fp8Error(f"{arch} would refuse this float8 matmul: {error}.")


def _operand_error(arch: Arch, scaling: str, a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype) -> str | None:
    if error := gemm_error(arch, scaling, dtype_name(a.dtype), dtype_name(b.dtype)):
        return error
    sizes = {"M": a.shape[0], "K": b.shape[0], "N": b.shape[1]}
    for name, multiple in size_multiples(arch, scaling).items():
        if sizes[name] % multiple:
            return f"{name} ({sizes[name]}) must be divisible by {multiple}"
    if a.stride(1) != 1 or b.stride(0) != 1:
        return "the first operand must be row-major and the second column-major"
    if a.stride(0) % MULTIPLE or b.stride(1) % MULTIPLE:
        return f"leading dimensions must be divisible by {MULTIPLE}"
    if dtype_name(out_dtype) not in output_dtypes(arch, scaling):
        return f"the output of a {scaling} matmul cannot be {dtype_name(out_dtype)}"
    return None


def _layout_error(scale: torch.Tensor, shape: tuple[int, ...]) -> str | None:
    # The stride of a size-1 dimension matters too, except for the single column of rowwise scales.
    if scale.shape == shape and (scale.stride() == (shape[1], 1) or (shape[1] == 1 and scale.is_contiguous())):
        return None
    return f"its scales must lie in memory as {list(shape)}, not as {list(scale.shape)} with strides {scale.stride()}"


# Compiled graphs call an opaque op, so that the rules are checked against the strides that the compiler chose.
emulated_scaled_mm_op = torch.library.custom_op("fp8cli::emulated_scaled_mm", emulated_scaled_mm, mutates_args=())
emulated_scaled_mm_op.register_fake(
    lambda a, b, scale_a, scale_b, bias, out_dtype, arch: a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)
)
