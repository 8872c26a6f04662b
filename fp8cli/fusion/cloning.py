"""Clones a block with random weights, to test its code whatever the real weights' values, dtype and device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from fp8cli.compat.fsdp import unwrapped_class
from fp8cli.fusion.structure import parts_of

_DUMMY_ATTENTION = "fp8cli_dummy"


def dummy_attention(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **arguments: Any
) -> tuple[torch.Tensor, None]:
    """Mix query, key and value [B, heads, S, D] so that every element counts. Save the rest in `module.received`."""
    vars(module)["received"] = {"attention_mask": mask, **arguments}
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    return (query + key.flip(-1) + value.flip(-2)).transpose(1, 2), None


AttentionInterface.register(_DUMMY_ATTENTION, dummy_attention)


def random_like(shape: tuple[int, ...], device: torch.device | str, dtype: torch.dtype, seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device, dtype=dtype)


def clone_with_random_weights(
    module: nn.Module, make_linear: Callable[[nn.Linear, int], nn.Module], device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """Clone `module` in training mode, without hooks or adapters. `make_linear(layer, seed)` builds each linear."""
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
            config._attn_implementation_internal = _DUMMY_ATTENTION
        for name, weight in original.named_parameters(recurse=False):
            values = 1 + random_like(tuple(weight.shape), device, dtype, next(seeds)) / 4
            clone.register_parameter(name, nn.Parameter(values))
        for name, child in original.named_children():
            clone.add_module(name, copy_of(child))
        return clone

    return copy_of(module)
