"""Each recipe through the one linear: against its definition, its reference and the exact layer."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.pytorch_utils import Conv1D

import fp8cli
from fp8cli.float8.observers import observe_float8
from fp8cli.hardware.archs import ARCHS
from fp8cli.plans.recipes import RECIPES, recipes_of
from tests.support import forward_backward, sqnr, target_for

FINER = [name for name in RECIPES if name != "tensorwise"]
ON_ARCHS = [
    (arch, recipe)
    for arch in ("sm89", "sm90", "sm100", "sm120", "gfx942", "gfx950", "gfx1201")
    for recipe in recipes_of(ARCHS[arch])
]


def converted(module, recipe, **target):
    module = copy.deepcopy(module)
    assert fp8cli.convert(module, recipe=recipe, layers="all", misfit="pad", **target).float8_layers
    return module


def uneven(*shape, device="cpu"):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    rows, cols = (4 ** torch.rand(size) for size in ((*shape[:-1], 1), shape[-1:]))
    return (torch.randn(shape) * rows * cols).to(device)


def rounded(x, dtype, block, power_of_two=False):
    """The definition: each block of [rows, contracted] is scaled to fill the type's range."""
    out, limit = torch.empty_like(x), torch.finfo(dtype).max
    height, width = (size or whole for size, whole in zip(block, x.shape, strict=True))
    for top in range(0, x.shape[0], height):
        for left in range(0, x.shape[1], width):
            part = x[top : top + height, left : left + width]
            multiplier = torch.tensor(limit) / part.abs().max()
            multiplier = 2 ** multiplier.double().log2().floor().float() if power_of_two else multiplier
            out[top : top + height, left : left + width] = (part * multiplier).to(dtype).float() / multiplier
    return out


def reference_gemm(a, b, gemm, b_is_weight):
    if gemm is None:
        return a @ b.t()
    block = {"rowwise": (1, None), "blockwise": (1, 128), "mxfp8": (1, 32)}.get(gemm.scaling, (None, None))
    blocks = (block, (128, 128) if gemm.scaling == "blockwise" and b_is_weight else block)
    first, second = (
        rounded(x, getattr(torch, dtype), block, gemm.scaling == "mxfp8")
        for x, dtype, block in zip((a, b), gemm.dtypes, blocks, strict=True)
    )
    return first @ second.t()


@pytest.mark.parametrize(("arch", "recipe"), ON_ARCHS)
def test_each_arch_computes_what_the_recipe_defines(arch, recipe):
    layer, x, dy = nn.Linear(260, 150, bias=False), uneven(141, 260), uneven(141, 150)
    weight = layer.weight.data.copy_(uneven(150, 260))
    forward, grad_input, grad_weight = fp8cli.convert(layer, recipe=recipe, arch=arch, layers="all").layers[0].products
    expected = (
        reference_gemm(x, weight, forward, True),
        reference_gemm(dy, weight.t(), grad_input, True),
        reference_gemm(dy.t(), x.t(), grad_weight, False),
    )
    # A bf16 output leaves 55 dB, and any other scale about 25.
    assert min(map(sqnr, forward_backward(layer, x, dy), expected)) > 53


@pytest.mark.parametrize("recipe", FINER)
@settings(max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    lead=st.lists(st.integers(0, 13), max_size=2),
    sizes=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    is_conv1d=st.booleans(),
)
def test_any_shape_is_exact_on_values_that_float8_holds(device, recipe, lead, sizes, is_conv1d):
    def signs(*shape):
        return (torch.randint(2, shape) * 2.0 - 1).to(device)

    torch.manual_seed(0)
    exact = Conv1D(*sizes[::-1]) if is_conv1d else nn.Linear(*sizes)
    for parameter in exact.parameters():
        parameter.data = signs(*parameter.shape)
    layer, x, dy = (
        converted(exact, recipe, **target_for(recipe, device)),
        signs(*lead, sizes[0]),
        signs(*lead, sizes[1]),
    )
    for ours, theirs in zip(forward_backward(layer, x, dy), forward_backward(exact, x, dy), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-2)


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([layer(x) for layer in self], dim=-1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_matches_its_reference(device, recipe, compiled):
    """The reference casts in plain torch and multiplies in float32. No size is a multiple of 512."""
    exact = Branches([nn.Linear(384, 640, bias=False), nn.Linear(384, 250), Conv1D(128, 384)]).to(
        device, torch.bfloat16
    )
    target = target_for(recipe, device)
    model, reference = converted(exact, recipe, **target), converted(exact, recipe, **target | {"emulate": True})
    if compiled:
        model.forward = torch.compile(
            model.forward, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
        )
    for tokens in (640, 201, 1, 384) if device == "cuda" else (37,):
        x, dy = (uneven(tokens, size, device=device).bfloat16() for size in (384, 1018))
        with observe_float8() as seen:
            actual = forward_backward(model, x, dy)
        assert len(seen) == 3
        assert min(map(sqnr, actual, forward_backward(reference, x, dy))) > 45
        assert tokens == 1 or min(map(sqnr, actual, forward_backward(exact, x, dy))) > 20


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "graphs"), [("rowwise-forward", 2), ("blockwise", 3)])
def test_a_new_length_every_batch_compiles_a_bounded_number_of_times(device, recipe, graphs):
    """The compiler always sets a size of 1 apart, and so a single block of tokens."""
    exact = nn.Sequential(nn.Linear(40, 250), nn.GELU(), nn.Linear(250, 128, bias=False)).to(device)
    model, counter = converted(exact, recipe, **target_for(recipe, device)), CompileCounterWithBackend("inductor")
    model.forward = torch.compile(model.forward, backend=counter, fullgraph=True)
    for length in (15, 16, 17, 128, 129, 256, 7, 300, 512, 700):
        x, dy = (torch.randn(length, size, device=device) for size in (40, 128))
        assert min(map(sqnr, forward_backward(model, x, dy), forward_backward(exact, x, dy))) > 19
    assert counter.frame_count == graphs


@pytest.mark.parametrize("recipe", FINER)
def test_extreme_values(device, recipe):
    exact = nn.Linear(48, 40, bias=False, device=device)
    x, dy = torch.randn(33, 48, device=device), torch.randn(33, 40, device=device)

    def results(x, dy):
        return forward_backward(converted(exact, recipe, **target_for(recipe, device)), x, dy)

    assert not any(result.any() for result in results(0 * x, 0 * dy))
    for size in (1e-25, 1e30):
        for inputs in ((size * x, dy), (x, size * dy)):
            assert min(map(sqnr, results(*inputs), forward_backward(exact, *inputs))) > 22
    for bad in (math.inf, math.nan):
        for tensor in (x, dy, exact.weight.data):
            kept, tensor[3, 5] = tensor[3, 5].item(), bad
            for ours, theirs in zip(results(x, dy), forward_backward(exact, x, dy), strict=True):
                assert not (ours.isfinite() & ~theirs.isfinite()).any()
            tensor[3, 5] = kept


@pytest.mark.parametrize("recipe", FINER)
def test_other_dtypes_autocast_meta_and_frozen_weights(device, recipe):
    exact = nn.Sequential(nn.Linear(40, 32), nn.ReLU(inplace=True))
    model = converted(exact.to(device), recipe, **target_for(recipe, device))
    x = torch.randn(15, 40, device=device)
    assert forward_backward(copy.deepcopy(model).to("meta"), x.to("meta"))[0].shape == (15, 32)
    with torch.autocast(device, torch.bfloat16):
        assert [x.dtype for x in forward_backward(model, x)] == [torch.bfloat16, *[torch.float32] * 3]
    for dtype in (torch.float16, torch.float64):
        ours, theirs = (forward_backward(each[0].to(dtype), x.to(dtype)) for each in (model, exact))
        assert {result.dtype for result in ours} == {dtype} and min(map(sqnr, ours, theirs)) > 20
    _, grad_input, grad_weight, _ = forward_backward(model[0].requires_grad_(False), x.double())
    assert grad_weight is None and sqnr(grad_input, theirs[1]) > 20


@pytest.mark.parametrize("recipe", ["rowwise-forward", "rowwise", "blockwise", "mxfp8"])
def test_finer_scales_keep_a_small_token_beside_a_huge_one(device, recipe):
    exact, x = nn.Linear(64, 48, bias=False, device=device), torch.randn(16, 64, device=device)
    x[0] *= 1e7
    fine, coarse = (converted(exact, name, **target_for(name, device)) for name in (recipe, "tensorwise"))
    assert sqnr(fine(x)[1:], F.linear(x, exact.weight)[1:]) > 25 > 3 > sqnr(coarse(x)[1:], exact(x)[1:])
