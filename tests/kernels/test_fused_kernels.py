"""The fused block's Triton kernels against their twins. Sums and exponentials keep some from agreeing bit for bit."""

import math

import pytest
import torch

from fp8cli.kernels.cast import stacked
from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.fused import norm, rotary, swiglu
from fp8cli.kernels.fused.rotary import Heads, Rotation
from fp8cli.kernels.moe import weighted_swiglu
from tests.kernels.cases import assert_same_bits, float8, poison_free_memory

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")

from fp8cli.kernels.cast import stacked_triton  # noqa: E402
from fp8cli.kernels.fused import (  # noqa: E402
    norm_triton,
    rotary_triton,
    swiglu_triton,
)
from fp8cli.kernels.moe import weighted_swiglu_triton  # noqa: E402

SHAPES = [(1, 16), (21, 96), (300, 1536), (1040, 8960)]


def random(*shape, dtype=torch.bfloat16):
    """Rows differ in size, so that none can pass with another's scale."""
    sizes = torch.rand(shape[0], *[1] * (len(shape) - 1), device="cuda").mul(-3).exp()
    return (torch.randn(shape, device="cuda") * sizes * 4).to(dtype)


def zero():
    return torch.zeros((), device="cuda")


def flat(results):
    if isinstance(results, tuple | list):
        return [tensor for part in results for tensor in flat(part)]
    return [] if results is None else [results]


def assert_nearly_same(actual, expected):
    """Narrow floats may round the other way, in one place of a hundred."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    kind, actual, expected = torch.finfo(actual.dtype), actual.float(), expected.float()
    cancelled = 1e-5 * expected.abs().max().item() * (kind.bits > 8) + kind.tiny * kind.eps
    torch.testing.assert_close(actual, expected, rtol=max(kind.eps, 1e-5), atol=cancelled)
    assert kind.bits == 32 or (actual != expected).sum() <= 1 + actual.numel() / 100


def compare(run, kernel, reference, same=assert_nearly_same):
    """`run` takes a module and a maximum."""
    amaxes = zero(), zero()
    poison_free_memory()
    for pair in zip(
        flat([run(kernel, amaxes[0]), amaxes[0]]), flat([run(reference, amaxes[1]), amaxes[1]]), strict=True
    ):
        same(*pair)


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize(("heights", "width"), [((21,), 16), ((64, 32, 32), 96), ((1536, 272), 1536), ((4096,), 14336)])
def test_stacked_casts(heights, width, by_row):
    parts = [random(height, width) for height in heights]

    def run(kernels, amax):
        straight = kernels.cast_straight(parts, RowCast(float8("e4m3"), by_row, amax))
        return straight, kernels.cast_transposed(parts, float8("e4m3"), amax)

    for _ in range(3):
        compare(run, stacked_triton, stacked, assert_same_bits)


def test_transposing_float8_changes_no_value():
    dtype = float8("e4m3")
    data, limit = random(272, 1040).to(dtype), zero() + torch.finfo(dtype).max
    assert_same_bits(stacked_triton.cast_transposed([data], dtype, limit)[0], data.t())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("by_row", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_norm(shape, by_row, dtype):
    x, residual, weight = random(*shape, dtype=dtype), random(*shape, dtype=dtype), random(shape[1], dtype=dtype)
    branch, gradient = random(*shape), random(*shape)
    for added, plain in ((None, None), (branch, torch.bfloat16)):

        def forward(kernels, amax, added=added, plain=plain):
            return kernels.norm_cast(x, added, weight, 1e-2, RowCast(float8("e4m3"), by_row, amax, plain))

        compare(forward, norm_triton, norm)
    amax = zero()
    *_, total, inverse_rms = forward(norm, amax)
    again = ([total], float8("e4m3"), amax, (inverse_rms, weight))
    compare(lambda kernels, _: kernels.cast_transposed(*again), stacked_triton, stacked, assert_same_bits)
    inputs = (gradient, residual, total, inverse_rms, weight)
    compare(lambda kernels, amax: kernels.norm_backward(*inputs, amax, True), norm_triton, norm)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("trains", [True, False])
def test_swiglu(shape, trains):
    gate_up, gradient = random(shape[0], 2 * shape[1]), random(*shape)
    gate_up[0, :2] = torch.tensor([-200, 20])

    def forward(kernels, amax):
        return kernels.swiglu_cast(gate_up, RowCast(float8("e4m3"), trains, amax, None if trains else torch.bfloat16))

    compare(forward, swiglu_triton, swiglu)
    amax = zero()
    *_, reach = forward(swiglu, amax)
    wanted = (float8("e5m2"), trains, not trains, (float8("e4m3"), amax) if trains else None)
    for _ in range(3):
        compare(lambda x, bound: x.swiglu_backward(gradient, gate_up, reach, bound, *wanted), swiglu_triton, swiglu)


@pytest.mark.parametrize("shape", [*SHAPES, (130, 139)])
def test_weighted_swiglu(shape):
    gate_up, gradient, weights = random(shape[0], 2 * shape[1]), random(*shape), torch.rand(shape[0], device="cuda")

    def run(kernels, _amax):
        return kernels.forward(gate_up, weights), kernels.backward(gradient, gate_up, weights)

    compare(run, weighted_swiglu_triton, weighted_swiglu)


@pytest.mark.parametrize("heads", [Heads(4, 2, 16, 0.1), Heads(12, 2, 128, 0.1), Heads(9, 3, 80, 0.1)])
@pytest.mark.parametrize("has_norms", [False, True])
def test_rotary(heads, has_norms):
    counts, tokens = (heads.queries, heads.keys, heads.keys), 42
    qkv, gradients = random(tokens, sum(counts) * heads.size), [random(tokens, count, heads.size) for count in counts]
    norms = [random(heads.size) if has_norms else None for _ in range(2)]
    for positions in (tokens, tokens // 2):
        rotation = Rotation(random(positions, heads.size), random(positions, heads.size), *norms)

        def run(kernels, amax, rotation=rotation):
            backward = kernels.rotate_backward(gradients, qkv if has_norms else None, rotation, heads, amax)
            return kernels.rotate(qkv, rotation, heads), backward

        compare(run, rotary_triton, rotary)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_what_is_not_finite_shows_in_the_scale(bad):
    clean, x = random(21, 96), random(21, 96)
    x[5, 7] = bad
    for cast in (
        lambda how: stacked_triton.cast_straight([x], how),
        lambda how: norm_triton.norm_cast(x, None, clean[0], 1e-2, how).operand,
        lambda how: swiglu_triton.swiglu_cast(torch.cat([x, clean], 1), how)[0],
    ):
        amax = zero()
        assert cast(RowCast(float8("e4m3"), True, amax))[1].isnan().flatten().tolist() == [i == 5 for i in range(21)]
        assert stacked_triton.cast_transposed([x], float8("e4m3"), amax)[1].isnan()
    arguments = (x, random(21, 192), torch.ones(21, device="cuda"), zero(), float8("e5m2"), True, False, None)
    assert swiglu_triton.swiglu_backward(*arguments)[0].straight[1].isnan()
