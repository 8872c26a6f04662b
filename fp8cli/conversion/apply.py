"""Applies a plan to a model in place, by changing the classes of its modules, and reverts it."""

from collections.abc import Iterable

import torch
from torch import nn

from fp8cli.compat.fsdp import set_unwrapped_class, unwrapped_class
from fp8cli.float8.experts.layer import Float8Experts, experts_class
from fp8cli.float8.frozen_linear import Float8StoredLinear
from fp8cli.float8.linear import Float8Conv1D, Float8Layer, Float8Linear
from fp8cli.float8.spec import Spec, make_spec
from fp8cli.fusion.block import FusedBlock, unfuse_block
from fp8cli.fusion.fuse import fuse_blocks
from fp8cli.hardware.target import target_here
from fp8cli.planner.runnable import runs_grouped
from fp8cli.plans.plan import Plan


def apply_plan(model: nn.Module, plan: Plan, classes: Iterable[type[Float8Layer]] = ()) -> None:
    """Convert and fuse `model` in place, by a plan made for it. `classes` are extra float8 layers from a plugin."""
    revert(model)
    known: list[type[Float8Layer]] = [Float8Linear, Float8Conv1D, Float8StoredLinear, *classes]
    float8_class: dict[type, type[Float8Layer]] = {cls.plain_class: cls for cls in known}
    for layer in plan.float8_layers:
        module = model.get_submodule(layer.name)
        spec = make_spec(plan.arch, plan.emulated, layer.products)
        if layer.kind == "experts":
            is_grouped = runs_grouped(layer.products, target_here(plan.arch, plan.emulated))
            convert_layer(module, experts_class(unwrapped_class(module)), spec._replace(is_grouped=is_grouped))
        else:
            convert_layer(module, float8_class[unwrapped_class(module)], spec)
    if plan.fuses:
        fuse_blocks(model, plan)


def convert_layer(module: nn.Module, cls: type[Float8Layer], spec: Spec) -> None:
    set_unwrapped_class(module, cls)
    assert isinstance(module, Float8Layer)
    vars(module)["float8"] = spec
    if isinstance(module, Float8Experts):
        module.use_float8()
    if spec.is_delayed:
        module._place_float8_history(module.weight.device)


def revert(model: nn.Module) -> None:
    """Restore the original class of every float8 layer and fused block, in place."""
    for module in model.modules():
        if isinstance(module, Float8Experts):
            module.leave_float8()
        if isinstance(module, Float8Layer):
            del module.float8
            vars(module).pop("_float8_history", None)
            set_unwrapped_class(module, module.plain_class)
        elif isinstance(module, FusedBlock):
            unfuse_block(module)


def scaling_histories(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the amax history (not a copy) of each layer with delayed scaling, by layer name."""
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, Float8Layer))
    return {name: layer._float8_history for name, layer in layers if layer._float8_history is not None}
