"""Compiles the kernels for each arch without a GPU. The real launchers run, on a stub driver that names a target."""

import importlib
import re
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import fp8cli
from fp8cli.float8 import head_loss, linear, operands
from fp8cli.float8.amax_history import placed
from fp8cli.float8.experts import fused
from fp8cli.float8.experts.routing import route
from fp8cli.float8.spec import make_spec
from fp8cli.fusion import block, projection
from fp8cli.hardware.archs import ARCHS
from fp8cli.hardware.target import Gpu
from fp8cli.kernels.attention import conv_triton, sinks_triton, varlen_triton
from fp8cli.kernels.attention.varlen import Scoring
from fp8cli.kernels.cast import fine_grained_triton, stacked_triton, tensorwise_triton, transport_triton
from fp8cli.kernels.cast.strips_triton import STRIP
from fp8cli.kernels.fused import activation_triton, norm_triton
from fp8cli.kernels.fused.activation import Activation
from fp8cli.kernels.fused.normalizing import Norm, Statistics
from fp8cli.kernels.layouts import Layouts
from fp8cli.kernels.lora import adapted_gate_triton, gradient_cast_triton, low_rank_triton, weight_only_triton
from fp8cli.kernels.loss import cross_entropy_triton, moments_triton
from fp8cli.kernels.loss.cross_entropy import LogitTransform
from fp8cli.kernels.moe import grouped_triton, stacks_triton, weighted_swiglu_triton
from fp8cli.kernels.optim import adamw_triton, grad_norm_triton, row_gradients_triton
from fp8cli.kernels.optim.adamw import Update
from fp8cli.plans.recipes import make_recipe, recipes_of
from tests.kernels.cases import FINE, all_kernels, case_name
from tests.support import small_model, small_moe

pytestmark = pytest.mark.slow

TARGETS = {
    **{f"sm{number}": GPUTarget("cuda", number, 32) for number in (89, 90, 100, 120)},
    **{name: GPUTarget("hip", name, 32 if name == "gfx1201" else 64) for name in ("gfx942", "gfx950", "gfx1201")},
}
# The instructions that round to e4m3 and to e5m2. On AMD the wrong family (OCP or fnuz) also compiles, to integer code.
CONVERSIONS = {
    "sm89": (r"cvt\.rn\.satfinite\.e4m3x2\.f16x2", r"cvt\.rn\.satfinite\.e5m2x2\.f16x2"),
    **dict.fromkeys(("sm90", "sm100", "sm120"), (r"satfinite\.e4m3x2\.f32", r"satfinite\.e5m2x2\.f32")),
    "gfx942": ("v_cvt_pk_fp8_f32", "v_cvt_pk_bf8_f32"),
    "gfx950": ("v_cvt_scalef32_pk_fp8_f32", "v_cvt_scalef32_pk_bf8_f32"),
    # Triton rounds in software there, so the family shows only in its largest values, as float32 bits.
    "gfx1201": ("0x43e0000[01]", "0x476[0f][0f]{3}[01f]"),
}
FUSED_EXPERTS = {
    *("rows_gemm_kernel", "weights_gemm_kernel", "by_row_kernel", "gathered_transposed_kernel"),
    *("gate_kernel", "gate_bounds_kernel", "gate_backward_kernel", "stack_cast_kernel"),
}
IR_TYPES = {
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.float8_e4m3fnuz: "f8E4M3FNUZ",
    torch.float8_e5m2fnuz: "f8E5M2FNUZ",
}


@pytest.fixture
def compiled_for(monkeypatch):
    """Return a function that makes every launch compile for an arch instead, and returns the list of launches."""

    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # Debug information only slows the compilers down.

    def use(arch):
        driver = SimpleNamespace(
            get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: TARGETS[arch]
        )
        launches, run = [], triton.JITFunction.run

        def compile_only(kernel, *args, **kwargs):
            compiled = run(kernel, *args, **kwargs | {"warmup": True})
            assembly = compiled.asm["ptx" if arch.startswith("sm") else "amdgcn"]
            dtypes = {x.dtype for x in args if isinstance(x, torch.Tensor) and x.dtype in IR_TYPES}
            dtypes = set() if kwargs.get("STEP") == "measure" else dtypes  # That step writes only an amax.
            launches.append(
                SimpleNamespace(
                    name=compiled.name, assembly=assembly, ir=compiled.asm["ttir"], dtypes=dtypes, kernel=compiled
                )
            )

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        return launches

    return use


def writes_native_float8(arch, launch):
    family = [getattr(torch, name) for name in ARCHS[arch].dtypes]
    written = set(re.findall(r"tt\.fp_to_fp .*-> tensor<(?:\d+x)+(f8\w+)>", launch.ir))
    return written == {IR_TYPES[dtype] for dtype in launch.dtypes & set(family)} and all(
        dtype in family and re.search(CONVERSIONS[arch][family.index(dtype)], launch.assembly)
        for dtype in launch.dtypes
    )


def pairs_per_thread(tiling):
    return tiling.height * tiling.width // (32 * tiling.warps) // 2


def adamw_step(moment_dtype=torch.bfloat16, scales=None):
    tensors = [torch.zeros(4096, dtype=dtype) for dtype in (torch.bfloat16,) * 2 + (moment_dtype,) * 2]
    adamw_triton.adamw(*tensors, torch.ones(()), Update(0.9, 0.1, 0.95, 0.05, 1e-3, 1.0, 1e-8, 0.0), 7, scales)


@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_of_every_recipe_compiles_to_the_archs_native_float8(compiled_for, monkeypatch, arch):
    launches = compiled_for(arch)
    monkeypatch.setattr(operands, "uses_triton", lambda _: True)
    monkeypatch.setattr(operands, "is_emulated", lambda *_: False)
    monkeypatch.setattr(head_loss, "kernels_for", lambda *_: cross_entropy_triton)
    monkeypatch.setattr(operands, "gpu_at", lambda _: Gpu("ahead of time", ARCHS[arch]))
    x, weight = (torch.zeros(256, 384, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    for name in recipes_of(ARCHS[arch]):
        spec, before = make_spec(arch, False, make_recipe(name, ARCHS[arch]).layer), len(launches)
        history = placed(None, x.device, True) if spec.is_delayed else None
        linear.float8_linear(x, weight, None, spec, history).sum().backward()
        assert sum(bool(launch.dtypes) for launch in launches[before:]) == 3, name
    head = make_spec(arch, False, make_recipe("tensorwise", ARCHS[arch]).head)
    call = head_loss.describe_call(x, weight, head, weight_is_transposed=False)
    targets = torch.zeros(256, dtype=torch.int64)
    settings = head_loss._HeadSettings(call, None, False, LogitTransform(0.5, 30.0))
    head_loss._HeadLoss.apply(x, weight, None, None, None, targets, settings)
    moments_triton.row_sums(x.detach(), torch.zeros(256), settings.transform)
    adamw_step()
    adamw_step(torch.uint8, torch.zeros(16, 2))
    grad_norm_triton.norms([x])
    row_gradients_triton.add_rows(weight, torch.zeros(256, dtype=torch.int64), x, None)
    packed = torch.zeros(256, 384, dtype=getattr(torch, ARCHS[arch].dtypes[0]))
    transport_triton.pack(x, torch.ones(256, 1), packed)
    transport_triton.unpack(packed, torch.ones(1, 384), x)
    launches[-1].dtypes = set()  # Unpacking only reads float8.
    groups = route(torch.zeros(256, 2), 4)
    grouped_triton.cast(x, groups, True, packed.dtype, Layouts(True, False))
    grouped_triton.summed(x, groups.slots, 384, x.dtype)
    weighted_swiglu_triton.backward(weighted_swiglu_triton.forward(x, torch.ones(256)), x, torch.ones(256))
    monkeypatch.setattr(block, "kernels", lambda _: projection.kernels(in_triton=True))
    model = small_model("gemma3_text", num_hidden_layers=1, num_key_value_heads=4).bfloat16()
    recipe = "rowwise-forward" if arch != "sm90" and "rowwise-forward" in recipes_of(ARCHS[arch]) else "tensorwise"
    fp8cli.convert(model, arch=arch, recipe=recipe, head="bf16", layers="all", fuse=True)
    model(torch.zeros(1, 32, dtype=torch.int64)).logits.sum().backward()
    heads, cu_seqlens = x.detach().view(256, 24, 16), torch.tensor([0, 256], dtype=torch.int32)
    attention = (heads, heads, heads, cu_seqlens, Scoring(0.25, None, 50.0))
    monkeypatch.setitem(
        varlen_triton.BLOCKINGS, 128, [varlen_triton.Blocking(16, 16, 16, 1, 1)] * 3
    )  # These compile sooner.
    varlen_triton.backward(heads, *varlen_triton.forward(*attention), *attention)
    conv_triton.convolve(x, weight.view(384, 256)[:, :2], None, cu_seqlens)
    lse, sinks = torch.zeros(256, 24), torch.zeros(24)
    sinks_triton.add_sinks(heads, lse, sinks, 1.0)
    sinks_triton.sink_gradient(heads, heads, lse, sinks, 1.0)
    for tile in (low_rank_triton.SHRINK, low_rank_triton.OUTER, low_rank_triton.EXPAND):  # These compile sooner.
        monkeypatch.setitem(tile, "HEIGHT", 16)
        monkeypatch.setitem(tile, "WIDTH", 32)
    hidden = low_rank_triton.shrink((packed, torch.ones(())), weight[:8].detach())
    low_rank_triton.expand(x.detach(), hidden, low_rank_triton.outer(hidden, (packed, torch.ones(()))))
    monkeypatch.setattr(weight_only_triton, "X_TILE_BYTES", 1024)
    weight_only_triton.linear(x.detach()[:8], packed, torch.ones(()), None)
    for launch in (x for x in launches if x.name in ("shrink_kernel", "outer_kernel", "weight_only_kernel")):
        launch.dtypes = set()  # These only read float8.
    for tile in (adapted_gate_triton.FORWARD, adapted_gate_triton.BACKWARD, gradient_cast_triton.TILE):
        for name, size in (("HEIGHT", 16), ("WIDTH", 16), ("num_warps", 1)):
            monkeypatch.setitem(tile, name, size)
    gate = (x.detach(), (hidden, weight[:8].detach()), Activation("silu", True))
    gated, max_gain, _ = adapted_gate_triton.activate(*gate, None)
    adapted_gate_triton.activate_backward(gated, None, *gate, max_gain, torch.zeros(()), packed.dtype)
    gradient_cast_triton.cast([x.detach()], [torch.ones(())], packed.dtype, hidden, weight[:8].detach().t())

    unused = FUSED_EXPERTS | (set() if ARCHS[arch].block_scaling else {"cast_strips_kernel"})
    assert {launch.name for launch in launches} == all_kernels() - unused
    assert [launch.name for launch in launches if not writes_native_float8(arch, launch)] == []


def test_fused_experts_compile_for_hopper_to_its_float8_gemm_and_fit_its_shared_memory(compiled_for, monkeypatch):
    launches = compiled_for("sm90")
    monkeypatch.setattr(fused, "kernels_for", lambda module, *_: importlib.import_module(f"{module.__name__}_triton"))
    experts = small_moe("gpt_oss", num_hidden_layers=1).bfloat16().model.layers[0].mlp.experts
    fp8cli.convert(experts)
    x = torch.zeros(4, experts.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    experts(x, torch.zeros(4, 1, dtype=torch.int64), torch.ones(4, 1)).sum().backward()
    assert {launch.name for launch in launches} >= FUSED_EXPERTS
    for launch in (launch for launch in launches if "gemm" in launch.name):
        assert re.search(r"wgmma\.mma_async\S*k32\.f32\.e[45]m[32]\.e[45]m[32]", launch.assembly)
        assert launch.kernel.metadata.shared <= 227 * 1024


def test_ocp_float8_compiles_for_gfx942_but_is_not_native(compiled_for):
    launches = compiled_for("gfx942")
    tensorwise_triton.cast(torch.zeros(256, 384), torch.float8_e4m3fn, Layouts(True, False), torch.ones(()))
    assert not writes_native_float8("gfx942", launches[0])
    assert not re.search(CONVERSIONS["gfx942"][0], launches[0].assembly)


@pytest.mark.parametrize("layouts", [Layouts(True, True), *(x for x in FINE if x[0] and x[1])], ids=case_name)
def test_casts_share_no_float8_conversion_between_stores(compiled_for, layouts):
    """ptxas 12.8 miscompiles a shared conversion. For a single column, it would share those of the zero padding."""
    launches = compiled_for("sm90")
    cast = tensorwise_triton.cast if layouts.granularities == ("tensor", "tensor") else fine_grained_triton.cast
    for shape in ((256, 384), (33, 1)):
        cast(torch.zeros(shape, dtype=torch.bfloat16), torch.float8_e4m3fn, layouts)
        kernel = launches[-1].kernel
        values = tensorwise_triton.TILE * (STRIP if "strips" in kernel.name else tensorwise_triton.TILE)
        pairs = values // (32 * kernel.metadata.num_warps) // 2
        assert kernel.asm["sass"].count("SATFINITE.E4M3.F32") == 2 * pairs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_e5m2_cast_and_head_gradient_share_no_float8_conversion(compiled_for, dtype):
    launches, logits = compiled_for("sm90"), torch.zeros(256, 384, dtype=dtype)
    straight, transposed, _ = tensorwise_triton.cast(logits, torch.float8_e5m2, Layouts(True, True), torch.ones(()))
    cross_entropy_triton.write_gradient(logits, torch.zeros(256), torch.zeros(256).long(), straight, transposed)
    pairs = [64, 2 * pairs_per_thread(cross_entropy_triton.TILES[True])]
    assert [launch.assembly.count("satfinite.e5m2x2.f32") for launch in launches] == pairs


@pytest.mark.parametrize("shape", [(256, 384), (4, 256, 384)])
def test_expert_casts_share_no_float8_conversion(compiled_for, shape):
    launches, tile = compiled_for("sm90"), grouped_triton.CAST_TILE
    x, groups = torch.zeros(shape, dtype=torch.bfloat16), route(torch.zeros(256, 2), 4)
    grouped_triton.cast(x, groups, len(shape) == 2, torch.float8_e4m3fn, Layouts(True, True))
    values = tile["HEIGHT"] * tile["WIDTH"] // (32 * tile["num_warps"])
    assert launches[-1].kernel.asm["sass"].count("SATFINITE.E4M3.F32") == values


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_casts_of_stacks_share_no_float8_conversion(compiled_for, dtype):
    launches, tile = compiled_for("sm90"), stacks_triton.TILE
    stacks_triton.cast(torch.zeros(4, 256, 384, dtype=dtype), torch.float8_e4m3fn, Layouts(True, True))
    values = tile["HEIGHT"] * tile["WIDTH"] // (32 * tile["num_warps"])
    assert [launch.kernel.asm["sass"].count("SATFINITE.E4M3.F32") for launch in launches] == [values] * 2


def test_the_units_gradients_share_no_float8_conversion(compiled_for):
    launches, one = compiled_for("sm90"), torch.ones(())
    gradient, gate_up = (torch.zeros(256, width, dtype=torch.bfloat16) for width in (384, 768))
    arguments = (Activation("silu", True), torch.ones(256), one, torch.float8_e5m2, True, False, None)
    activation_triton.activate_backward(gradient, gate_up, *arguments)
    stacked_triton.cast_gradients([gradient, gate_up], [one, one], torch.float8_e5m2, True, False)
    pairs = [4 * pairs_per_thread(activation_triton.TILES[True]), 64]
    assert [launch.kernel.asm["sass"].count("SATFINITE.E5M2.F32") for launch in launches[-2:]] == pairs


@pytest.mark.parametrize(("arch", "expected"), [("sm89", True), ("sm90", False)])
def test_only_sm89_rounds_to_odd_first(compiled_for, arch, expected):
    launches = compiled_for(arch)
    tensorwise_triton.cast(torch.zeros(256, 384), torch.float8_e4m3fn, Layouts(True, False), torch.ones(()))
    assert ("dense<-65536>" in launches[0].ir) == ("cvt.rz.f16.f32" in launches[0].assembly) == expected


def test_the_widest_prefetched_norm_fits_the_99_kib_of_shared_memory_of_sm89(compiled_for):
    launches, x, one = compiled_for("sm89"), torch.zeros(2, 8192, dtype=torch.bfloat16), torch.ones(2)
    norm_triton.norm_backward(x, x, x, Statistics(one, one), Norm(x[0], x[0], 1e-6, is_centered=True), one[0], True)
    assert norm_triton.PREFETCH_BYTES <= launches[0].kernel.metadata.shared <= 99 * 1024


def test_adamw_rounds_each_operation_as_its_reference_does(compiled_for):
    launches = compiled_for("sm90")
    adamw_step()
    assert "div.rn.f32" in launches[0].assembly and "sqrt.rn.f32" in launches[0].assembly
    assert "fma." not in launches[0].assembly
