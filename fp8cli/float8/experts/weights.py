"""The tensors of one projection of stacked experts: its weight, bias and adapters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8cli.hardware.archs import OCP, arch_named
from fp8cli.kernels.cast.tensorwise import SMALLEST_AMAX, amax_of, multiplied
from fp8cli.model.experts import projection_names

# A projection's LoRA factors, by the name of its weight: A [E, rank, I], and B [E, rank, O], transposed and scaled.
Adapters = Mapping[str, tuple[torch.Tensor, torch.Tensor]]


class StackedProjection(NamedTuple):
    """One projection's tensors, or their gradients, or their `needs_input_grad` flags. Most may be None."""

    weight: Any  # [E, O, I], or [E, I, O] if the experts are transposed
    frozen_scale: Any = None  # float32 [], if the weight is stored in float8
    bias: Any = None  # [E, O]
    lora_a: Any = None
    lora_b: Any = None


def stored_dtype(arch: str) -> torch.dtype:
    """Return the float8 dtype of frozen experts, whose Parameters hold its bytes as int8."""
    return getattr(torch, (arch_named(arch).dtypes or OCP)[0])


def store_in_float8(module: Any, arch: str, device: torch.device) -> None:
    """Replace both weights, irreversibly, with float8 stacks [E, O, I] on `device`, each under one scale.

    The scale is a power of two, so that weights which came from MXFP4 are kept exactly.
    """
    dtype = stored_dtype(arch)
    for name in projection_names(module):
        weight = getattr(module, name).detach()
        matrices = weight.mT if module.is_transposed else weight
        scale = (amax_of(weight).clamp(min=SMALLEST_AMAX) / torch.finfo(dtype).max).log2().ceil().exp2().to(device)
        stack = torch.empty(matrices.shape, dtype=dtype, device=device)
        for target, matrix in zip(stack, matrices, strict=True):
            target.copy_(multiplied(matrix.to(device), 1 / scale, dtype))
        setattr(module, name, nn.Parameter(stack.view(torch.int8), requires_grad=False))
        module.register_buffer(f"{name}_frozen_scale", scale, persistent=False)
    module.is_transposed = False


def projections_of(module: Any, adapters: Adapters) -> list[StackedProjection]:
    """Return the up (or gate and up) projection, and the down projection."""
    projections = []
    for name in projection_names(module):
        weight, scale = getattr(module, name), getattr(module, f"{name}_frozen_scale", None)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        projections.append(StackedProjection(weight, scale, bias, *adapters.get(name, ())))
    return projections
