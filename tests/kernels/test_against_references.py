"""Compares the cast, loss and optimizer kernels with their references: bit for bit, except the gradient norms."""

import math

import pytest
import torch
import triton
import triton.language as tl

from fp8cli.kernels.cast import fine_grained_triton, tensorwise_triton, transport, transport_triton
from fp8cli.kernels.cast.fine_grained import cast_fine_reference
from fp8cli.kernels.cast.tensorwise import cast_delayed_reference, cast_reference
from fp8cli.kernels.layouts import Layouts, padded
from fp8cli.kernels.loss import cross_entropy, cross_entropy_triton
from fp8cli.kernels.optim import adamw_triton, grad_norm_triton, row_gradients, row_gradients_triton
from fp8cli.kernels.optim.adamw import Update, adamw
from fp8cli.kernels.optim.moments import runs_in
from fp8cli.kernels.tiles_triton import rounded_to_odd
from tests.kernels.cases import (
    BLOCK_SCALED,
    DELAYED,
    ROWWISE,
    assert_same_bits,
    case_name,
    float8,
    on_devices,
    poison_free_memory,
    repeats,
)

pytestmark = pytest.mark.usefixtures("interpreter_on_cpu")

SHAPES = [(1, 1), (33, 1), (1, 33), (15, 32), (17, 250), (127, 129), (128, 128), (1000, 712), (3, 50257), (4096, 4112)]


def wide_ranging(shape, dtype, device):
    return (torch.randn(shape, device=device) * torch.rand(shape, device=device).mul(-12).exp() * 50).to(dtype)


@pytest.mark.launches("amax_kernel", "cast_kernel")
@pytest.mark.parametrize("role", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_cast(device, role, dtype):
    for shape in SHAPES if device == "cuda" else [(33, 1), (130, 141) if dtype == torch.bfloat16 else (17, 100)]:
        for layouts in (
            Layouts(True, True),
            Layouts(True, True, pad_rows=True),
            Layouts(True, False),
            Layouts(False, True),
        ):
            for _ in repeats(device):
                x = wide_ranging(shape, dtype, device)
                poison_free_memory(device)
                actual = tensorwise_triton.cast(x, float8(role, device), layouts)
                for part, expected in zip(actual, cast_reference(x, float8(role, device), layouts), strict=True):
                    assert_same_bits(part, expected)


@pytest.mark.parametrize("role", ["e4m3", "e5m2"])
@pytest.mark.parametrize("factor", [0.0, 1e-38, 1e-30, 1.0, 1e35])
def test_cast_of_extreme_or_strided_values_and_with_too_low_an_amax(device, role, factor):
    base = wide_ranging((300, 200) if device == "cuda" else (20, 100), torch.float32, device) * factor
    for x in (
        base,
        base.t(),
        base[:, 3:150],
        base[:1, :1].expand(40, 24),
        base.bfloat16(),
        base.clamp(-6e4, 6e4).half(),
    ):
        for amax in (None, x.abs().amax().float() / 2):
            actual = tensorwise_triton.cast(x, float8(role, device), Layouts(True, True), amax)
            for part, expected in zip(
                actual, cast_reference(x, float8(role, device), Layouts(True, True), amax), strict=True
            ):
                assert_same_bits(part, expected)


def test_cast_less_a_center(device):
    for shape in SHAPES if device == "cuda" else [(130, 141)]:
        x, layouts = wide_ranging(shape, torch.bfloat16, device) + 3, Layouts(True, True, pad_rows=True)
        arguments, center = (x, float8("e4m3", device), layouts), x.mean(0, dtype=torch.float32)
        poison_free_memory(device)
        actual = tensorwise_triton.cast(*arguments, center=center)
        for part, expected in zip(actual, cast_reference(*arguments, center=center), strict=True):
            assert_same_bits(part, expected)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_cast_of_a_value_that_is_not_finite(device, bad):
    x = wide_ranging((300, 200), torch.bfloat16, device)
    x[271, 133] = bad
    *actual, scale = tensorwise_triton.cast(x, float8("e4m3", device), Layouts(True, True))
    *expected, reference_scale = cast_reference(x, float8("e4m3", device), Layouts(True, True))
    assert scale.isnan() and reference_scale.isnan()
    for part, reference_part in zip(actual, expected, strict=True):
        assert_same_bits(part, reference_part)


def assert_same_cast(actual, expected, layouts):
    """Compare bits, except for which NaN a scale is, and for the unused scale of a layout that was not requested."""
    for index, (part, reference_part) in enumerate(zip(actual, expected, strict=True)):
        if index >= 2 and layouts.granularities != DELAYED and not layouts[index - 2]:
            continue
        if part.dtype == torch.float32:
            part, reference_part = part.nan_to_num(-1.0, math.inf), reference_part.nan_to_num(-1.0, math.inf)
        assert_same_bits(part, reference_part)


def hard_inputs(device):
    """Return inputs that are zero, tiny, huge, strided, float16, or partly not finite."""
    base = wide_ranging((300, 400) if device == "cuda" else (40, 150), torch.float32, device)
    not_finite = base.bfloat16()
    not_finite[-29, 133], not_finite[5, -10], not_finite[len(base) // 2 - 10, 7] = math.inf, math.nan, -math.inf
    return [base * 0, base * 1e-38, base * 1e35, base[:, 3:150], base.t(), base.half(), not_finite]


def check_fine_cast(device, layouts):
    shapes = [(1, 1), (1, 33), (33, 1), (2, 2), (17, 250), (384, 640), (1000, 712), (4096, 4112)]
    shapes = shapes if device == "cuda" else [(33, 1), (141, 260)]
    for x in [wide_ranging(shape, torch.bfloat16, device) for shape in shapes for _ in repeats(device)] + hard_inputs(
        device
    ):
        poison_free_memory(device)
        actual = fine_grained_triton.cast(x, float8("e4m3", device), layouts)
        assert_same_cast(actual, cast_fine_reference(x, float8("e4m3", device), layouts), layouts)


@pytest.mark.launches("row_amax_kernel", "cast_fine_kernel")
@pytest.mark.parametrize("layouts", ROWWISE, ids=case_name)
def test_rowwise_cast(device, layouts):
    check_fine_cast(device, layouts)


@pytest.mark.parametrize("layouts", [x for x in BLOCK_SCALED if "128x128" in x.granularities], ids=case_name)
def test_128x128_cast(device, layouts):
    check_fine_cast(device, layouts)


@pytest.mark.slow
@pytest.mark.launches("cast_strips_kernel")
@pytest.mark.parametrize("layouts", [x for x in BLOCK_SCALED if "128x128" not in x.granularities], ids=case_name)
def test_1x128_and_mx_casts(device, layouts):
    check_fine_cast(device, layouts)


def test_rowwise_cast_by_given_amaxes(device):
    x, layouts = (
        wide_ranging((300, 200), torch.bfloat16, device),
        Layouts(True, True, True, granularities=("row", "tensor")),
    )
    amaxes = (x.abs().amax(1).float() / 2, x.abs().amax().float() / 2)
    actual = fine_grained_triton.cast(x, float8("e5m2", device), layouts, *amaxes)
    assert_same_cast(actual, cast_fine_reference(x, float8("e5m2", device), layouts, *amaxes), layouts)


@pytest.mark.slow
@pytest.mark.launches("amax_kernel", "cast_kernel")
@pytest.mark.parametrize("role", ["e4m3", "e5m2"])
def test_delayed_cast(device, role):
    layouts = Layouts(True, True, granularities=DELAYED)
    shapes = [(1, 1), (4096, 4112)] if device == "cuda" else [(130, 141)]
    for x in [wide_ranging(shape, torch.bfloat16, device) for shape in shapes] + hard_inputs(device):
        for past_amax in (0.0, 3.0, 1e4):
            history = torch.zeros(64, device=device)
            history[37], history[2] = past_amax, past_amax / 2
            poison_free_memory(device)
            actual = tensorwise_triton.cast(x, float8(role, device), layouts, history)
            assert_same_cast(actual, cast_delayed_reference(x, float8(role, device), layouts, history), layouts)


@triton.jit
def through_float16_kernel(x_ptr, out_ptr, ODD: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + index)
    half = (rounded_to_odd(x) if ODD else x).to(tl.float16, fp_downcast_rounding="rtz")
    tl.store(out_ptr + index, half.to(out_ptr.dtype.element_ty))


@pytest.mark.parametrize("role", ["e4m3", "e5m2"])
def test_rounding_to_odd_avoids_sm89s_double_rounding_through_float16(device, role):
    size = 2**22 if device == "cuda" else 2**14
    x = (torch.randn(size, device=device) * torch.rand(size, device=device).mul(-20).exp() * 40).clamp(-240, 240)
    expected, direct, odd = (x.to(float8(role, device)) for _ in range(3))
    through_float16_kernel[(size // 1024,)](x, direct, False)
    through_float16_kernel[(size // 1024,)](x, odd.zero_(), True)
    assert_same_bits(odd, expected)
    assert not torch.equal(direct.float(), expected.float())


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cast_beyond_32_bit_offsets(device):
    rows, cols = 2**17 + 48, 2**14
    x = torch.randn(rows, cols, device=device, dtype=torch.bfloat16)
    x[-1, -1] = 100
    straight, transposed, scale = tensorwise_triton.cast(x, float8("e4m3", device), Layouts(True, True))
    expected = cast_reference(x[-64:], float8("e4m3", device), Layouts(True, True))
    for part, reference_part in zip((straight[-64:], transposed[:, -64:], scale), expected, strict=True):
        assert_same_bits(part, reference_part)


@pytest.mark.slow
@pytest.mark.launches("block_sums_kernel", "gradient_kernel")
@on_devices(
    "shape", cuda=[(1, 1), (15, 257), (130, 4097), (77, 50257), (512, 128256)], cpu=[(1, 1), (15, 257), (130, 40)]
)
@pytest.mark.parametrize("out", ["e5m2", "bf16"])
@pytest.mark.parametrize("logits_dtype", [torch.bfloat16, torch.float32])
def test_cross_entropy(device, shape, out, logits_dtype):
    tokens, vocabulary = shape
    dtype = torch.bfloat16 if out == "bf16" else float8(out, device)
    for std in (1, 6, 40):
        logits = (std * torch.randn(tokens, padded(vocabulary), device=device)).to(logits_dtype)[:, :vocabulary]
        labels = torch.randint(vocabulary, (tokens,), device=device)
        labels[3::5] = cross_entropy.IGNORED
        blocks = cross_entropy_triton.block_sums(logits)
        for part, expected in zip(blocks, cross_entropy.block_sums(logits), strict=True):
            assert_same_bits(part, expected)

        results = []
        for write in (cross_entropy_triton.write_gradient, cross_entropy.write_gradient):
            straight = torch.ones(tokens, padded(vocabulary), device=device).to(dtype)
            wider = torch.ones(padded(vocabulary), padded(tokens) + 32, device=device).to(dtype)
            write(logits, cross_entropy.log_denominator(*blocks), labels, straight, wider[:, 16:-16])
            results.append((straight, wider))
        for part, expected in zip(*results, strict=True):
            assert_same_bits(part, expected)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_block_sums_of_a_logit_that_is_not_finite(device, bad):
    logits = torch.randn(4, 5000, device=device).bfloat16()
    logits[2, 4500] = bad
    blocks = cross_entropy_triton.block_sums(logits)
    for part, expected in zip(blocks, cross_entropy.block_sums(logits), strict=True):
        assert_same_bits(part, expected)
    assert cross_entropy.log_denominator(*blocks).isfinite().tolist() == [True, True, False, True]


@pytest.mark.launches("adamw_kernel")
@on_devices("shape", cuda=[(1,), (250,), (2049,), (712, 897), (4096, 1024)], cpu=[(1,), (47, 53)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("in_8_bits", [False, True])
def test_adamw(device, shape, dtype, in_8_bits):
    moment = torch.zeros(shape, device=device, dtype=torch.uint8 if in_8_bits else dtype)
    start = [torch.randn(shape, device=device).to(dtype), moment, moment]
    start += [torch.zeros(runs_in(moment.numel()), 2, device=device)] * in_8_bits
    kernel, reference = [x.clone() for x in start], [x.clone() for x in start]
    for step, scale in enumerate([1.0, 0.37, math.nan, 1.0, 0.01], start=1):
        gradient = wide_ranging(shape, dtype, device) * (torch.rand(shape, device=device) < 0.8)
        update = Update(0.9, 0.1, 0.95, 0.05, 1e-3 / (1 - 0.9**step), (1 - 0.95**step) ** -0.5, 1e-8, 1e-4 * (step % 2))
        shared = (torch.tensor(scale, device=device), update, 2**31 - step)
        adamw_triton.adamw(kernel[0], gradient, *kernel[1:3], *shared, *kernel[3:])
        adamw(reference[0], gradient, *reference[1:3], *shared, *reference[3:])
        for part, expected in zip(kernel, reference, strict=True):
            assert_same_bits(part, expected)


@pytest.mark.launches("squares_kernel")
def test_norms_of_large_gradients(device):
    shapes = [(5,), (1030, 4099), (2100, 4099)] if device == "cuda" else [(5,), (3, 2099), (5, 4099)]
    tensors = [wide_ranging(shape, torch.bfloat16, device) for shape in shapes]
    tensors.append(tensors[1].t())
    expected = [torch.linalg.vector_norm(x, dtype=torch.float64).item() for x in tensors]
    assert [norm.item() for norm in grad_norm_triton.norms(tensors)] == pytest.approx(expected, rel=1e-5)
    tensors[2][-1, -1] = math.nan
    assert grad_norm_triton.norms(tensors[2:3])[0].isnan()


@pytest.mark.launches("transport_kernel")
@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize(("role", "dtype"), [("e4m3", torch.bfloat16), ("e5m2", torch.float32)])
def test_transport(device, dims, role, dtype):
    for shape in [(1, 33), (17, 250), *([(1000, 712), (4096, 4112)] if device == "cuda" else [(20, 270)])]:
        x = wide_ranging(shape, dtype, device)
        x[:, 5] = 0
        amaxes, results = x.abs().amax(dims, keepdim=True).float(), []
        for kernels in (transport_triton, transport):
            poison_free_memory(device)
            data, unpacked = torch.empty_like(x, dtype=float8(role, device)), torch.empty_like(x)
            kernels.pack(x, amaxes, data)
            kernels.unpack(data, amaxes, unpacked)
            results.append((data, unpacked))
        for part, expected in zip(*results, strict=True):
            assert_same_bits(part, expected)
        repacked = torch.empty_like(data)
        transport_triton.pack(unpacked, unpacked.abs().amax(dims, keepdim=True).float(), repacked)
        assert_same_bits(repacked, data)


@pytest.mark.launches("add_rows_kernel")
@pytest.mark.parametrize(("dtype", "padding_id"), [(torch.bfloat16, 2), (torch.float32, None)])
@on_devices("tokens, width", cuda=[(1, 1), (300, 96), (5000, 2560)], cpu=[(14, 1030)])
def test_embedding_gradient(device, monkeypatch, tokens, width, dtype, padding_id):
    """Sums of whole numbers are exact in float32 in any order, and too large to be so in bf16."""
    if device == "cpu":  # An id's rows then take several rounds.
        monkeypatch.setattr(row_gradients_triton, "UNROLL", 2)
    ids = (torch.rand(tokens, device=device) ** 2 * (tokens // 2 + 1)).long()
    ids[3:5] = 2
    rows, table = (torch.randint(-250, 250, (n, width), device=device).to(dtype) for n in (tokens, tokens + 2))
    actual, expected = table.clone(), table.clone()
    row_gradients_triton.add_rows(actual, ids, rows, padding_id)
    row_gradients.add_rows(expected, ids, rows, padding_id)
    assert_same_bits(actual, expected)
    assert not torch.equal(actual, table)
