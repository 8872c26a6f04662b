"""Compares the adapters' kernels with their references."""

import pytest
import torch

from fp8cli.kernels.cast.tensorwise import quantized
from fp8cli.kernels.fused.activation import Activation
from fp8cli.kernels.lora import (
    adapted_gate,
    adapted_gate_triton,
    gradient_cast,
    gradient_cast_triton,
    low_rank,
    low_rank_triton,
    weight_only,
    weight_only_triton,
)
from fp8cli.kernels.lora.low_rank import Mask
from tests.kernels.cases import assert_same_bits, float8, on_devices, poison_free_memory, repeats
from tests.kernels.test_fused_kernels import assert_nearly_same, flatten
from tests.kernels.test_grouped_kernels import EXPERTS, groups_of, uneven
from tests.support import sqnr

pytestmark = pytest.mark.usefixtures("interpreter_on_cpu")


def assert_same_sums(results, references):
    for actual, expected in zip(results, references, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert sqnr(actual, expected) > 44  # bf16 rounds at about 50 dB.


@pytest.mark.launches("shrink_kernel", "outer_kernel", "expand_kernel")
@on_devices("tokens, cols, ranks", cuda=[(1, 16, 1), (3001, 2880, 24), (700, 1040, 96)], cpu=[(70, 272, 5)])
@pytest.mark.parametrize("source", ["by row", "one scale", "dropout", "gathered", "grouped"])
def test_low_rank_gemms(device, tokens, cols, ranks, source):
    groups = groups_of(device, tokens) if source in ("gathered", "grouped") else None
    rows = len(groups.tokens) if groups else tokens
    values = uneven(device, tokens if source == "gathered" else rows, cols).float()
    by_row = source in ("by row", "gathered")
    amax = values.abs().amax(1, keepdim=True) if by_row else values.abs().amax()
    x = quantized(values, amax, float8("e4m3" if by_row else "e5m2", device))
    mask = Mask(torch.tensor(12345, dtype=torch.int32, device=device), 0.25) if source == "dropout" else None
    factor = uneven(device, *([EXPERTS] if groups else []), cols, ranks).mT
    hidden, out = uneven(device, rows, ranks + 8)[:, 8:], uneven(device, rows, cols) / 64
    used = slice(groups and int(groups.ends[-1]))

    def run(kernels):
        poison_free_memory(device)
        arguments, added = (groups, source == "gathered", mask), out.clone()
        kernels.expand(added, hidden, factor, groups, mask)
        return kernels.shrink(x, factor, *arguments), kernels.outer(hidden, x, *arguments), added[used]

    assert_same_sums(run(low_rank_triton), run(low_rank))


@pytest.mark.launches("weight_only_kernel")
@on_devices("rows, outputs, inputs", cuda=[(1, 250, 70), (8, 4096, 14336), (130, 1040, 2880)], cpu=[(3, 40, 270)])
@pytest.mark.parametrize("has_experts", [False, True])
@pytest.mark.parametrize(("dtype", "has_bias"), [(torch.bfloat16, False), (torch.float32, True)])
def test_a_gemm_that_casts_no_input(device, rows, outputs, inputs, has_experts, dtype, has_bias):
    stack = [EXPERTS] * has_experts
    values, x = uneven(device, *stack, outputs, inputs), uneven(device, inputs, rows).t().to(dtype)
    weight = quantized(values, values.abs().amax().float(), float8("e4m3", device))
    bias = uneven(device, *stack, outputs) * inputs**0.5 if has_bias else None
    experts = torch.randint(EXPERTS, (rows,), device=device) if has_experts else None
    arguments = (x if has_experts else x[:, None], *weight, bias, experts)
    poison_free_memory(device)
    assert_same_sums([weight_only_triton.linear(*arguments)], [weight_only.linear(*arguments)])


@pytest.mark.launches("total_kernel")
@on_devices("tokens, cols, ranks", cuda=[(4096, 4096, 16)], cpu=[(520, 1040, 70)])
def test_sums_that_are_split_into_parts(device, tokens, cols, ranks):
    values, factor = uneven(device, tokens, cols), uneven(device, ranks, cols)
    x = quantized(values, values.abs().amax(), float8("e4m3", device))
    hidden = low_rank.shrink(x, factor)
    assert sqnr(low_rank_triton.shrink(x, factor), hidden) > 44
    assert sqnr(low_rank_triton.outer(hidden, x), low_rank.outer(hidden, x)) > 44


@pytest.mark.launches("adapted_gate_kernel", "adapted_gate_backward_kernel")
@on_devices(
    "tokens, cols, ranks", cuda=[(1, 16, 2), (1040, 8960, 32), (300, 1552, 64)], cpu=[(260, 80, 6), (3, 528, 40)]
)
@pytest.mark.parametrize(("function", "has_gradient_term"), [("silu", True), ("gelu_tanh", False)])
def test_a_gate_that_adds_the_adapters_terms(device, tokens, cols, ranks, function, has_gradient_term):
    def random(*shape):
        return torch.randn(shape, device=device).bfloat16()

    wide, gradient, kind = random(tokens, 2 * cols), random(tokens, cols), Activation(function, True)
    term = (random(tokens, ranks), random(2 * cols, ranks).t() / ranks)
    gradient_term = (random(tokens, ranks // 2), random(ranks // 2, cols)) if has_gradient_term else None
    down_a = gradient_term and gradient_term[1]
    max_gain = adapted_gate.activate(wide, term, kind, down_a).max_gain

    def run(kernels):
        poison_free_memory(device)
        settings = (kind, max_gain, torch.zeros((), device=device), float8("e5m2", device))
        *forward, lora_hidden = kernels.activate(wide, term, kind, down_a)
        operand, *sums = kernels.activate_backward(gradient, gradient_term, wide, term, *settings)
        return [*forward, *operand], flatten([lora_hidden, sums])

    expected = run(adapted_gate)
    for _ in repeats(device):
        actual = run(adapted_gate_triton)
        for pair in zip(actual[0], expected[0], strict=True):
            assert_nearly_same(*pair, floor=1e-6)
        assert_same_sums(actual[1], expected[1])


@pytest.mark.launches("gradient_cast_kernel")
@on_devices(
    "tokens, widths, ranks",
    cuda=[(1, [16], 1), (3001, [4096], 16), (1040, [2880, 528, 528], 48)],
    cpu=[(520, [272, 16], 5)],
)
def test_a_cast_that_also_backpropagates_through_b(device, tokens, widths, ranks):
    parts = [uneven(device, tokens, width) for width in widths]
    amaxes = [parts[0].abs().amax().float(), *[None] * (len(parts) - 1)]
    factors = (uneven(device, tokens, ranks), uneven(device, sum(widths), ranks))
    expected = gradient_cast.cast(parts, amaxes, float8("e5m2", device), *factors)
    for _ in repeats(device):
        poison_free_memory(device)
        actual = gradient_cast_triton.cast(parts, amaxes, float8("e5m2", device), *factors)
        for pair in zip(actual.straight, expected.straight, strict=True):
            assert_same_bits(*pair)
        assert_same_sums(actual.lora, expected.lora)


@pytest.mark.parametrize(("ranks", "dtype"), [(96, torch.bfloat16), (8, torch.float32)])
def test_tiles_that_would_not_fit_shared_memory_take_separate_gemms(device, ranks, dtype):
    dy, hidden, lora_b = (uneven(device, *shape, dtype=dtype) for shape in ((70, 32), (70, ranks), (32, ranks)))
    actual = gradient_cast_triton.cast([dy], [None], float8("e5m2", device), hidden, lora_b)
    assert_same_sums(actual.lora, (dy @ lora_b, dy.t() @ hidden))
    assert actual.plain is None and sqnr(actual.straight[0].float() * actual.straight[1], dy) > 24


@pytest.mark.parametrize("device", ["cpu"])
def test_dropout_keeps_its_share_independently_in_each_row_column_and_draw(device):
    first, second = (Mask(torch.tensor(seed), 0.1).applied(torch.ones(512, 512)) for seed in (7, 99999))
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9]) and first.mean() == pytest.approx(1, abs=3e-3)
    for other in (first.roll(1, 0), first.roll(1, 1), first.t(), second):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.01
