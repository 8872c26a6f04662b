"""Scaled-mm as a GPU that is not there would run it: the same numbers, and the same refusals."""

import contextlib
from collections.abc import Iterator

import torch

from fp8cli.errors import Fp8Error
from fp8cli.hardware.archs import MULTIPLE, arch_named, dtype_pair_fault


def rule_broken(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype, arch: str
) -> str | None:
    """Which of the arch's rules `a` [M, K] x `b` [K, N] breaks. The CPU's own op checks none."""
    names = (str(operand.dtype).removeprefix("torch.") for operand in (a, b))
    if fault := dtype_pair_fault(arch_named(arch), *names):
        return fault
    if b.shape[0] % MULTIPLE or b.shape[1] % MULTIPLE:
        return f"K ({b.shape[0]}) and N ({b.shape[1]}) must be divisible by {MULTIPLE}"
    if a.stride(1) != 1 or b.stride(0) != 1:
        return "the first operand must be row-major and the second column-major"
    if a.stride(0) % MULTIPLE or b.stride(1) % MULTIPLE:
        return f"leading dimensions must be divisible by {MULTIPLE}"
    if out_dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"the output cannot be {out_dtype}"
    if bias is not None and (out_dtype == torch.float32 or bias.dtype != out_dtype or bias.numel() != b.shape[1]):
        return "a bias needs N elements, in the dtype of a 16-bit output"
    return None


def emulated_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    arch: str,
) -> torch.Tensor:
    if fault := rule_broken(a, b, bias, out_dtype, arch):
        raise Fp8Error(f"{arch} would refuse this float8 product: {fault}.")
    with torch.autocast(a.device.type, enabled=False):
        if a.device.type == "cpu":
            with _without_onednn():
                return torch._scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype)
        out = (a.float() * scale_a) @ (b.float() * scale_b)
    return (out if bias is None else out + bias).to(out_dtype)


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """On a CPU with AMX, torch gives scaled-mm to oneDNN, which refuses the fnuz types."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


# For compiled graphs: opaque, so that the rules are checked against the strides that the compiler really chose.
emulated_scaled_mm_op = torch.library.custom_op("fp8cli::emulated_scaled_mm", emulated_scaled_mm, mutates_args=())
emulated_scaled_mm_op.register_fake(
    lambda a, b, scale_a, scale_b, bias, out_dtype, arch: a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)
)
