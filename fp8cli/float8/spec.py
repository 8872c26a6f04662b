"""The Spec of how one layer's GEMMs run. It holds only constants, so that equal blocks share one compiled graph."""

from typing import NamedTuple

import torch

from fp8cli.hardware.archs import Arch, arch_named
from fp8cli.hardware.scalings import multiple_of
from fp8cli.plans.recipes import GemmConfig, LinearGemms


class Format(NamedTuple):
    """The way that one operand is cast. `kernels.layouts` describes the granularities."""

    granularity: str
    dtype: torch.dtype
    multiple: int  # what sizes are padded to


Formats = tuple[Format, Format]


class Spec(NamedTuple):
    """The way that one converted layer runs. Pickles rebuild it by position, so the fields must keep their order."""

    arch: str
    emulated: bool  # whether to emulate even on a GPU; a CPU always does
    fast_accumulation: bool = False
    # Each GEMM has the formats of its two operands, or None to stay in high precision.
    forward: Formats | None = None
    grad_input: Formats | None = None
    grad_weight: Formats | None = None
    is_grouped: bool = False  # whether all experts share one grouped GEMM
    centers_weight: bool = False  # A head's grad_input GEMM does; see `operands.cast_centered`.
    decodes_in_bf16: bool = False  # Generation skips float8, as casting a weight takes longer than its GEMM there.

    @property
    def is_delayed(self) -> bool:
        return any(x and x[0].granularity == "delayed" for x in (self.forward, self.grad_input, self.grad_weight))


def make_spec(arch_name: str, emulated: bool, gemms: LinearGemms) -> Spec:
    """Translate a layer's GEMMs, as a plan names them, into the formats that the arch needs."""
    arch = arch_named(arch_name)
    return Spec(
        arch_name,
        emulated,
        arch.fast_accumulation,
        _formats(arch, gemms.forward, second_is_weight=True),
        _formats(arch, gemms.grad_input, second_is_weight=True),
        _formats(arch, gemms.grad_weight, second_is_weight=False),
    )


def is_decoding(x: torch.Tensor) -> bool:
    """Return whether x is the input [B, 1, H] of one step of generation."""
    return not torch.is_grad_enabled() and x.ndim == 3 and x.shape[1] == 1


def is_emulated(x: torch.Tensor, spec: Spec) -> bool:
    return spec.emulated or x.device.type in ("cpu", "meta")


def _formats(arch: Arch, gemm: GemmConfig | None, second_is_weight: bool) -> Formats | None:
    if gemm is None:
        return None
    mx = "mx" if arch.is_amd else "mx-swizzled"
    granularities = {"tensorwise": "tensor", "delayed": "delayed", "rowwise": "row", "blockwise": "1x128", "mxfp8": mx}
    first = granularities[gemm.scaling]
    second = "128x128" if first == "1x128" and second_is_weight else first
    a, b = (getattr(torch, name) for name in gemm.dtypes)
    multiple = multiple_of(arch, gemm.scaling)
    return Format(first, a, multiple), Format(second, b, multiple)
