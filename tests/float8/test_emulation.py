"""The CPU's own op takes all of these; the emulation must refuse what the GPU would."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from fp8cli import Fp8Error
from fp8cli.float8.emulation import emulated_block_scaled_mm, emulated_scaled_mm
from fp8cli.float8.operands import cast_operands
from fp8cli.float8.scaled_mm import block_arguments
from fp8cli.float8.spec import make_spec
from fp8cli.hardware.archs import ARCHS
from fp8cli.plans.recipes import make_recipe

E4, E5, E4UZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz


def gemm(m=15, k=32, n=48, dtypes=(E4, E4), b_row_major=False, bias=None, out=torch.bfloat16, device="cpu"):
    a, b = torch.randn(m, k, device=device).to(dtypes[0]), torch.randn(n, k, device=device).to(dtypes[1]).t()
    one = torch.ones((), device=device)
    bias = None if bias is None else torch.ones(n, dtype=bias, device=device)
    return (a, b.contiguous() if b_row_major else b, one, one, bias), out


REFUSED = [
    ({"k": 24}, "divisible by 16"),
    ({"n": 24}, "divisible by 16"),
    ({"dtypes": (E5, E5)}, "cannot multiply"),
    ({"b_row_major": True}, "column-major"),
    ({"bias": torch.float32, "out": torch.float32}, "bias"),
]


@pytest.mark.parametrize(("change", "message"), [*REFUSED, ({"dtypes": (E4UZ, E4UZ)}, "not float8_e4m3fnuz")])
def test_sm90_refuses(change, message):
    operands, out = gemm(**change)
    with pytest.raises(Fp8Error, match=message):
        emulated_scaled_mm(*operands, out, "sm90")


@pytest.mark.parametrize(("arch", "message"), [("gfx942", "takes float8_e4m3fnuz"), ("sm80", "no float8")])
def test_other_archs_refuse_ocp_types(arch, message):
    operands, out = gemm()
    with pytest.raises(Fp8Error, match=message):
        emulated_scaled_mm(*operands, out, arch)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm90")
def test_the_real_sm90_agrees():
    for change, _ in REFUSED:
        operands, out = gemm(**change, device="cuda")
        with pytest.raises((RuntimeError, ValueError)):
            torch._scaled_mm(*operands, out_dtype=out)
    operands, out = gemm(dtypes=(E5, E4), bias=torch.bfloat16, device="cuda")
    real = torch._scaled_mm(*operands, out_dtype=out)
    torch.testing.assert_close(emulated_scaled_mm(*operands, out, "sm90"), real, rtol=1e-2, atol=1e-2)


def test_the_gemm_never_goes_to_onednn_which_has_no_fnuz_types(monkeypatch):
    """It would only on a CPU with AMX, so the switch is what is checked."""
    enabled = []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *_, **__: enabled.append(torch.backends.mkldnn.enabled))
    operand, scale = torch.ones(16, 16).to(torch.float8_e4m3fnuz), torch.ones(())
    emulated_scaled_mm(operand, operand.t(), scale, scale, None, torch.float32, "gfx942")
    assert enabled == [False] and torch.backends.mkldnn.enabled


def rowwise(**change):
    (a, b, _, _, bias), out = gemm(**change)
    return a, b, torch.ones(len(a), 1), torch.ones(1, b.shape[1]), bias, out


@pytest.mark.parametrize("arch", ["sm89", "sm100", "sm120", "gfx950", "gfx1201"])
def test_rowwise_takes_less_elsewhere_than_on_sm90(arch):
    for change, message in (({"dtypes": (E4, E5)}, "second operand"), ({"out": torch.float32}, "cannot be float32")):
        assert emulated_scaled_mm(*rowwise(**change), "sm90").shape == (15, 48)
        with pytest.raises(Fp8Error, match=message):
            emulated_scaled_mm(*rowwise(**change), arch)


@pytest.mark.parametrize(
    "scale", [torch.ones(()), torch.ones(15), torch.ones(15, 2)[:, :1], torch.ones(15, 1).bfloat16()], ids=range(4)
)
def test_rowwise_scales_are_a_contiguous_float32_column_and_row(scale):
    a, b, _, *rest = rowwise()
    with pytest.raises(Fp8Error, match="scales must"):
        emulated_scaled_mm(a, b, scale, *rest, "sm90")


def block_call(arch, gemm="forward"):
    """What the layer passes to `F.scaled_mm`, for 200 x 384 by 384 x 640."""
    recipe = make_recipe(ARCHS[arch].block_scaling, ARCHS[arch])
    spec = make_spec(arch, True, recipe.layer)
    formats, tensors = getattr(spec, gemm), (torch.randn(200, 384), torch.randn(640, 384))
    operands = [cast_operands(x, spec, format, None)[0] for x, format in zip(tensors, formats, strict=True)]
    return block_arguments(*operands, formats[0].granularity, formats[1].granularity, torch.bfloat16)


@pytest.mark.parametrize(
    ("made_for", "arch", "name", "change", "message"),
    [
        ("sm90", "sm100", "mat_a", lambda x: x, "sm100 has no blockwise"),
        ("sm100", "sm90", "mat_a", lambda x: x, "sm90 has no mxfp8"),
        ("sm100", "gfx942", "mat_a", lambda x: x, "gfx942 has no mxfp8"),
        ("sm100", "gfx950", "mat_a", lambda x: x, "NO_SWIZZLE"),
        ("gfx950", "sm120", "mat_a", lambda x: x, "SWIZZLE_32_4_4"),
        ("gfx950", "gfx950", "swizzle_b", lambda _: None, "NO_SWIZZLE"),
        ("gfx950", "gfx950", "mat_a", lambda x: x[:200], r"M \(200\) must be divisible by 32"),
        ("gfx950", "gfx950", "mat_b", lambda x: x[:352], r"K \(352\) must be divisible by 128"),
        ("gfx950", "gfx950", "output_dtype", lambda _: torch.float32, "cannot be float32"),
        ("sm100", "sm100", "mat_a", lambda x: x.view(E5), "takes only float8_e4m3fn"),
        ("sm100", "sm100", "scale_a", lambda x: x[:224], r"as \[256, 12\]"),
        ("sm100", "sm100", "scale_a", lambda x: x.view(torch.uint8), "must be float8_e8m0fnu"),
        ("sm90", "sm90", "mat_a", lambda x: x[:199], r"M \(199\) must be divisible by 4"),
        ("sm90", "sm90", "scale_b", lambda x: x.t()[:, :3].contiguous().t(), r"as \[5, 4\]"),
        ("sm90", "sm90", "scale_a", lambda x: x.contiguous(), "must lie in memory"),
        (
            "sm90",
            "sm90",
            "scale_recipe_a",
            lambda _: F.ScalingType.BlockWise128x128,
            "one operand must be scaled 1x128",
        ),
    ],
)
def test_block_scales_have_each_archs_own_rules(made_for, arch, name, change, message):
    arguments = block_call(made_for)
    assert emulated_block_scaled_mm(made_for, **arguments).shape[1] == 640
    with pytest.raises(Fp8Error, match=message):
        emulated_block_scaled_mm(arch, **arguments | {name: change(arguments[name])})


@pytest.mark.skipif(torch.__version__ >= "2.14" or bool(torch.version.hip), reason="its meta kernel checks no layout")
@pytest.mark.parametrize(("arch", "gemm"), [("sm90", "forward"), ("sm90", "grad_weight"), ("sm100", "forward")])
def test_torchs_own_checks_for_nvidia_take_the_block_calls(arch, gemm):
    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    arguments = tree_map_only(torch.Tensor, on_meta, block_call(arch, gemm))
    assert F.scaled_mm(**arguments).shape[1] == 640
    with pytest.raises(RuntimeError, match="scal"):
        F.scaled_mm(**arguments | {"scale_b": arguments["scale_b"][1:]})
