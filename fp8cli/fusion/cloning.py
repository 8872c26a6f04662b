"""A block's own code around other weights, so that it can be tried whatever its real ones are, and wherever."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from fp8cli.compat.fsdp import unwrapped_class
from fp8cli.fusion.structure import parts_of

_STAND_IN = "fp8cli_stand_in"


def stand_in_attention(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **arguments: Any
) -> tuple[torch.Tensor, None]:
    """Depends on every input element, and leaves what it was given in `module.seen`."""
    vars(module)["seen"] = {"attention_mask": mask, **arguments}
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    return (query + key.flip(-1) + value.flip(-2)).transpose(1, 2), None


AttentionInterface.register(_STAND_IN, stand_in_attention)


def random_like(shape: tuple[int, ...], device: torch.device | str, dtype: torch.dtype, seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device, dtype=dtype)


def clone_with_random_weights(
    module: nn.Module, make_linear: Callable[[nn.Linear, int], nn.Module], device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """In training mode, with no hooks and no adapters. `make_linear` gets a layer and a seed."""
    parts = parts_of(module)
    linears = {} if parts is None else dict(zip(parts.projections, enumerate(parts.linears), strict=True))
    seeds = iter(range(100, 1000))

    def copy_of(original: nn.Module) -> nn.Module:
        if original in linears:
            seed, linear = linears[original]
            return make_linear(linear, seed)
        cls = unwrapped_class(original)
        clone: nn.Module = object.__new__(vars(cls).get("plain_class", cls))
        nn.Module.__init__(clone)
        for name, value in vars(original).items():
            if name not in vars(clone) and name not in ("forward", "_compiled_call_impl"):
                vars(clone)[name] = value
        if config := vars(clone).get("config"):
            vars(clone)["config"] = config = copy.copy(config)
            config._attn_implementation_internal = _STAND_IN
        for name, weight in original.named_parameters(recurse=False):
            values = 1 + random_like(tuple(weight.shape), device, dtype, next(seeds)) / 4
            clone.register_parameter(name, nn.Parameter(values))
        for name, child in original.named_children():
            clone.add_module(name, copy_of(child))
        return clone

    return copy_of(module)
