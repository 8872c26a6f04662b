"""Collects a block's weights and adapters for one fused call, or says why this call must run unfused."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fp8cli.float8.frozen_linear import Float8StoredLinear
from fp8cli.float8.linear import Float8Linear
from fp8cli.float8.spec import Spec
from fp8cli.fusion.projection import Projection
from fp8cli.fusion.structure import Parts


class CannotFuseError(Exception):
    """The reason that a block must run unfused, as a clause for a warning."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise CannotFuseError(reason)


def require_fusable(block: nn.Module, parts: Parts) -> None:
    """Reject eager attention, hooks and replaced forwards, since the fused path calls no submodule."""
    require(parts.attention.config._attn_implementation in ALL_ATTENTION_FUNCTIONS, "its attention is eager")
    global_hooks = (all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks)
    require(not any((*global_hooks, all_modules._global_backward_hooks)), "every module has a hook")
    submodules: list[Any] = list(block._modules.values())
    for module in submodules:
        if module is not None:
            attributes = module.__dict__
            has_forward_hook = attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]
            if has_forward_hook or attributes["_backward_hooks"] or attributes["_backward_pre_hooks"]:
                raise CannotFuseError(f"its {type(module).__name__} has a hook")
            if "forward" in attributes:
                raise CannotFuseError(f"the forward of its {type(module).__name__} has been replaced")
            submodules += attributes["_modules"].values()


def could_run_fused(block: nn.Module, parts: Parts) -> bool:
    """Run the checks that need no input, so that a plan does not count on a block that would always fall back."""
    try:
        require_fusable(block, parts)
        for wrapper, linear in zip(parts.projections, parts.linears, strict=True):
            require(linear.weight.dtype not in (torch.float16, torch.float64), "its weights have another dtype")
            if wrapper is not linear:
                _adapter(wrapper)
    except CannotFuseError:
        return False
    return True


def require_plain(tensors: Sequence[torch.Tensor | None], x: torch.Tensor) -> None:
    """Require ordinary contiguous tensors on x's device, which rules out DTensors and other subclasses."""
    for tensor in tensors:
        if tensor is not None:
            is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and tensor.is_contiguous()
            require(is_plain and tensor.device == x.device, "a weight is split, wrapped or on another device")


def gather(
    wrappers: Sequence[Any], linears: Sequence[Any], spec: Spec, x: torch.Tensor, dtype: torch.dtype
) -> Projection:
    """Collect linears that share an input into a Projection. `wrappers` are the linears or their peft layers."""
    classes = {type(linear) for linear in linears}
    is_alike = classes in ({Float8Linear}, {Float8StoredLinear}) and all(linear.float8 == spec for linear in linears)
    require(is_alike, "its layers do not all run in the same float8")
    weights, biases = ([linear._parameters.get(name) for linear in linears] for name in ("weight", "bias"))
    require(all(weight is not None for weight in weights), "a weight is not a parameter")
    require_plain(weights + biases, x)
    bias = biases[0] if len(biases) == 1 or biases[0] is None else torch.cat(biases)
    adapters = _adapters(wrappers, linears, dtype)
    if classes == {Float8Linear}:
        is_autocast = torch.is_autocast_enabled(x.device.type)
        dtypes_match = all(w.dtype == weights[0].dtype and (is_autocast or w.dtype == dtype) for w in weights)
        require(dtypes_match, "dtypes differ")
        return Projection(*weights)._replace(bias=bias, lora_a=adapters[0], lora_b=adapters[1])
    # Frozen weights that were quantized together share a scale and are adjacent in memory.
    scale, width = linears[0].weight_scale, weights[0].shape[1]
    require(all(linear.weight_scale is scale for linear in linears), "its weights were not quantized together")
    stack = weights[0].as_strided((sum(len(weight) for weight in weights), width), (width, 1))
    return Projection(stack, None, None, bias, *adapters, scale)


def _adapters(wrappers: Sequence[Any], linears: Sequence[Any], dtype: torch.dtype) -> tuple[Any, Any]:
    """Merge the LoRA adapters into A [all ranks, I] and a scaled, block-diagonal B [all O, all ranks], if any."""
    found = [None if outer is linear else _adapter(outer) for outer, linear in zip(wrappers, linears, strict=True)]
    present = [adapter for adapter in found if adapter]
    if not present:
        return None, None
    down, _, scaling = present[0]
    require(all(adapter[2] == scaling for adapter in present), "its adapters are scaled differently")
    require(down.dtype == dtype or torch.is_autocast_enabled(down.device.type), "its adapters have another dtype")
    require_plain([weight for adapter in present for weight in adapter[:2]], linears[0].weight)
    ups = [
        adapter[1] if adapter else down.new_empty(linear.out_features, 0)
        for adapter, linear in zip(found, linears, strict=True)
    ]
    down = down if len(present) == 1 else torch.cat([adapter[0] for adapter in present])
    up = ups[0] * scaling if len(ups) == 1 else _ScaledDiagonal.apply(scaling, *ups)
    return down.to(dtype), up.to(dtype)


class _ScaledDiagonal(torch.autograd.Function):
    """`torch.block_diag(*blocks) * scaling`, with half the kernel launches."""

    @staticmethod
    def forward(ctx: Any, scaling: float, *blocks: torch.Tensor) -> torch.Tensor:
        ctx.scaling, ctx.sizes = scaling, tuple(zip(*(block.shape for block in blocks), strict=True))
        out = blocks[0].new_zeros(*map(sum, ctx.sizes))
        for block, target in zip(blocks, _diagonal(out, *ctx.sizes), strict=True):
            torch.mul(block, scaling, out=target)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, *(part * ctx.scaling for part in _diagonal(gradient, *ctx.sizes))


def _diagonal(matrix: torch.Tensor, heights: Sequence[int], widths: Sequence[int]) -> list[torch.Tensor]:
    return [rows.split_with_sizes(widths, 1)[index] for index, rows in enumerate(matrix.split_with_sizes(heights))]


def _adapter(wrapper: Any) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    """Return (A [rank, I], B [O, rank], scaling) of a peft layer's active LoRA, or None if it has none."""
    cls = type(wrapper)
    require((cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "Linear"), "a layer has an unknown wrapper")
    require(not wrapper.merged, "its adapters are merged")
    names = [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if not names:
        return None
    down, up, dropout = (part[names[0]] for part in (wrapper.lora_A, wrapper.lora_B, wrapper.lora_dropout))
    is_plain = len(names) == 1 and names[0] not in wrapper.lora_variant and up.bias is None
    require(is_plain and type(down) is type(up) is nn.Linear, "its adapters are not one plain LoRA")
    require(type(dropout) is nn.Identity, "its adapters have dropout")
    return down.weight, up.weight, wrapper.scaling[names[0]]
