"""Compares the fused units' kernels with their references. Sums and exponentials can differ in the last bit."""

import functools
import math

import pytest
import torch

from fp8cli.kernels.cast import stacked, stacked_triton
from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.fused import activation, activation_triton, norm, norm_triton, rotary, rotary_triton
from fp8cli.kernels.fused.activation import Activation
from fp8cli.kernels.fused.normalizing import Norm
from fp8cli.kernels.fused.rotary import Rotation
from fp8cli.kernels.loss import cross_entropy, cross_entropy_triton, moments, moments_triton
from fp8cli.kernels.loss.cross_entropy import LogitTransform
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


def assert_nearly_same(actual, expected, floor=0.0):
    """Assert closeness. Below 32 bits, one element in a hundred may round to the neighbouring value."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    info, actual, expected = torch.finfo(actual.dtype), actual.float(), expected.float()
    atol = (1e-5 * (info.bits > 8) + floor) * expected.abs().max().item() + info.tiny * info.eps
    torch.testing.assert_close(actual, expected, rtol=max(info.eps, 1e-5), atol=atol)
    assert (
        info.bits == 32 or ((actual - expected).abs() > floor * expected.abs().max()).sum() <= 1 + actual.numel() / 100
    )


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


@pytest.mark.launches("gradients_kernel")
@pytest.mark.parametrize("trains", [True, False])
@on_devices(
    "rows, widths",
    cuda=[(21, (16,)), (300, (96, 32, 32)), (1040, (4096, 1024, 1024))],
    cpu=[(3, (16,)), (5, (144, 16, 32))],
)
def test_gradients_side_by_side(device, rows, widths, trains):
    parts = [random(device, rows, width) for width in widths]
    amaxes = [None, *(part.abs().amax().float() for part in parts[1:])]

    def run(kernels, _amax):
        return kernels.cast_gradients(parts, amaxes, float8("e5m2", device), trains, not trains)

    for _ in repeats(device):
        compare(device, run, stacked_triton, stacked, assert_same_bits)


def random_norm(device, kind, width, dtype=torch.bfloat16):
    weight, bias = (random(device, width, dtype=dtype) for _ in range(2))
    return {
        "rms": Norm(weight, None, 1e-2),
        "one plus weight": Norm(weight, None, 1e-2, offset=1.0),
        "no weight": Norm(None, None, 1e-2),
        "layer norm": Norm(weight, bias, 1e-2, is_centered=True),
    }[kind]


@pytest.mark.launches("norm_kernel", "norm_add_kernel", "norm_backward_kernel")
@on_devices("shape", cuda=[*SHAPES, (700, 5120)], cpu=SMALL_SHAPES)
@pytest.mark.parametrize(
    ("kind", "by_row", "dtype"),
    [
        ("rms", True, torch.bfloat16),
        ("one plus weight", False, torch.float32),
        ("no weight", True, torch.float32),
        ("layer norm", True, torch.bfloat16),
    ],
)
def test_norm(device, shape, kind, by_row, dtype):
    x, stream, gradient = (
        random(device, *shape, dtype=dtype),
        random(device, *shape, dtype=dtype),
        random(device, *shape),
    )
    parameters, e4m3 = random_norm(device, kind, shape[1], dtype), float8("e4m3", device)
    for residual, multiplier in ((None, 1.0), (stream, 0.3)):
        amax = zero(device)
        *_, statistics = norm.norm_cast(x, parameters, RowCast(e4m3, by_row, amax))

        def cast(kernels, amax):
            return kernels.norm_cast(x, parameters, RowCast(e4m3, by_row, amax))

        def add_and_backward(kernels, amax, residual=residual, multiplier=multiplier, statistics=statistics):
            gradients = kernels.norm_backward(gradient, residual, x, statistics, parameters, amax, True, multiplier)
            return kernels.norm_add(x, parameters, residual, multiplier), gradients

        compare(device, cast, norm_triton, norm)
        compare(device, add_and_backward, norm_triton, norm)
    arguments = ([x], e4m3, amax, (statistics, parameters))
    same = assert_same_bits if parameters.bias is None else assert_nearly_same  # A GPU adds the bias in an FMA.
    compare(device, lambda kernels, _: kernels.cast_transposed(*arguments), stacked_triton, stacked, same)


@pytest.mark.launches("activation_kernel", "bound_kernel", "activation_backward_kernel")
@on_devices("shape", cuda=SHAPES, cpu=[(1, 16), (34, 272)])
@pytest.mark.parametrize(
    ("kind", "trains"),
    [
        (Activation("silu", True), True),
        (Activation("silu", True), False),
        (Activation("gelu_tanh", True), True),
        (Activation("gelu", False), True),
    ],
)
def test_activation(device, shape, kind, trains):
    x, gradient = random(device, shape[0], (1 + kind.is_gated) * shape[1]), random(device, *shape)
    x[0, :2] = torch.tensor([-200, 20])

    def forward(kernels, amax):
        return kernels.activate_cast(x, kind, RowCast(float8("e4m3", device), trains, amax))

    def backward(kernels, bound):
        return kernels.activate_backward(gradient, x, kind, max_gain, bound, *wanted)

    compare(device, forward, activation_triton, activation)
    amax = zero(device)
    *_, max_gain = forward(activation, amax)
    wanted = (float8("e5m2", device), trains, not trains, (float8("e4m3", device), amax) if trains else None)
    floor = 0.0 if kind.function == "silu" else 1e-6  # In its tail, GELU takes 1 - 1 in float32, times a large gate.
    for _ in repeats(device):
        compare(device, backward, activation_triton, activation, functools.partial(assert_nearly_same, floor=floor))


@pytest.mark.parametrize("function", activation.FUNCTIONS)
@pytest.mark.parametrize("device", ["cpu"])
def test_no_activation_is_steeper_than_the_bound(device, function):
    x = torch.linspace(-8, 8, 4001, requires_grad=True)
    (slope,) = torch.autograd.grad(activation.FUNCTIONS[function](x).sum(), x)
    assert 1.09 < slope.abs().max() <= activation.MAX_SLOPE


@pytest.mark.parametrize("transform", [LogitTransform(1 / 16), LogitTransform(0.7, 3.0)])
def test_scaled_and_capped_logits(device, transform):
    logits = random(device, *((300, 5003) if device == "cuda" else (3, 37)))
    labels = torch.randint(37, logits.shape[:1], device=device)

    def run(kernels, _amax):
        slope_sums = logits.new_empty(cross_entropy.blocks_shape(logits), dtype=torch.float32)
        denominators = cross_entropy.log_denominator(*kernels.block_sums(logits, transform, slope_sums))
        gradient = logits.new_empty((len(logits), -(-logits.shape[1] // 16) * 16))
        kernels.write_gradient(logits, denominators, labels, gradient, None, transform)
        return denominators, gradient, slope_sums

    compare(device, run, cross_entropy_triton, cross_entropy)
    logits[1, 5] = math.inf
    for kernels in (cross_entropy_triton, cross_entropy):
        assert run(kernels, None)[0].isfinite().tolist() == [row != 1 for row in range(len(logits))]


@pytest.mark.launches("row_sums_kernel")
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.7, 3.0)])
@on_devices("shape", cuda=[(1, 1), (300, 5003), (64, 128256)], cpu=[(3, 37), (2, 4100)])
def test_row_sums(device, shape, transform):
    logits = random(device, shape[0], shape[1] + 24)[:, : shape[1]]
    denominators = transform(logits).logsumexp(1)
    actual, expected = (x.row_sums(logits, denominators, transform) for x in (moments_triton, moments))
    torch.testing.assert_close(actual[:, :2], expected[:, :2], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(actual[:, 2] / shape[1], expected[:, 2] / shape[1], rtol=1e-4, atol=1e-5)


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
@pytest.mark.parametrize(
    ("heads", "size", "rotated", "is_interleaved", "kind", "spans_heads"),
    [
        (4, 16, 16, False, None, False),
        (12, 128, 128, False, "rms", False),
        (9, 80, 80, False, "rms", True),
        (3, 256, 64, False, "one plus weight", False),
        (5, 48, 24, True, None, False),
        (2, 512, 512, True, "no weight", False),
    ],
)
def test_rotary(device, heads, size, rotated, is_interleaved, kind, spans_heads):
    tokens = 42 if device == "cuda" else 4
    x, gradient = random(device, tokens, heads + 1, 2 * size)[:, 1:, :size], random(device, tokens, heads, size)
    parameters = kind and random_norm(device, kind, size * (heads if spans_heads else 1))
    for positions in (tokens, tokens // 2):
        tables = (random(device, positions, rotated) for _ in range(2))
        rotation = Rotation(*tables, is_interleaved, spans_heads)

        def run(kernels, amax, rotation=rotation):
            backward = kernels.rotate_backward(gradient, kind and x, rotation, parameters, amax)
            return kernels.rotate(x, rotation, parameters), backward

        compare(device, run, rotary_triton, rotary)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_value_that_is_not_finite_makes_the_scale_nan(device, bad):
    clean, x = random(device, 21, 96), random(device, 21, 96)
    x[5, 7] = bad
    for cast in (
        lambda row_cast: stacked_triton.cast_straight([x], row_cast),
        lambda row_cast: norm_triton.norm_cast(x, Norm(clean[0], None, 1e-2), row_cast)[0],
        lambda row_cast: activation_triton.activate_cast(torch.cat([x, clean], 1), Activation("silu", True), row_cast)[
            0
        ],
    ):
        amax = zero(device)
        assert cast(RowCast(float8("e4m3", device), True, amax))[1].isnan().flatten().tolist() == [
            i == 5 for i in range(21)
        ]
        assert stacked_triton.cast_transposed([x], float8("e4m3", device), amax)[1].isnan()
    arguments = (
        x,
        random(device, 21, 192),
        Activation("silu", True),
        torch.ones(21, device=device),
        zero(device),
        float8("e5m2", device),
        True,
        False,
        None,
    )
    assert activation_triton.activate_backward(*arguments)[0].straight[1].isnan()
