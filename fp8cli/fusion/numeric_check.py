"""Checks a unit's kernels on the local GPU, at its real widths, against its formula in bf16."""

import functools
import logging
from typing import Any

import torch
from torch import nn

from fp8cli.errors import caused_by, first_line
from fp8cli.float8.linear import Float8Linear
from fp8cli.float8.probe import isolated_torch_state
from fp8cli.float8.spec import Spec
from fp8cli.fusion.block import unit_call
from fp8cli.fusion.cloning import random_like
from fp8cli.fusion.graph import Shape, sized
from fp8cli.fusion.program import Program
from fp8cli.fusion.structure import LinearInfo, NormInfo
from fp8cli.fusion.units.base import Unit

log = logging.getLogger(__name__)

TOKENS = 144  # more than one tile
# Float8 rounding leaves a relative error of about 0.09 in an MLP's gradients, and bf16's about 0.005 elsewhere.
MAX_FLOAT8_ERROR, MAX_ERROR = 0.2, 0.03


def numeric_mismatch(program: Program, spec: Spec, device: torch.device) -> str | None:
    """Return why one of the program's units fails the check, or None."""
    for unit, numbers, _, _ in program.matches:
        inputs = tuple((program.shapes[number], number not in program.constant) for number in numbers)
        try:
            if mismatch := _check(unit, inputs, spec, device):
                return f"in its {unit.label}, {mismatch}"
        except Exception as error:
            if caused_by(error, torch.OutOfMemoryError):
                return "there is no memory left to try it"
            log.debug("A fused unit failed", exc_info=True)
            return f"its {unit.label} fails: {first_line(error)}"
    return None


@functools.cache
def _check(unit: Unit, shapes: tuple[tuple[Shape, bool], ...], spec: Spec, device: torch.device) -> str | None:
    dtype, seeds = torch.bfloat16 if device.type == "cuda" else torch.float32, iter(range(100))

    def random(*shape: int) -> torch.Tensor:
        return random_like(shape, device, dtype, next(seeds))

    def module_for(part: LinearInfo | NormInfo) -> nn.Module:
        if isinstance(part, NormInfo):
            norm = nn.Module()
            for name in part.parameters:
                norm.register_parameter(name, nn.Parameter(1 + random(part.width) / 4))
            norm.forward = functools.partial(unit.normed, {part.name: norm})
            return norm
        linear = nn.Linear(part.in_features, part.out_features, part.has_bias, device="meta")
        for name, empty in list(linear.named_parameters()):
            setattr(linear, name, nn.Parameter(random(*empty.shape).mul_(part.in_features**-0.5)))
        return linear

    with isolated_torch_state(device):
        modules: dict[str, Any] = {part.name: module_for(part) for part in unit.parts}
        inputs = [random(*sized(shape, 1, TOKENS)).requires_grad_(needs_grad) for shape, needs_grad in shapes]
        leaves = {f"input {index}": x for index, x in enumerate(inputs) if x.requires_grad}
        leaves |= {f"{name}.{key}": p for name, module in modules.items() for key, p in module.named_parameters()}
        outputs = unit.formula(modules, *inputs)
        gradients = [random(*output.shape) for output in outputs]
        expected = [*outputs, *torch.autograd.grad(outputs, list(leaves.values()), gradients)]
        for group in unit.gemms:
            for linear in group:
                modules[linear.name].__class__, modules[linear.name].float8 = Float8Linear, spec
        outputs = unit.bind(unit_call(spec, random(1, 1, 1)), modules)(*inputs)
        actual = [*outputs, *torch.autograd.grad(outputs, list(leaves.values()), gradients)]
        labels = ["the output"] * len(outputs) + [f"the gradient of {name}" for name in leaves]
        for label, got, want in zip(labels, actual, expected, strict=True):
            error = ((got - want).norm() / want.norm()).item()
            if not error <= (MAX_FLOAT8_ERROR if unit.gemms else MAX_ERROR):
                return f"{label} is off by {error:.0%}"
    return None
