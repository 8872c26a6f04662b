"""Each Triton kernel against its torch twin: bit for bit, the norms aside."""

import math

import pytest
import torch

from fp8cli.kernels.cast import transport
from fp8cli.kernels.cast.fine_grained import cast_fine_reference
from fp8cli.kernels.cast.tensorwise import cast_delayed_reference, cast_reference
from fp8cli.kernels.layouts import Layouts, padded
from fp8cli.kernels.loss import cross_entropy
from fp8cli.kernels.optim.adamw import Update, adamw_reference
from fp8cli.kernels.optim.moments import runs_in
from tests.kernels.cases import DELAYED, FINE, assert_same_bits, case_name, float8, poison_free_memory

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")
tl = triton.language

from fp8cli.kernels.cast import fine_grained_triton, tensorwise_triton, transport_triton  # noqa: E402
from fp8cli.kernels.loss import cross_entropy_triton  # noqa: E402
from fp8cli.kernels.optim import adamw_triton, grad_norm_triton  # noqa: E402
from fp8cli.kernels.tiles_triton import rounded_to_odd  # noqa: E402

SHAPES = [(1, 1), (33, 1), (1, 33), (15, 32), (17, 250), (127, 129), (128, 128), (1000, 712), (3, 50257), (4096, 4112)]


def wide_ranging(shape, dtype):
    return (torch.randn(shape, device="cuda") * torch.rand(shape, device="cuda").mul(-12).exp() * 50).to(dtype)


@pytest.mark.parametrize("role", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_cast(role, dtype):
    for shape in SHAPES:
        for layouts in (
            Layouts(True, True),
            Layouts(True, True, pad_rows=True),
            Layouts(True, False),
            Layouts(False, True),
        ):
            for _ in range(3):
                x = wide_ranging(shape, dtype)
                poison_free_memory()
                actual = tensorwise_triton.cast(x, float8(role), layouts)
                for part, expected in zip(actual, cast_reference(x, float8(role), layouts), strict=True):
                    assert_same_bits(part, expected)


@pytest.mark.parametrize("role", ["e4m3", "e5m2"])
@pytest.mark.parametrize("factor", [0.0, 1e-38, 1e-30, 1.0, 1e35])
def test_cast_of_extreme_strided_and_understated_values(role, factor):
    base = wide_ranging((300, 200), torch.float32) * factor
    for x in (
        base,
        base.t(),
        base[:, 3:150],
        base[:1, :1].expand(40, 24),
        base.bfloat16(),
        base.clamp(-6e4, 6e4).half(),
    ):
        for amax in (None, x.abs().amax().float() / 2):
            actual = tensorwise_triton.cast(x, float8(role), Layouts(True, True), amax)
            for part, expected in zip(actual, cast_reference(x, float8(role), Layouts(True, True), amax), strict=True):
                assert_same_bits(part, expected)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_cast_of_a_value_that_is_not_finite(bad):
    x = wide_ranging((300, 200), torch.bfloat16)
    x[271, 133] = bad
    *actual, scale = tensorwise_triton.cast(x, float8("e4m3"), Layouts(True, True))
    *expected, reference_scale = cast_reference(x, float8("e4m3"), Layouts(True, True))
    assert scale.isnan() and reference_scale.isnan()
    for part, reference_part in zip(actual, expected, strict=True):
        assert_same_bits(part, reference_part)


def assert_same_cast(actual, expected, layouts):
    """NaN has many spellings, and the scale of a layout that was not asked for has no meaning."""
    for index, (part, reference_part) in enumerate(zip(actual, expected, strict=True)):
        if index >= 2 and layouts.granularities != DELAYED and not layouts[index - 2]:
            continue
        if part.dtype == torch.float32:
            part, reference_part = part.nan_to_num(-1.0, math.inf), reference_part.nan_to_num(-1.0, math.inf)
        assert_same_bits(part, reference_part)


def hard_inputs():
    base = wide_ranging((300, 400), torch.float32)
    spoilt = base.bfloat16()
    spoilt[271, 133], spoilt[5, 390], spoilt[140, 7] = math.inf, math.nan, -math.inf
    return [base * 0, base * 1e-38, base * 1e35, base[:, 3:150], base.t(), base.half(), spoilt]


@pytest.mark.parametrize("layouts", FINE, ids=case_name)
def test_fine_cast(layouts):
    shapes = [(1, 1), (1, 33), (33, 1), (2, 2), (17, 250), (384, 640), (1000, 712), (4096, 4112)]
    for x in [wide_ranging(shape, torch.bfloat16) for shape in shapes for _ in range(3)] + hard_inputs():
        poison_free_memory()
        actual = fine_grained_triton.cast(x, float8("e4m3"), layouts)
        assert_same_cast(actual, cast_fine_reference(x, float8("e4m3"), layouts), layouts)


def test_rowwise_cast_by_given_maxima():
    x, layouts = wide_ranging((300, 200), torch.bfloat16), Layouts(True, True, True, granularities=("row", "tensor"))
    amaxes = (x.abs().amax(1).float() / 2, x.abs().amax().float() / 2)
    actual = fine_grained_triton.cast(x, float8("e5m2"), layouts, *amaxes)
    assert_same_cast(actual, cast_fine_reference(x, float8("e5m2"), layouts, *amaxes), layouts)


@pytest.mark.parametrize("role", ["e4m3", "e5m2"])
def test_delayed_cast(role):
    layouts = Layouts(True, True, granularities=DELAYED)
    for x in [wide_ranging(shape, torch.bfloat16) for shape in [(1, 1), (4096, 4112)]] + hard_inputs():
        for remembered in (0.0, 3.0, 1e4):
            history = torch.zeros(64, device="cuda")
            history[37], history[2] = remembered, remembered / 2
            poison_free_memory()
            actual = tensorwise_triton.cast(x, float8(role), layouts, history)
            assert_same_cast(actual, cast_delayed_reference(x, float8(role), layouts, history), layouts)


@triton.jit
def through_float16_kernel(x_ptr, out_ptr, ODD: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + index)
    half = (rounded_to_odd(x) if ODD else x).to(tl.float16, fp_downcast_rounding="rtz")
    tl.store(out_ptr + index, half.to(out_ptr.dtype.element_ty))


@pytest.mark.parametrize("role", ["e4m3", "e5m2"])
def test_sm89s_way_through_float16_rounds_once(role):
    x = (torch.randn(2**22, device="cuda") * torch.rand(2**22, device="cuda").mul(-20).exp() * 40).clamp(-240, 240)
    expected, plain, odd = (x.to(float8(role)) for _ in range(3))
    through_float16_kernel[(2**12,)](x, plain, False)
    through_float16_kernel[(2**12,)](x, odd.zero_(), True)
    assert_same_bits(odd, expected)
    assert not torch.equal(plain.float(), expected.float())


def test_cast_beyond_32_bit_offsets():
    rows, cols = 2**17 + 48, 2**14
    x = torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16)
    x[-1, -1] = 100
    straight, transposed, scale = tensorwise_triton.cast(x, float8("e4m3"), Layouts(True, True))
    expected = cast_reference(x[-64:], float8("e4m3"), Layouts(True, True))
    for part, reference_part in zip((straight[-64:], transposed[:, -64:], scale), expected, strict=True):
        assert_same_bits(part, reference_part)


@pytest.mark.parametrize("shape", [(1, 1), (15, 257), (130, 4097), (77, 50257), (512, 128256)])
@pytest.mark.parametrize("out", ["e5m2", "bf16"])
@pytest.mark.parametrize("logits_dtype", [torch.bfloat16, torch.float32])
def test_cross_entropy(shape, out, logits_dtype):
    tokens, vocabulary = shape
    dtype = torch.bfloat16 if out == "bf16" else float8(out)
    for parallel_config in (1, 6, 40):
        logits = (parallel_config * torch.randn(tokens, padded(vocabulary), device="cuda")).to(logits_dtype)[
            :, :vocabulary
        ]
        labels = torch.randint(vocabulary, (tokens,), device="cuda")
        labels[3::5] = cross_entropy.IGNORED
        blocks = cross_entropy_triton.block_sums(logits)
        for part, expected in zip(blocks, cross_entropy.block_sums_reference(logits), strict=True):
            assert_same_bits(part, expected)

        results = []
        for write in (cross_entropy_triton.write_gradient, cross_entropy.write_gradient_reference):
            straight = torch.ones(tokens, padded(vocabulary), device="cuda").to(dtype)
            wider = torch.ones(padded(vocabulary), padded(tokens) + 32, device="cuda").to(dtype)
            write(logits, cross_entropy.log_denominator(*blocks), labels, straight, wider[:, 16:-16])
            results.append((straight, wider))
        for part, expected in zip(*results, strict=True):
            assert_same_bits(part, expected)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_block_sums_of_a_logit_that_is_not_finite(bad):
    logits = torch.randn(4, 5000, device="cuda").bfloat16()
    logits[2, 4500] = bad
    blocks = cross_entropy_triton.block_sums(logits)
    for part, expected in zip(blocks, cross_entropy.block_sums_reference(logits), strict=True):
        assert_same_bits(part, expected)
    assert cross_entropy.log_denominator(*blocks).isfinite().tolist() == [True, True, False, True]


@pytest.mark.parametrize("shape", [(1,), (250,), (2049,), (712, 897), (4096, 1024)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("in_8_bits", [False, True])
def test_adamw(shape, dtype, in_8_bits):
    moment = torch.zeros(shape, device="cuda", dtype=torch.uint8 if in_8_bits else dtype)
    start = [torch.randn(shape, device="cuda").to(dtype), moment, moment]
    start += [torch.zeros(runs_in(moment.numel()), 2, device="cuda")] * in_8_bits
    kernel, reference = [x.clone() for x in start], [x.clone() for x in start]
    for step, scale in enumerate([1.0, 0.37, math.nan, 1.0, 0.01], start=1):
        gradient = wide_ranging(shape, dtype) * (torch.rand(shape, device="cuda") < 0.8)
        update = Update(0.9, 0.1, 0.95, 0.05, 1e-3 / (1 - 0.9**step), (1 - 0.95**step) ** -0.5, 1e-8, 1e-4 * (step % 2))
        shared = (torch.tensor(scale, device="cuda"), update, 2**31 - step)
        adamw_triton.adamw(kernel[0], gradient, *kernel[1:3], *shared, *kernel[3:])
        adamw_reference(reference[0], gradient, *reference[1:3], *shared, *reference[3:])
        for part, expected in zip(kernel, reference, strict=True):
            assert_same_bits(part, expected)


def test_norms_of_large_gradients():
    tensors = [wide_ranging(shape, torch.bfloat16) for shape in ((5,), (1030, 4099), (2100, 4099))]
    tensors.append(tensors[1].t())
    expected = [torch.linalg.vector_norm(x, dtype=torch.float64).item() for x in tensors]
    assert [norm.item() for norm in grad_norm_triton.norms(tensors)] == pytest.approx(expected, rel=1e-5)
    tensors[2][-1, -1] = math.nan
    assert grad_norm_triton.norms(tensors[2:3])[0].isnan()


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize(("role", "dtype"), [("e4m3", torch.bfloat16), ("e5m2", torch.float32)])
def test_transport(dims, role, dtype):
    for shape in [(1, 33), (17, 250), (1000, 712), (4096, 4112)]:
        x = wide_ranging(shape, dtype)
        x[:, 5] = 0
        amaxes, results = x.abs().amax(dims, keepdim=True).float(), []
        for kernels in (transport_triton, transport):
            poison_free_memory()
            data, whole = torch.empty_like(x, dtype=float8(role)), torch.empty_like(x)
            kernels.pack(x, amaxes, data)
            kernels.unpack(data, amaxes, whole)
            results.append((data, whole))
        for part, expected in zip(*results, strict=True):
            assert_same_bits(part, expected)
        again = torch.empty_like(data)
        transport_triton.pack(whole, whole.abs().amax(dims, keepdim=True).float(), again)
        assert_same_bits(again, data)
