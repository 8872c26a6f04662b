"""Stacked experts as transformers' registry of implementations describes them."""

from typing import Any, NamedTuple

import torch
from torch import nn

from fp8cli.compat.hf_experts import dispatches_to_registry, has_custom_gate
from fp8cli.model.activations import Gate, describe_gate


class ExpertStack(NamedTuple):
    """The shapes of stacked experts, each of which has an up (or gate and up) and a down projection."""

    experts: int
    projections: tuple[tuple[int, int], tuple[int, int]]  # the in and out features of each
    has_own_gate: bool  # The model overrides the registry's activation.
    gate: Gate | None = None  # This is set if the fused kernels have the activation.


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weights_of(module: Any) -> list[Any]:
    """Return a layer's weights: one for a linear, or the stacks of experts. The first identifies the layer."""
    if is_in_registry(module):
        return [getattr(module, name, None) for name in projection_names(module)]
    weight = getattr(module, "weight", None)
    return [weight] if weight is not None else own_stacks(module) or [None]


def own_stacks(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that may hold experts which are outside the registry."""
    return [x for name, x in module.named_parameters(recurse=False) if x.ndim >= 2 and "bias" not in name]


def is_in_registry(module: nn.Module) -> bool:
    cls: type = type(module)
    return "has_gate" in vars(module) and dispatches_to_registry(cls)


def stack_of(module: Any) -> ExpertStack | None:
    """Return the shapes of a module's stacked experts, or None unless it has the registry's layout."""
    weights = weights_of(module) if is_in_registry(module) else []
    if not weights or not all(isinstance(weight, torch.Tensor) and weight.ndim == 3 for weight in weights):
        return None
    first, second = ((x.shape[1], x.shape[2]) if module.is_transposed else (x.shape[2], x.shape[1]) for x in weights)
    return ExpertStack(len(weights[0]), (first, second), has_custom_gate(module), describe_gate(module))
