"""Without a GPU, the kernels can at least be compiled for one."""

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from fp8cli.kernels import adamw, adamw_triton, cast, cast_triton, cross_entropy, cross_entropy_triton  # noqa: E402

SM90, GFX942 = GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
CONSTANTS = {
    **vars(cross_entropy),
    **vars(adamw),
    "SMALLEST": cast.SMALLEST_MAXIMUM,
    "LIMIT": 240.0,
    "MAXIMA": cast_triton.PARTIAL_MAXIMA,
    "TILE": cast_triton.TILE,
    "BLOCK": 2048,
    "STRAIGHT": True,
    "TRANSPOSED": True,
}
TYPES = {
    **dict.fromkeys(adamw.Update._fields, "fp32"),
    **dict.fromkeys(["maxima_ptr", "scale_ptr", "log_denominators_ptr", "gradient_scale_ptr"], "*fp32"),
    **dict.fromkeys(["sums_ptr", "labels_ptr"], "*i64"),
}


def assembly(kernel, target, out=None, source_type="*bf16", **options):
    types = {**TYPES, "straight_ptr": out, "transposed_ptr": out}
    signature = {
        name: "constexpr" if name.isupper() else types.get(name, source_type if name.endswith("_ptr") else "i32")
        for name in kernel.arg_names
    }
    source = ASTSource(kernel, signature, {name: CONSTANTS[name] for name in kernel.arg_names if name.isupper()})
    compiled = triton.compile(source, target=target, options={"num_warps": 8, **options})
    return compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"]


@pytest.mark.parametrize(
    ("kernel", "target", "out", "instruction"),
    [
        (cast_triton.cast_kernel, SM90, "*fp8e4nv", "cvt.rn.satfinite.e4m3x2.f32"),
        (cast_triton.cast_kernel, GFX942, "*fp8e4b8", "v_cvt_pk_fp8_f32"),
        (cross_entropy_triton.gradient_kernel, SM90, "*fp8e5", "cvt.rn.satfinite.e5m2x2.f32"),
        (cross_entropy_triton.gradient_kernel, GFX942, "*fp8e5b16", "v_cvt_pk_bf8_f32"),
        (cast_triton.maxima_kernel, SM90, None, "max.s32"),
        (cross_entropy_triton.block_sums_kernel, SM90, None, "ex2.approx"),
    ],
    ids=["cast-sm90", "cast-gfx942", "gradient-sm90", "gradient-gfx942", "maxima", "block-sums"],
)
def test_kernels_compile_to_the_hardware_instruction(kernel, target, out, instruction):
    assert instruction in assembly(kernel, target, out)


@pytest.mark.parametrize("kernel", [cast_triton.cast_kernel, cross_entropy_triton.gradient_kernel])
@pytest.mark.parametrize("source_type", ["*bf16", "*fp32"])
def test_the_two_layouts_share_no_float8_conversion(kernel, source_type):
    """ptxas 12.8 miscompiles a shared one."""
    values_per_thread = cast_triton.TILE**2 // (8 * 32)
    pairs_converted = assembly(kernel, SM90, "*fp8e5", source_type).count("cvt.rn.satfinite.e5m2x2.f32")
    assert pairs_converted == 2 * (values_per_thread // 2)


def test_adamw_rounds_each_operation_as_its_twin_does():
    ptx = assembly(adamw_triton.adamw_kernel, SM90, enable_fp_fusion=False)
    assert "div.rn.f32" in ptx and "sqrt.rn.f32" in ptx
    assert "fma." not in ptx
