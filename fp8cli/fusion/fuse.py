"""Finds the blocks that can be fused, and fuses those whose linears were all converted to the same Spec."""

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
    """Yield the blocks that compute Llama's formula and have nothing that would make them fall back."""
    for name, block in model.named_modules():
        # A `forward` set on the instance is bound to the old class, and would bypass the fused one.
        parts = None if "forward" in vars(block) else parts_of(block)
        if parts and (convention := call_convention_of(block)) and could_run_fused(block, parts):
            yield Fusable(name, block, parts, convention)


def fuse_blocks(model: nn.Module, plan: Plan) -> None:
    """Fuse the eligible blocks, after a numeric check if there is a GPU. Their layers must be converted first."""
    specs = {make_spec(plan.arch, plan.emulated, gemms) for gemms in fused_gemms(arch_named(plan.arch))}
    mismatches = {}
    for name, block, parts, convention in fusable_blocks(model):
        spec, *others = {vars(linear).get("float8") for linear in parts.linears}
        if others or spec is None or spec not in specs:
            continue
        gpu = None if plan.emulated else target.detect_gpu()
        if gpu and (mismatch := numeric_mismatch(block, spec, convention, probe_device(gpu))):
            mismatches[mismatch] = name
        else:
            fuse_block(block, spec, convention, plan.options.recompute_mlp)
    for mismatch, name in mismatches.items():
        log.warning("Blocks such as %s are not fused, and so are slower than predicted: %s.", name, mismatch)
