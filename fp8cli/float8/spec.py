"""How one layer runs. Constants only, so that blocks which run alike share one compiled graph."""

from typing import NamedTuple

import torch

from fp8cli.hardware.archs import Arch, arch_named
from fp8cli.hardware.scalings import multiple_of
from fp8cli.plans.recipes import Product, Products


class Format(NamedTuple):
    """How one operand is cast. `kernels.layouts` describes the grains."""

    grain: str
    dtype: torch.dtype
    multiple: int


Formats = tuple[Format, Format]


class Spec(NamedTuple):
    arch: str
    emulated: bool  # also on a GPU; a CPU always emulates
    fast_accumulation: bool = False
    # The formats of each product's two operands; None keeps it in high precision.
    forward: Formats | None = None
    grad_input: Formats | None = None
    grad_weight: Formats | None = None
    is_grouped: bool = False  # experts: all are multiplied at once

    @property
    def is_delayed(self) -> bool:
        return any(x and x[0].grain == "delayed" for x in (self.forward, self.grad_input, self.grad_weight))


def make_spec(arch_name: str, emulated: bool, products: Products) -> Spec:
    arch = arch_named(arch_name)
    return Spec(
        arch_name,
        emulated,
        arch.fast_accumulation,
        _formats(arch, products.forward, second_is_weight=True),
        _formats(arch, products.grad_input, second_is_weight=True),
        _formats(arch, products.grad_weight, second_is_weight=False),
    )


def is_emulated(x: torch.Tensor, spec: Spec) -> bool:
    return spec.emulated or x.device.type in ("cpu", "meta")


def _formats(arch: Arch, product: Product | None, second_is_weight: bool) -> Formats | None:
    if product is None:
        return None
    mx = "mx" if arch.is_amd else "mx-swizzled"
    grains = {"tensorwise": "tensor", "delayed": "delayed", "rowwise": "row", "blockwise": "1x128", "mxfp8": mx}
    first = grains[product.scaling]
    second = "128x128" if first == "1x128" and second_is_weight else first
    a, b = (getattr(torch, name) for name in product.dtypes)
    multiple = multiple_of(arch, product.scaling)
    return Format(first, a, multiple), Format(second, b, multiple)
