"""Finds the blocks that can be fused, and fuses those whose layers have been converted alike."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from fp8cli.float8.probe import probe_device
from fp8cli.float8.spec import make_spec
from fp8cli.fusion.block import fuse_block
from fp8cli.fusion.formula import call_convention_of
from fp8cli.fusion.gathering import could_run_fused
from fp8cli.fusion.numeric_check import numeric_mismatch
from fp8cli.fusion.structure import CallConvention, Parts, parts_of
from fp8cli.hardware import target
from fp8cli.hardware.archs import arch_named
from fp8cli.plans.plan import Plan
from fp8cli.plans.recipes import fused_gemms

log = logging.getLogger(__name__)


class Fusable(NamedTuple):
    name: str
    block: nn.Module
    parts: Parts
    convention: CallConvention


def fusable_blocks(model: nn.Module) -> Iterator[Fusable]:
    for name, block in model.named_modules():
        # A forward that was set on the block has been bound to its old class.
        parts = None if "forward" in vars(block) else parts_of(block)
        if parts and (convention := call_convention_of(block)) and could_run_fused(block, parts):
            yield Fusable(name, block, parts, convention)


def fuse_blocks(model: nn.Module, plan: Plan) -> None:
    """The plan's layers must have been converted."""
    specs = {make_spec(plan.arch, plan.emulated, gemms) for gemms in fused_gemms(arch_named(plan.arch))}
    faults = {}
    for name, block, parts, convention in fusable_blocks(model):
        spec, *others = {vars(linear).get("float8") for linear in parts.linears}
        if others or spec is None or spec not in specs:
            continue
        gpu = None if plan.emulated else target.detect_gpu()
        if gpu and (fault := numeric_mismatch(block, spec, convention, probe_device(gpu))):
            faults[fault] = name
        else:
            fuse_block(block, spec, convention, plan.options.recompute_mlp)
    for fault, name in faults.items():
        log.warning("Blocks such as %s are not fused, and so are slower than predicted: %s.", name, fault)
