"""Checks the fused kernels on the local GPU, at a block's real widths, against the block's own forward in bf16."""

import logging
from typing import Any

import torch
from torch import nn

from fp8cli.errors import caused_by, first_line
from fp8cli.float8.linear import Float8Linear
from fp8cli.float8.probe import isolated_torch_state
from fp8cli.float8.spec import Spec
from fp8cli.fusion.block import fuse_block
from fp8cli.fusion.cloning import clone_with_random_weights, random_like
from fp8cli.fusion.structure import CallConvention, parts_of

log = logging.getLogger(__name__)

TOKENS = 144  # more than one tile
# Float8 rounding leaves a relative error of about 0.14 in the gradients that pass through the most GEMMs.
MAX_RELATIVE_ERROR = 0.25

_faults: dict[Any, str | None] = {}


def numeric_mismatch(block: nn.Module, spec: Spec, convention: CallConvention, device: torch.device) -> str | None:
    """Return why the fused block fails the check, or None. The result is cached by spec, device and shapes."""
    key = (spec, device, *((name, weight.shape) for name, weight in block.named_parameters()))
    if key not in _faults:
        try:
            with isolated_torch_state(device):
                _faults[key] = _compare(block, spec, convention, device)
        except Exception as error:
            if caused_by(error, torch.OutOfMemoryError):
                return "there is no memory left to try it"
            log.debug("The fused block failed", exc_info=True)
            _faults[key] = first_line(error)
    return _faults[key]


def _compare(block: nn.Module, spec: Spec, convention: CallConvention, device: torch.device) -> str | None:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    def random_linear(like: nn.Linear, seed: int) -> nn.Linear:
        linear = nn.Linear(like.in_features, like.out_features, like.bias is not None, device="meta")
        for name, empty in list(linear.named_parameters()):
            values = random_like(tuple(empty.shape), device, dtype, seed).mul_(like.in_features**-0.5)
            setattr(linear, name, nn.Parameter(values, like.weight.requires_grad))
        return linear

    clone = clone_with_random_weights(block, random_linear, device, dtype)
    parts = parts_of(clone)
    assert parts
    x, dy = random_like((2, 1, TOKENS, parts.linears[0].in_features), device, dtype, 20)
    angle = random_like((1, TOKENS, parts.attention.head_dim), device, dtype, 21)
    inputs = {"input": x.requires_grad_(), **{name: p for name, p in clone.named_parameters() if p.requires_grad}}

    def results() -> list[torch.Tensor]:
        y = clone.forward(x, position_embeddings=(angle.cos(), angle.sin()))
        return [y.detach() - x.detach(), *torch.autograd.grad(y, list(inputs.values()), dy)]

    expected = results()
    for linear in parts.linears:
        linear.__class__, linear.float8 = Float8Linear, spec
    fuse_block(clone, spec, convention, recomputes_mlp=False)
    errors = [got.sub_(want).norm() / want.norm() for got, want in zip(results(), expected, strict=True)]
    for what, error in zip(["the output", *(f"the gradient of {name}" for name in inputs)], errors, strict=True):
        if not error <= MAX_RELATIVE_ERROR:
            return f"{what} is off by {error:.0%}"
    return None if clone.ran_fused else "it did not run fused"
