"""Applies a plan to a model in place, by changing the classes of its modules, and reverts it."""

import contextlib
import logging
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from fp8cli.compat.fsdp import set_unwrapped_class, unwrapped_class
from fp8cli.compat.modules import unwrapped
from fp8cli.compat.peft_experts import is_param_wrapper, pass_factors
from fp8cli.float8.derived import derived_class, linear_class
from fp8cli.float8.experts.layer import Float8Experts, runs_our_implementation, take_over
from fp8cli.float8.experts.looped import Float8LoopedExperts
from fp8cli.float8.experts.weights import store_in_float8
from fp8cli.float8.frozen_linear import Float8StoredLinear, StoredWeight, store_together
from fp8cli.float8.linear import Float8Conv1D, Float8Layer, Float8Linear
from fp8cli.float8.spec import Spec, make_spec
from fp8cli.fusion.block import FusedBlock, unfuse_block
from fp8cli.fusion.fuse import fusable_blocks, fuse_blocks, gemm_groups
from fp8cli.hardware.target import target_here
from fp8cli.model.experts import is_in_registry, weights_of
from fp8cli.model.layers import BLOCK_KINDS
from fp8cli.planner.runnable import runs_grouped
from fp8cli.plans.plan import LayerPlan, Plan

log = logging.getLogger(__name__)

RESTORE = "restore_base"  # A layer whose stored weight can be put back has the function for that under this name.


def apply_plan(model: nn.Module, plan: Plan, classes: Iterable[type[Float8Layer]] = ()) -> None:
    """Convert and fuse `model` in place, by a plan made for it. `classes` are extra float8 layers from a plugin."""
    revert(model)
    known: list[type[Float8Layer]] = [Float8Linear, Float8Conv1D, Float8StoredLinear, *classes]
    float8_class: dict[type, type[Float8Layer]] = {cls.plain_class: cls for cls in known}
    for layer in plan.float8_layers:
        module = model.get_submodule(layer.name)
        spec = make_spec(plan.arch, plan.emulated, layer.products)._replace(decodes_in_bf16=plan.decodes_in_bf16)
        if layer.kind == "experts" and not is_in_registry(module):
            convert_layer(module, derived_class(Float8LoopedExperts, unwrapped_class(module)), spec)
        elif layer.kind == "experts":
            is_grouped = runs_grouped(layer.products, target_here(plan.arch, plan.emulated))
            spec = spec._replace(is_grouped=is_grouped)
            convert_layer(module, derived_class(Float8Experts, unwrapped_class(module)), spec)
        else:
            spec = spec._replace(centers_weight=plan.centers_head and _can_center(layer, module))
            cls = unwrapped_class(module)
            convert_layer(module, float8_class.get(cls) or linear_class(cls), spec)
    connect_expert_adapters(model)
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
        if restore := vars(module).get(RESTORE):
            restore()
        if isinstance(module, Float8Experts):
            module.leave_float8()
        if isinstance(module, Float8Layer):
            del module.float8
            vars(module).pop("_float8_history", None)
            set_unwrapped_class(module, module.plain_class)
        elif isinstance(module, FusedBlock):
            unfuse_block(module)
    connect_expert_adapters(model)


def _can_center(layer: LayerPlan, module: nn.Module) -> bool:
    """Return whether this is a head whose weight is cast only for grad_input, and under one scale."""
    forward, grad_input, _ = layer.products
    is_head = layer.kind == "head" and isinstance(module, nn.Linear)
    return is_head and not forward and grad_input is not None and grad_input.scaling == "tensorwise"


@contextlib.contextmanager
def reverted(model: nn.Module) -> Iterator[None]:
    """Revert the model for a while. Its modules then get back the very objects that compiled graphs have guarded."""
    converted = [(x, type(x), dict(vars(x))) for x in model.modules() if isinstance(x, Float8Layer | FusedBlock)]
    revert(model)
    try:
        yield
    finally:
        for module, cls, attributes in converted:
            module.__class__ = cls
            vars(module).update(attributes)
        connect_expert_adapters(model)


def connect_expert_adapters(model: nn.Module) -> None:
    """Have peft's adapters run beside the weights of the experts that we run, and in peft's own way otherwise."""
    for wrapper in filter(is_param_wrapper, model.modules()):
        pass_factors(wrapper, runs_our_implementation(unwrapped(wrapper)))


def take_over_experts(model: nn.Module, plan: Plan) -> None:
    """Run the experts that have adapters by our implementation, in bf16 wherever and whenever they are unconverted."""
    for experts in {unwrapped(wrapper) for wrapper in filter(is_param_wrapper, model.modules())}:
        take_over(experts, _plain_spec(plan))
    connect_expert_adapters(model)


def _plain_spec(plan: Plan) -> Spec:
    # torch's bf16 grouped GEMM runs on any GPU.
    return Spec(plan.arch, plan.emulated, is_grouped=True)


def scaling_histories(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the amax history (not a copy) of each layer with delayed scaling, by layer name."""
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, Float8Layer))
    return {name: layer._float8_history for name, layer in layers if layer._float8_history is not None}


def store_base(model: nn.Module, plan: Plan, device: torch.device) -> None:
    """Implement `--lora-base fp8`. Weights go to `device` a few at a time, so that it never holds the bf16 base."""
    dtypes = {
        model.get_submodule(layer.name): getattr(torch, layer.products.forward.dtypes[1])
        for layer in plan.float8_layers
        if layer.kind in BLOCK_KINDS and layer.products.forward
    }
    # A classifier's head is trained in full, and other modules read a tied weight, so both are skipped.
    parameter_ids = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    pending = {x: None for x in dtypes if not x.weight.requires_grad and parameter_ids.count(id(x.weight)) == 1}
    before = sum(layer.get_parameter("weight").nbytes for layer in pending)
    groups = [
        y for block, program, _ in fusable_blocks(model, plan) for x in program.units for y in gemm_groups(block, x)
    ]
    for group in (*groups, *([layer] for layer in pending)):
        if all(layer in pending and dtypes[layer] == dtypes[group[0]] for layer in group):
            store_together(group, dtypes[group[0]], device)
            for layer in group:
                del pending[layer]
    after = sum(layer.weight.nbytes for layer in dtypes if isinstance(layer, StoredWeight))
    stacks = [model.get_submodule(x.name) for x in plan.float8_layers if x.kind == "experts" and x.products.forward]
    if not all(map(is_in_registry, stacks)):
        log.warning("The experts' weights stay in bf16, as the model's own code reads them.")
    for experts in (x for x in stacks if is_in_registry(x) and not weights_of(x)[0].requires_grad):
        before += sum(weight.nbytes for weight in weights_of(experts))
        store_in_float8(experts, plan.arch, device)
        take_over(experts, _plain_spec(plan))
        after += sum(weight.nbytes for weight in weights_of(experts))
    log.info("The base's layers are stored in float8: %.2f GB in place of %.2f.", after / 1e9, before / 1e9)
