"""Compares the experts' kernels with their references: the casts and sums bit for bit."""

import math

import pytest
import torch

from fp8cli.float8.experts.routing import route
from fp8cli.hardware.target import detect_gpu
from fp8cli.kernels.layouts import Layouts
from fp8cli.kernels.moe import gating, gating_triton, gemm, gemm_triton, grouped, grouped_triton, stacks, stacks_triton
from fp8cli.model.activations import Gate
from tests.kernels.cases import assert_same_bits, float8, on_devices, poison_free_memory, repeats
from tests.kernels.test_fused_kernels import assert_nearly_same, flatten
from tests.support import sqnr

pytestmark = pytest.mark.usefixtures("interpreter_on_cpu")

EXPERTS = 6


def groups_of(device, tokens, top_k=2):
    """Route tokens at random, so that the first expert gets the most and the last gets none."""
    scores = torch.rand(tokens, EXPERTS, device=device) + torch.tensor([0.7, 0, 0, 0, 0, -9], device=device)
    return route(scores.topk(top_k).indices, EXPERTS)


def uneven(device, *shape, dtype=torch.bfloat16):
    """Return random values whose rows and columns all differ in magnitude."""
    sizes = (torch.rand(size, device=device).mul(-6).exp() for size in ((*shape[:-1], 1), shape[-1:]))
    return (torch.randn(shape, device=device) * math.prod(sizes)).to(dtype)


@pytest.mark.launches("grouped_amax_kernel", "grouped_cast_kernel")
@pytest.mark.parametrize("layouts", [Layouts(True, True), Layouts(True, False), Layouts(False, True)], ids=str)
@on_devices(
    "rows, cols, dtype", cuda=[(1000, 768, torch.bfloat16), (139, 50, torch.float32)], cpu=[(139, 70, torch.bfloat16)]
)
@pytest.mark.parametrize("source", ["tokens", "rows", "stack"])
def test_casts(device, source, rows, cols, dtype, layouts):
    groups = groups_of(device, rows)
    shape = {"tokens": (rows,), "rows": groups.tokens.shape, "stack": (EXPERTS, rows)}[source]
    for _ in repeats(device):
        x = uneven(device, *shape, cols, dtype=dtype)
        if source == "rows":
            x[groups.tokens < 0] = math.nan
        poison_free_memory(device)
        arguments = (x, groups, source == "tokens", float8("e4m3", device), layouts)
        for actual, expected in zip(grouped_triton.cast(*arguments), grouped.cast(*arguments), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.launches("summed_kernel")
@pytest.mark.parametrize(("cols", "top_k", "dtype"), [(2880, 4, torch.bfloat16), (50, 1, torch.float32)])
def test_sums(device, cols, top_k, dtype):
    groups = groups_of(device, 333 if device == "cuda" else 7, top_k)
    arguments = (uneven(device, len(groups.tokens), cols + 14), groups.slots, cols, dtype)
    poison_free_memory(device)
    assert_same_bits(grouped_triton.summed(*arguments), grouped.summed(*arguments))


def by_row(device, *shape):
    return gating.cast_by_row(uneven(device, *shape).flatten(0, -2), float8("e4m3", device))


def needs_hopper(device):
    if device == "cuda" and detect_gpu().arch.name != "sm90":
        pytest.skip("the fused experts' GEMMs are for Hopper")


@pytest.mark.launches("by_row_kernel", "gathered_transposed_kernel")
@on_devices("rows, cols", cuda=[(1001, 768), (333, 2880), (9, 14336)], cpu=[(9, 272)])
def test_casts_of_fused_experts(device, rows, cols):
    groups, x = groups_of(device, rows), uneven(device, rows, cols)
    for _ in repeats(device):
        poison_free_memory(device)
        actual, expected = (kernels.cast_by_row(x, float8("e4m3", device)) for kernels in (gating_triton, gating))
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        arguments = (x, groups, float8("e5m2", device), gating.amax_of_rows(expected))
        for pair in zip(*(kernels.gathered_transposed(*arguments) for kernels in (gating_triton, gating)), strict=True):
            assert_same_bits(*pair)


def awkward_stack(device, rows, cols):
    """Return experts that are plain, have an outlier, have zeros where they are sampled, and are all zeros."""
    stack = torch.randn(4, rows, cols, device=device).bfloat16()
    stack[1, -1, -1], stack[2, :: stacks.SAMPLE_STRIDE], stack[3] = -1000, 0, 0
    return stack


@pytest.mark.launches("stack_cast_kernel")
@on_devices("rows, cols", cuda=[(1536, 2048), (2880, 2880), (16, 16)], cpu=[(144, 80)])
@pytest.mark.parametrize("layouts", [Layouts(True, True), Layouts(True, False), Layouts(False, True)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_casts_of_stacks(device, rows, cols, layouts, dtype):
    stack, e4m3 = awkward_stack(device, rows, cols).to(dtype), float8("e4m3", device)
    stack = torch.cat([stack, stack[:2]])
    stack[4, 1, 1], stack[5, 0, 0] = math.nan, math.inf
    expected = stacks.cast(stack, e4m3, layouts)
    assert expected.scales.isnan().tolist() == [False] * 4 + [True] * 2
    for _ in repeats(device):
        poison_free_memory(device)
        actual = stacks_triton.cast(stack, e4m3, layouts)
        for pair in zip(flatten(actual[:2]), flatten(expected[:2]), strict=True):
            assert_same_bits(*pair)
        torch.testing.assert_close(actual.scales, expected.scales, rtol=0, atol=0, equal_nan=True)
    if layouts.straight:
        assert_same_bits(stacks_triton.transposed(expected.straight), stacks.transposed(expected.straight))


@pytest.mark.parametrize("device", ["cpu"])
def test_an_estimated_amax_clips_nothing_and_keeps_the_precision_of_a_measured_one(device):
    stack = awkward_stack(device, 256, 256)
    data, _, scales = stacks.cast(stack, float8("e4m3", device), Layouts(True, False))
    values = data.float() * scales[:, None, None]
    assert values[1, -1, -1] == pytest.approx(-1000) and not values[3].any()
    for actual, expected in zip(values[:3, :-1], stack[:3, :-1], strict=True):
        assert sqnr(actual, expected) > 31  # e4m3 rounds at 31.5 dB.


@pytest.mark.launches("rows_gemm_kernel")
@on_devices("tokens, cols, inner", cuda=[(3000, 1536, 2048), (700, 2880, 2880), (1, 16, 16)], cpu=[(140, 272, 144)])
@pytest.mark.parametrize("gathers", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
def test_rows_gemm(device, tokens, cols, inner, gathers, has_bias):
    needs_hopper(device)
    groups = groups_of(device, tokens)
    x = by_row(device, tokens if gathers else len(groups.tokens), inner)
    weights = uneven(device, EXPERTS, cols * inner).view(EXPERTS, cols, inner)
    stack = stacks.cast(weights, float8("e4m3", device), Layouts(True, False))[::2]
    bias = uneven(device, EXPERTS, cols) / 99 if has_bias else None
    poison_free_memory(device)
    actual, expected = (
        kernels.rows_gemm(x, stack, groups, gathers, bias)[groups.tokens >= 0] for kernels in (gemm_triton, gemm)
    )
    assert sqnr(actual, expected) > 44


@pytest.mark.launches("weights_gemm_kernel")
@on_devices("tokens, rows, cols", cuda=[(3000, 1536, 2048), (700, 2880, 2880), (1, 16, 16)], cpu=[(140, 144, 528)])
@pytest.mark.parametrize("is_fast", [True, False])
def test_weights_gemm(device, tokens, rows, cols, is_fast):
    needs_hopper(device)
    groups, kinds = groups_of(device, tokens), ((rows, "e5m2"), (cols, "e4m3"))
    values = [(uneven(device, tokens, size), float8(role, device)) for size, role in kinds]
    a, b = (gating.gathered_transposed(x, groups, dtype, x.abs().amax()) for x, dtype in values)
    poison_free_memory(device)
    actual, norm = gemm_triton.weights_gemm(a, b, groups, is_fast, wants_norm=True)
    assert sqnr(actual, gemm.weights_gemm(a, b, groups)[0]) > 44 and not actual[-1].any()
    assert norm.item() == pytest.approx(actual.double().norm().item(), rel=1e-3)
    assert_same_bits(gemm_triton.weights_gemm(a, b, groups, is_fast)[0], actual)


@pytest.mark.launches("gate_kernel", "gate_bounds_kernel", "gate_backward_kernel")
@on_devices("tokens, cols", cuda=[(1000, 768), (300, 2880)], cpu=[(9, 144)])
@pytest.mark.parametrize(
    ("gate", "trains"), [(Gate(), True), (Gate("gelu_tanh"), False), (Gate("silu", True, 1.0, 1.702, 2.0), True)]
)
def test_gate(device, tokens, cols, gate, trains):
    groups = route(torch.randint(2, (tokens, 1), device=device), 2)
    rows, is_unused, e4m3 = len(groups.tokens), groups.tokens[:, None] < 0, float8("e4m3", device)
    wide = torch.randn(rows, 2 * cols, device=device).mul(2).bfloat16().masked_fill(is_unused, math.nan)
    gradient = uneven(device, rows, cols).masked_fill(is_unused, math.nan)
    weights = torch.randn(rows, device=device).masked_fill(is_unused[:, 0], 0)
    hidden, max_gain = gating.gate_cast(wide, weights, groups, gate, e4m3)
    transposed = (float8("e5m2", device), gating.amax_of_rows(hidden)) if trains else None

    def run(kernels):
        poison_free_memory(device)
        backward = kernels.gate_backward(gradient, wide, weights, groups, gate, max_gain, e4m3, transposed)
        return flatten([kernels.gate_cast(wide, weights, groups, gate, e4m3), backward])

    expected = run(gating)
    for _ in repeats(device):
        for pair in zip(run(gating_triton), expected, strict=True):
            assert_nearly_same(*pair, floor=1e-6)
    exact = wide.float().nan_to_num().requires_grad_()
    (gate(exact) * weights[:, None]).backward(gradient.float().nan_to_num())
    assert sqnr(expected[3].float() * expected[4], exact.grad) > 28  # e4m3 rounds at about 31 dB.
