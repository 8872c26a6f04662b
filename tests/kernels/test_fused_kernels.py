"""Compares the fused block's kernels with their references. Sums and exponentials can differ in the last bit."""

import math

import pytest
import torch

from fp8cli.kernels.cast import stacked, stacked_triton
from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.fused import (
    norm,
    norm_triton,
    rotary,
    rotary_triton,
    swiglu,
    swiglu_triton,
)
from fp8cli.kernels.fused.rotary import Heads, Rotation
from fp8cli.kernels.moe import weighted_swiglu, weighted_swiglu_triton
from tests.kernels.cases import assert_same_bits, float8, on_devices, poison_free_memory, repeats

pytestmark = pytest.mark.usefixtures("interpreter_on_cpu")

SHAPES = [(1, 16), (21, 96), (300, 1536), (1040, 8960)]
SMALL_SHAPES = [(1, 16), (5, 272)]  # A row of 272 takes two chunks.


def random(device, *shape, dtype=torch.bfloat16):
    """Return random rows of different magnitudes, so that no row can pass with another's scale."""
    sizes = torch.rand(shape[0], *[1] * (len(shape) - 1), device=device).mul(-3).exp()
    return (torch.randn(shape, device=device) * sizes * 4).to(dtype)


def zero(device):
    return torch.zeros((), device=device)


def flatten(results):
    if isinstance(results, tuple | list):
        return [tensor for part in results for tensor in flatten(part)]
    return [] if results is None else [results]


def assert_nearly_same(actual, expected):
    """Assert closeness. Below 32 bits, one element in a hundred may round to the neighbouring value."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    info, actual, expected = torch.finfo(actual.dtype), actual.float(), expected.float()
    atol = 1e-5 * expected.abs().max().item() * (info.bits > 8) + info.tiny * info.eps
    torch.testing.assert_close(actual, expected, rtol=max(info.eps, 1e-5), atol=atol)
    assert info.bits == 32 or (actual != expected).sum() <= 1 + actual.numel() / 100


def compare(device, run, kernel, reference, same=assert_nearly_same):
    """Call `run(module, amax)` with the kernel module and the reference module, and compare results and amaxes."""
    amaxes = zero(device), zero(device)
    poison_free_memory(device)
    for pair in zip(
        flatten([run(kernel, amaxes[0]), amaxes[0]]), flatten([run(reference, amaxes[1]), amaxes[1]]), strict=True
    ):
        same(*pair)


@pytest.mark.launches("straight_kernel", "transposed_kernel")
@pytest.mark.parametrize("by_row", [True, False])
@on_devices(
    "heights, width",
    cuda=[((21,), 16), ((64, 32, 32), 96), ((1536, 272), 1536), ((4096,), 14336)],
    cpu=[((3,), 272), ((16, 32, 5), 80)],
)
def test_stacked_casts(device, heights, width, by_row):
    parts = [random(device, height, width) for height in heights]

    def run(kernels, amax):
        straight = kernels.cast_straight(parts, RowCast(float8("e4m3", device), by_row, amax))
        return straight, kernels.cast_transposed(parts, float8("e4m3", device), amax)

    for _ in repeats(device):
        compare(device, run, stacked_triton, stacked, assert_same_bits)


def test_transposing_float8_changes_no_value(device):
    dtype = float8("e4m3", device)
    data, limit = random(device, 272, 1040).to(dtype), zero(device) + torch.finfo(dtype).max
    assert_same_bits(stacked_triton.cast_transposed([data], dtype, limit)[0], data.t())


@pytest.mark.launches("norm_kernel", "norm_backward_kernel")
@on_devices("shape", cuda=SHAPES, cpu=SMALL_SHAPES)
@pytest.mark.parametrize(("by_row", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_norm(device, shape, by_row, dtype):
    x, residual, weight = (
        random(device, *shape, dtype=dtype),
        random(device, *shape, dtype=dtype),
        random(device, shape[1], dtype=dtype),
    )
    branch, gradient = random(device, *shape), random(device, *shape)
    for added, plain in ((None, None), (branch, torch.bfloat16)):

        def forward(kernels, amax, added=added, plain=plain):
            return kernels.norm_cast(x, added, weight, 1e-2, RowCast(float8("e4m3", device), by_row, amax, plain))

        compare(device, forward, norm_triton, norm)
    amax = zero(device)
    *_, total, inverse_rms = forward(norm, amax)
    arguments = ([total], float8("e4m3", device), amax, (inverse_rms, weight))
    compare(device, lambda kernels, _: kernels.cast_transposed(*arguments), stacked_triton, stacked, assert_same_bits)
    inputs = (gradient, residual, total, inverse_rms, weight)
    compare(device, lambda kernels, amax: kernels.norm_backward(*inputs, amax, True), norm_triton, norm)


@pytest.mark.launches("swiglu_kernel", "bound_kernel", "swiglu_backward_kernel")
@on_devices("shape", cuda=SHAPES, cpu=[*SMALL_SHAPES, (34, 144)])
@pytest.mark.parametrize("trains", [True, False])
def test_swiglu(device, shape, trains):
    gate_up, gradient = random(device, shape[0], 2 * shape[1]), random(device, *shape)
    gate_up[0, :2] = torch.tensor([-200, 20])

    def forward(kernels, amax):
        return kernels.swiglu_cast(
            gate_up, RowCast(float8("e4m3", device), trains, amax, None if trains else torch.bfloat16)
        )

    compare(device, forward, swiglu_triton, swiglu)
    amax = zero(device)
    *_, max_gain = forward(swiglu, amax)
    wanted = (float8("e5m2", device), trains, not trains, (float8("e4m3", device), amax) if trains else None)
    for _ in repeats(device):
        compare(
            device,
            lambda x, bound: x.swiglu_backward(gradient, gate_up, max_gain, bound, *wanted),
            swiglu_triton,
            swiglu,
        )


@pytest.mark.launches("weighted_swiglu_kernel", "weighted_swiglu_backward_kernel")
@on_devices("shape", cuda=[*SHAPES, (130, 139)], cpu=[(1, 16), (3, 1039)])
def test_weighted_swiglu(device, shape):
    gate_up, gradient, weights = (
        random(device, shape[0], 2 * shape[1]),
        random(device, *shape),
        torch.rand(shape[0], device=device),
    )

    def run(kernels, _amax):
        return kernels.forward(gate_up, weights), kernels.backward(gradient, gate_up, weights)

    compare(device, run, weighted_swiglu_triton, weighted_swiglu)


@pytest.mark.launches("rotary_kernel", "rotary_backward_kernel")
@pytest.mark.parametrize("heads", [Heads(4, 2, 16, 0.1), Heads(12, 2, 128, 0.1), Heads(9, 3, 80, 0.1)])
@pytest.mark.parametrize("has_norms", [False, True])
def test_rotary(device, heads, has_norms):
    counts, tokens = (heads.queries, heads.keys, heads.keys), 42 if device == "cuda" else 4
    qkv, gradients = (
        random(device, tokens, sum(counts) * heads.size),
        [random(device, tokens, count, heads.size) for count in counts],
    )
    norms = [random(device, heads.size) if has_norms else None for _ in range(2)]
    for positions in (tokens, tokens // 2):
        rotation = Rotation(random(device, positions, heads.size), random(device, positions, heads.size), *norms)

        def run(kernels, amax, rotation=rotation):
            backward = kernels.rotate_backward(gradients, qkv if has_norms else None, rotation, heads, amax)
            return kernels.rotate(qkv, rotation, heads), backward

        compare(device, run, rotary_triton, rotary)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_value_that_is_not_finite_makes_the_scale_nan(device, bad):
    clean, x = random(device, 21, 96), random(device, 21, 96)
    x[5, 7] = bad
    for cast in (
        lambda row_cast: stacked_triton.cast_straight([x], row_cast),
        lambda row_cast: norm_triton.norm_cast(x, None, clean[0], 1e-2, row_cast).operand,
        lambda row_cast: swiglu_triton.swiglu_cast(torch.cat([x, clean], 1), row_cast)[0],
    ):
        amax = zero(device)
        assert cast(RowCast(float8("e4m3", device), True, amax))[1].isnan().flatten().tolist() == [
            i == 5 for i in range(21)
        ]
        assert stacked_triton.cast_transposed([x], float8("e4m3", device), amax)[1].isnan()
    arguments = (
        x,
        random(device, 21, 192),
        torch.ones(21, device=device),
        zero(device),
        float8("e5m2", device),
        True,
        False,
        None,
    )
    assert swiglu_triton.swiglu_backward(*arguments)[0].straight[1].isnan()
