"""Collects a unit's weights and adapters for one fused call, or says why this call must run unfused."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from fp8cli.compat.hf_models import collects_attention_weights
from fp8cli.float8.frozen_linear import StoredWeight
from fp8cli.fusion.adapters import draw_masks
from fp8cli.fusion.projection import Projection, UnitCall
from fp8cli.fusion.structure import LinearInfo, Modules, NormInfo, base_linear, is_known_linear
from fp8cli.kernels.fused.normalizing import Norm


class CannotFuseError(Exception):
    """The reason that a block must run unfused, as a clause for a warning."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise CannotFuseError(reason)


def require_fusable(block: nn.Module, names: Sequence[str]) -> dict[str, Any]:
    """Return the modules that could be given a placeholder, by name, and refuse any that would notice.

    `names` are those of the modules that units stand in for. Other modules with parameters get only real tensors.
    """
    global_hooks = (all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks)
    require(not any((*global_hooks, all_modules._global_backward_hooks)), "every module has a hook")
    holders = _with_ancestors(tuple(names))
    found: dict[str, Any] = {}
    pending: list[tuple[str, Any, bool]] = [(name, child, False) for name, child in block._modules.items()]
    for name, module, is_in_unit in pending:
        if module is None or not (is_in_unit or name in holders or next(module.parameters(), None) is None):
            continue
        attributes, kind = module.__dict__, type(module).__name__
        hooks = attributes["_forward_hooks"]
        has_forward_hook = hooks and not all(map(collects_attention_weights, hooks.values()))
        has_backward_hook = attributes["_backward_hooks"] or attributes["_backward_pre_hooks"]
        if has_forward_hook or attributes["_forward_pre_hooks"] or has_backward_hook:
            raise CannotFuseError(f"its {kind} has a hook")
        if "forward" in attributes:
            raise CannotFuseError(f"the forward of its {kind} has been replaced")
        if attributes.get("_compiled_call_impl"):
            raise CannotFuseError(f"its {kind} is compiled on its own")
        if attributes.get("gradient_checkpointing") or "_checkpoint_wrapped_module" in attributes["_modules"]:
            raise CannotFuseError(f"its {kind} is checkpointed on its own")
        if not is_in_unit:
            found[name] = module
        children = attributes["_modules"].items()
        pending += [(f"{name}.{key}", child, is_in_unit or name in names) for key, child in children]
    require(found.keys() >= set(names), "its modules have been replaced")
    return found


@functools.cache
def _with_ancestors(names: tuple[str, ...]) -> set[str]:
    return {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}


def require_fusable_linear(module: nn.Module) -> None:
    """Run the checks that need no input, so that a plan does not count on a block that would always fall back."""
    linear = base_linear(module)
    assert linear
    require(linear.weight.dtype not in (torch.float16, torch.float64), "it runs in neither bfloat16 nor float32")
    if module is not linear:
        _adapter(module)


def require_plain(tensors: Sequence[torch.Tensor | None], x: torch.Tensor) -> None:
    """Require ordinary contiguous tensors on x's device, which rules out DTensors and other subclasses."""
    for tensor in tensors:
        if tensor is not None:
            is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and tensor.is_contiguous()
            require(is_plain and tensor.device == x.device, "a weight is split, wrapped or on another device")


def gather_norm(call: UnitCall, modules: Modules, info: NormInfo) -> Norm:
    norm = info.of(modules)
    shapes = [tensor.shape for tensor in norm[:2] if tensor is not None]
    require(shapes == [(info.width,)] * len(info.parameters), "a norm's weight is not a parameter")
    require_plain(norm[:2], call.like)
    is_mixed = call.dtype != call.like.dtype
    require(norm.weight is None or norm.weight.dtype == call.dtype or is_mixed, "its norms have another dtype")
    return norm


def gather(call: UnitCall, modules: Modules, infos: Sequence[LinearInfo]) -> Projection:
    """Collect linears that share an input, and their adapters, into a Projection."""
    spec, x, dtype, wrappers = call.spec, call.like, call.dtype, [modules[info.name] for info in infos]
    linears: list[Any] = [base_linear(wrapper) for wrapper in wrappers]
    are_stored = {isinstance(linear, StoredWeight) for linear in linears}
    is_alike = len(are_stored) == 1 and all(is_known_linear(linear) and linear.float8 == spec for linear in linears)
    require(is_alike, "its layers do not all run in the same float8")
    weights, biases = ([linear._parameters.get(name) for linear in linears] for name in ("weight", "bias"))
    require(all(weight is not None for weight in weights), "a weight is not a parameter")
    require_plain(weights + biases, x)
    sizes = [(*weight.shape, bias is not None) for weight, bias in zip(weights, biases, strict=True)]
    require(sizes == [(x.out_features, x.in_features, x.has_bias) for x in infos], "its modules have been replaced")
    call.observed.extend(weights)
    bias = biases[0] if len(biases) == 1 or biases[0] is None else torch.cat(biases)
    adapters = _adapters(wrappers, linears, dtype, call.is_exact)
    if are_stored == {False}:
        is_autocast = torch.is_autocast_enabled(x.device.type)
        dtypes_match = all(w.dtype == weights[0].dtype and (is_autocast or w.dtype == dtype) for w in weights)
        require(dtypes_match, "dtypes differ")
        return Projection(*weights)._replace(bias=bias, **adapters)
    # Frozen weights that were quantized together share a scale and are adjacent in memory.
    scale, width = linears[0].weight_scale, weights[0].shape[1]
    require(all(linear.weight_scale is scale for linear in linears), "its weights were not quantized together")
    stack = weights[0].as_strided((sum(len(weight) for weight in weights), width), (width, 1))
    return Projection(stack, bias=bias, frozen_scale=scale, **adapters)


def _adapters(wrappers: Sequence[Any], linears: Sequence[Any], dtype: torch.dtype, is_exact: bool) -> dict[str, Any]:
    """Merge the LoRA adapters into A [all ranks, I] and a scaled, block-diagonal B [all O, all ranks], if any."""
    found = [x.float8_lora() if outer is x else _adapter(outer) for outer, x in zip(wrappers, linears, strict=True)]
    present = [adapter for adapter in found if adapter]
    if not present:
        return {}
    require(
        not (is_exact and any(adapter[3] for adapter in present)), "its adapters have dropout, and it must be exact"
    )
    down, scalings = present[0][0], [adapter[2] if adapter else 1.0 for adapter in found]
    require(down.dtype == dtype or torch.is_autocast_enabled(down.device.type), "its adapters have another dtype")
    require_plain([weight for adapter in present for weight in adapter[:2]], linears[0].weight)
    ups = [
        adapter[1] if adapter else down.new_empty(len(linear.weight), 0)
        for adapter, linear in zip(found, linears, strict=True)
    ]
    down = down if len(present) == 1 else torch.cat([adapter[0] for adapter in present])
    up = ups[0] * scalings[0] if len(ups) == 1 else _ScaledDiagonal.apply(scalings, *ups)
    masks = draw_masks([len(adapter[0]) for adapter in present], [adapter[3] for adapter in present], down.device)
    return {"lora_a": down.to(dtype), "lora_b": up.to(dtype), "lora_masks": masks}


class _ScaledDiagonal(torch.autograd.Function):
    """`torch.block_diag` of the blocks, each times its scaling, with half the kernel launches."""

    @staticmethod
    def forward(ctx: Any, scalings: Sequence[float], *blocks: torch.Tensor) -> torch.Tensor:
        ctx.scalings, ctx.sizes = scalings, tuple(zip(*(block.shape for block in blocks), strict=True))
        out = blocks[0].new_zeros(*map(sum, ctx.sizes))
        for block, scaling, target in zip(blocks, scalings, _diagonal(out, *ctx.sizes), strict=True):
            torch.mul(block, scaling, out=target)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, *map(torch.mul, _diagonal(gradient, *ctx.sizes), ctx.scalings)


def _diagonal(matrix: torch.Tensor, heights: Sequence[int], widths: Sequence[int]) -> list[torch.Tensor]:
    return [rows.split_with_sizes(widths, 1)[index] for index, rows in enumerate(matrix.split_with_sizes(heights))]


def _adapter(wrapper: Any) -> tuple[torch.Tensor, torch.Tensor, float, float] | None:
    """Return (A [rank, I], B [O, rank], scaling, dropout) of a peft layer's active LoRA, or None if it has none."""
    cls = type(wrapper)
    require((cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "Linear"), "a layer has an unknown wrapper")
    require(not wrapper.merged, "its adapters are merged")
    names = [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if not names:
        return None
    down, up, dropout = (part[names[0]] for part in (wrapper.lora_A, wrapper.lora_B, wrapper.lora_dropout))
    is_plain = len(names) == 1 and names[0] not in wrapper.lora_variant and up.bias is None
    require(is_plain and type(down) is type(up) is nn.Linear, "its adapters are not one plain LoRA")
    is_usual = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and dropout.p < 1)
    require(is_usual, "its adapters' dropout is unusual")
    return down.weight, up.weight, wrapper.scaling[names[0]], getattr(dropout, "p", 0.0) * dropout.training
