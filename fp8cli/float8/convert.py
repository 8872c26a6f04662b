"""Applies a plan to a model in place, and undoes it."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8cli.float8.linear import Float8Conv1D, Float8Linear
from fp8cli.float8.operands import DtypePair, Spec
from fp8cli.hardware.archs import arch_named
from fp8cli.planning.plan import Plan, Product


def apply_plan(model: nn.Module, plan: Plan) -> None:
    """`plan` must have been made for this model."""
    revert(model)
    for layer in plan.float8_layers:
        module = model.get_submodule(layer.name)
        module.__class__ = Float8Conv1D if isinstance(module, Conv1D) else Float8Linear
        dtypes = map(_dtypes, layer.products)
        vars(module)["float8"] = Spec(plan.arch, plan.emulated, arch_named(plan.arch).fast_accumulation, *dtypes)


def revert(model: nn.Module) -> None:
    """Turns every float8 layer back into the class that it was, in place."""
    for module in model.modules():
        if isinstance(module, Float8Linear | Float8Conv1D):
            del module.float8
            module.__class__ = module.plain_class  # type: ignore[assignment]


def _dtypes(product: Product | None) -> DtypePair | None:
    return (getattr(torch, product.dtypes[0]), getattr(torch, product.dtypes[1])) if product else None
