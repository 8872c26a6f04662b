"""Gives each block the units that its plan allows, and runs the norms outside the blocks in the same kernel."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8cli.float8.linear import Float8Layer
from fp8cli.float8.observers import notify_of_block
from fp8cli.float8.probe import probe_device
from fp8cli.float8.spec import Spec, make_spec
from fp8cli.fusion.block import FusedBlock, fuse_block, unit_call
from fp8cli.fusion.gathering import CannotFuseError, require, require_fusable_linear
from fp8cli.fusion.match import TracedBlock, traced_blocks
from fp8cli.fusion.numeric_check import numeric_mismatch
from fp8cli.fusion.program import Program
from fp8cli.fusion.structure import base_linear, describe_norm, is_known_linear
from fp8cli.fusion.units.base import Unit
from fp8cli.fusion.units.residual import LoneNorm
from fp8cli.hardware import target
from fp8cli.hardware.archs import arch_named
from fp8cli.plans.plan import Plan
from fp8cli.plans.recipes import FUSED_RECIPES, LinearGemms, fused_gemms

log = logging.getLogger(__name__)

NO_FUSED_RECIPE = f"none of its linears runs in {' or '.join(FUSED_RECIPES)}"


class Fusable(NamedTuple):
    block: nn.Module
    program: Program
    gemms: LinearGemms  # All linears in a block's units run the same way.


def fusable(traced: TracedBlock, planned: Mapping[nn.Module, LinearGemms], allowed: Collection[LinearGemms]) -> Fusable:
    """Match a block with the linears whose `planned` GEMMs are `allowed`, or raise CannotFuseError."""
    own = {name: planned[linear] for name, linear in traced.linears.items() if planned.get(linear) in allowed}
    require(own or not traced.linears, NO_FUSED_RECIPE)
    gemms = Counter(own.values()).most_common(1)[0][0] if own else LinearGemms()
    program = traced.program([name for name in own if own[name] == gemms], bool(own) and not gemms.forward)
    for linear in program.linears:
        require_fusable_linear(traced.block.get_submodule(linear.name))
    return Fusable(traced.block, program, gemms)


def fusable_blocks(model: nn.Module, plan: Plan) -> Iterator[Fusable]:
    return (found for _, found in _match_blocks(model, plan) if isinstance(found, Fusable))


def _match_blocks(model: nn.Module, plan: Plan) -> Iterator[tuple[nn.Module, Fusable | str]]:
    """Yield each block with its match, or with the reason that it has none."""
    planned = {model.get_submodule(layer.name): layer.products for layer in plan.float8_layers}
    planned = {x: gemms for x, gemms in planned.items() if is_known_linear(x) or not isinstance(x, Float8Layer)}
    for traced in traced_blocks(model):
        try:
            yield traced.block, fusable(traced, planned, fused_gemms(arch_named(plan.arch), plan.options.forward))
        except CannotFuseError as reason:
            yield traced.block, str(reason)


def fuse_blocks(model: nn.Module, plan: Plan) -> None:
    """Fuse the eligible blocks, after a numeric check if there is a GPU. Their layers must be converted first."""
    gpu, mismatches = None if plan.emulated else target.detect_gpu(), {}
    blocks = list(_match_blocks(model, plan))
    # The plan may have been made on a copy of the model, which had neither weights nor hooks.
    falls_short = sum(isinstance(found, Fusable) for _, found in blocks) < plan.prediction.fused_blocks
    for block, found in blocks:
        if isinstance(found, str):
            if falls_short and found not in plan.prediction.unfused_blocks:
                mismatches[found] = type(block).__name__
            continue
        _, program, gemms = found
        spec = make_spec(plan.arch, plan.emulated, gemms)._replace(decodes_in_bf16=plan.decodes_in_bf16)
        if gpu and (mismatch := numeric_mismatch(program, spec, probe_device(gpu))):
            mismatches[mismatch] = type(block).__name__
            notify_of_block(block, mismatch)
        else:
            fuse_block(block, spec, program, plan.options.recompute_mlp)
    for mismatch, name in mismatches.items():
        log.warning("Blocks such as a %s are not fused, and so are slower than predicted: %s.", name, mismatch)


def gemm_groups(block: nn.Module, unit: Unit) -> list[list[Any]]:
    """Return the linears of each of a unit's GEMMs, unwrapped from any adapters."""
    return [[base_linear(block.get_submodule(linear.name)) for linear in group] for group in unit.gemms]


def fused_units(model: nn.Module) -> Iterator[tuple[FusedBlock, Unit]]:
    for block in model.modules():
        if isinstance(block, FusedBlock) and isinstance(block.float8_fusion.program, Program):
            yield from ((block, unit) for unit in block.float8_fusion.program.units)


def fuse_norm(module: nn.Module, spec: Spec) -> bool:
    """Run a norm that is outside the blocks in the fused kernel, and return whether the module is such a norm."""
    weight, own_forward = module._parameters.get("weight"), module.forward
    info = describe_norm("", module, len(weight)) if weight is not None and weight.ndim == 1 else None
    if info is None:
        return False

    def forward(x: torch.Tensor) -> torch.Tensor:
        try:
            return LoneNorm(info, info.width).bind(unit_call(spec, x), {"": module})(x)[0]
        except CannotFuseError:
            return own_forward(x)

    module.forward = forward
    return True
