"""Checks the reference implementations themselves, against definitions and against torchao."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8cli.kernels.cast.fine_grained import cast_fine_reference
from fp8cli.kernels.cast.stacked import RowCast
from fp8cli.kernels.cast.tensorwise import cast_reference
from fp8cli.kernels.fused import activation
from fp8cli.kernels.layouts import Layouts
from fp8cli.kernels.loss.cross_entropy import block_sums, log_denominator
from tests.kernels.cases import MX_NVIDIA
from tests.support import sqnr

LIMITS = {
    torch.float8_e4m3fn: 448,
    torch.float8_e4m3fnuz: 240,
    torch.float8_e5m2: 57344,
    torch.float8_e5m2fnuz: 57344,
}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(list(LIMITS)), st.booleans())
def test_cast_pads_with_zeros_and_writes_the_same_values_in_both_layouts(rows, cols, dtype, pad_rows):
    x = torch.randn(rows, cols, generator=torch.Generator().manual_seed(rows))
    straight, transposed, scale = cast_reference(x, dtype, Layouts(True, True, pad_rows))
    padded_rows, padded_cols = -(-rows // 16) * 16, -(-cols // 16) * 16
    assert straight.shape == (padded_rows if pad_rows else rows, padded_cols)
    assert (transposed.shape, transposed.stride()) == ((padded_cols, padded_rows), (padded_rows, 1))
    values = straight.float()[:rows, :cols]
    assert torch.equal(transposed.float()[:cols, :rows], values.t())
    assert straight.float().count_nonzero() == transposed.float().count_nonzero() == values.count_nonzero()
    assert values.abs().max() == LIMITS[dtype]
    assert sqnr(values * scale, x) > 18


@pytest.mark.parametrize("dtype", LIMITS)
def test_cast_clamps_values_above_a_given_amax(dtype):
    straight, _, _ = cast_reference(torch.tensor([[4.0, -4.0, 0.5]]), dtype, Layouts(True, False), torch.tensor(1.0))
    assert straight.float()[0, :3].tolist() == [LIMITS[dtype], -LIMITS[dtype], LIMITS[dtype] / 2]


@pytest.mark.parametrize("vocabulary", [1, 257, 4096, 50257])
def test_block_sums_give_the_log_sum_exp(vocabulary):
    logits = 8 * torch.randn(5, vocabulary)
    exact = logits.double().logsumexp(1).float()
    torch.testing.assert_close(log_denominator(*block_sums(logits)), exact, rtol=0, atol=1e-5)


def test_swizzled_mx_cast_matches_torchao_bit_for_bit():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    from torchao.prototype.mx_formats.utils import to_blocked

    x = (torch.randn(224, 352) * torch.rand(224, 352).mul(-12).exp()).bfloat16()
    x[7, :32], x[8, :32] = 448, 450  # The largest amax with scale 1, and the smallest with scale 2.
    straight, transposed, *scales = cast_fine_reference(x, torch.float8_e4m3fn, MX_NVIDIA)
    for matrix, data, scale in zip((x, x.t().contiguous()), (straight, transposed), scales, strict=True):
        their_scale, their_data = mx.to_mx(matrix, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)
        assert torch.equal(data.view(torch.uint8), their_data.view(torch.uint8))
        # The padding of the scales may differ, since it multiplies only zeros.
        is_real = to_blocked(torch.ones_like(their_scale.view(torch.uint8))).flatten() > 0
        assert torch.equal(scale.flatten()[is_real], to_blocked(their_scale.view(torch.uint8)).flatten()[is_real])


def test_swiglu_gradient_stays_within_its_bound_and_is_as_accurate_as_with_its_amax():
    gate_up, gradient = torch.randn(64, 512) * 3, torch.randn(64, 256) * torch.rand(64, 1).mul(-9).exp()
    gate_up[7, 300] = 3000  # The first token of a trained model has such outliers.
    swiglu = activation.Activation("silu", True)
    *_, max_gain = activation.activate_cast(gate_up, swiglu, RowCast(torch.float8_e4m3fn, True, torch.zeros(())))
    bound = torch.zeros(())
    result, _ = activation.activate_backward(
        gradient, gate_up, swiglu, max_gain, bound, torch.float8_e5m2, False, True, None
    )
    assert result.plain.abs().max() <= bound
    by_amax, _, scale = cast_reference(result.plain, torch.float8_e5m2, Layouts(True, False))
    errors = [(data.float() * x / result.plain - 1).abs().mean() for data, x in (result.straight, (by_amax, scale))]
    assert errors[0] < 1.1 * errors[1]
