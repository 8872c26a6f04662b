"""Applies a plan to a model in place, and undoes it."""

from collections.abc import Iterable

import torch
from torch import nn

from fp8cli.float8.linear import Float8Conv1D, Float8Layer, Float8Linear
from fp8cli.float8.operands import DtypePair, Spec
from fp8cli.hardware.archs import arch_named
from fp8cli.planning.plan import Plan, Product
from fp8cli.planning.sharding import own_class, set_own_class


def apply_plan(model: nn.Module, plan: Plan, classes: Iterable[type[Float8Layer]] = ()) -> None:
    """`plan` must have been made for this model. `classes` are a plugin's own float8 layers."""
    revert(model)
    known: list[type[Float8Layer]] = [Float8Linear, Float8Conv1D, *classes]
    float8_class: dict[type, type] = {cls.plain_class: cls for cls in known}
    for layer in plan.float8_layers:
        module = model.get_submodule(layer.name)
        set_own_class(module, float8_class[own_class(module)])
        dtypes = map(_dtypes, layer.products)
        vars(module)["float8"] = Spec(plan.arch, plan.emulated, arch_named(plan.arch).fast_accumulation, *dtypes)


def revert(model: nn.Module) -> None:
    """Turns every float8 layer back into the class that it was, in place."""
    for module in model.modules():
        if isinstance(module, Float8Layer):
            del module.float8
            set_own_class(module, module.plain_class)


def _dtypes(product: Product | None) -> DtypePair | None:
    return (getattr(torch, product.dtypes[0]), getattr(torch, product.dtypes[1])) if product else None
