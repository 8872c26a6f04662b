"""The CPU's own op takes all of these; the emulation must refuse what the GPU would."""

import pytest
import torch

from fp8cli import Fp8Error
from fp8cli.float8.emulation import emulated_scaled_mm

E4, E5, E4UZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz


def product(m=15, k=32, n=48, dtypes=(E4, E4), b_row_major=False, bias=None, out=torch.bfloat16, device="cpu"):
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
    operands, out = product(**change)
    with pytest.raises(Fp8Error, match=message):
        emulated_scaled_mm(*operands, out, "sm90")


@pytest.mark.parametrize(("arch", "message"), [("gfx942", "takes float8_e4m3fnuz"), ("sm80", "no float8")])
def test_other_archs_refuse_ocp_types(arch, message):
    operands, out = product()
    with pytest.raises(Fp8Error, match=message):
        emulated_scaled_mm(*operands, out, arch)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm90")
def test_the_real_sm90_agrees():
    for change, _ in REFUSED:
        operands, out = product(**change, device="cuda")
        with pytest.raises((RuntimeError, ValueError)):
            torch._scaled_mm(*operands, out_dtype=out)
    operands, out = product(dtypes=(E5, E4), bias=torch.bfloat16, device="cuda")
    real = torch._scaled_mm(*operands, out_dtype=out)
    torch.testing.assert_close(emulated_scaled_mm(*operands, out, "sm90"), real, rtol=1e-2, atol=1e-2)


def test_the_product_never_goes_to_onednn_which_has_no_fnuz_types(monkeypatch):
    """It would only on a CPU with AMX, so the switch is what is checked."""
    enabled = []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *_, **__: enabled.append(torch.backends.mkldnn.enabled))
    operand, scale = torch.ones(16, 16).to(torch.float8_e4m3fnuz), torch.ones(())
    emulated_scaled_mm(operand, operand.t(), scale, scale, None, torch.float32, "gfx942")
    assert enabled == [False] and torch.backends.mkldnn.enabled
