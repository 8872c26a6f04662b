"""Finds the reason, if there is one, why a layer can never be converted."""

import re
from collections.abc import Collection

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8cli.compat.fsdp import is_gathered_for_use
from fp8cli.compat.hf_experts import is_expert_parallel
from fp8cli.compat.modules import children_of, original_class
from fp8cli.compat.peft_experts import is_param_wrapper
from fp8cli.hardware.archs import dtype_name
from fp8cli.model.experts import is_in_registry, weights_of
from fp8cli.model.linear_subclasses import computes_linear
from fp8cli.model.sites import EXPERT_COUNT, ModuleSite
from fp8cli.model.usage import reader_of_weight

UNKNOWN_CLASS = "is not a class whose forward is known"
_KNOWN_EXPERT_FLAGS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
_TRAINABLE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def obstacle_of_linear(
    site: ModuleSite, weight: torch.Tensor, out_features: int, known: Collection[type]
) -> str | None:
    module, parts = site.module, site.name.split(".")
    steps = list(zip(site.ancestors, parts, strict=False))
    if re.search(r"(^|\.)lora_[ab](\.|$)", site.name, re.IGNORECASE) or any(
        part in getattr(ancestor, "adapter_layer_names", ()) for ancestor, part in steps
    ):
        return "adapter: stays in bf16"
    if _is_router(site, out_features):
        return "router: stays in bf16, as rounding would change which experts are chosen"
    if obstacle := _weight_obstacle(site, weight):
        return obstacle
    if (reader := reader_of_weight(site.ancestors, parts)) is not None:
        return f"{type(reader).__name__} reads its .weight in place of calling it"
    cls = original_class(module)
    if cls not in (Conv1D, *known) and not computes_linear(cls):
        return f"{cls.__name__} {UNKNOWN_CLASS}"
    return _replaced_forward(module)


def obstacle_of_experts(site: ModuleSite) -> str | None:
    module, in_registry = site.module, is_in_registry(site.module)
    # Only our implementation in the registry can run peft's adapters beside the weights.
    is_wrapped = site.name.endswith(".base_layer") and not (in_registry and is_param_wrapper(site.ancestors[-1]))
    if is_wrapped or "parametrizations" in children_of(module):
        return "an adapter is added into its weights, where float8 would round it away"
    if is_expert_parallel(module):
        return "its experts are split over GPUs"
    flags = (key for key, value in vars(module).items() if key.startswith(("has_", "is_")) and value is True)
    if in_registry and (unknown := next((key for key in flags if key not in _KNOWN_EXPERT_FLAGS), None)):
        return f"it has a setting that this release does not know ({unknown})"
    obstacles = (_weight_obstacle(site, weight) for weight in weights_of(module))
    return next(filter(None, obstacles), None) or _replaced_forward(module)


def _weight_obstacle(site: ModuleSite, weight: torch.Tensor) -> str | None:
    is_plain = type(weight) in (nn.Parameter, torch.Tensor) or is_gathered_for_use(weight, site.lineage)
    if weight.dtype not in _TRAINABLE_DTYPES or not is_plain:
        return f"quantized or wrapped weight ({type(weight).__name__}, {dtype_name(weight.dtype)})"
    return None if weight.numel() else "it has no weights"


def _replaced_forward(module: nn.Module) -> str | None:
    return "its forward has been replaced, as device_map does" if "forward" in vars(module) else None


def _is_router(site: ModuleSite, out_features: int) -> bool:
    leaf = site.name.rpartition(".")[2]
    classes = [type(module).__name__ for module in (*site.ancestors[-1:], site.module)]
    if "router" in leaf or leaf == "shared_expert_gate" or any(re.search("Router|TopKGat", name) for name in classes):
        return True
    if leaf not in ("gate", "wg"):
        return False
    # Some dense MLPs have a `gate` too; a router has experts beside it, or one output for each.
    is_beside_experts = any(hasattr(parent, "experts") for parent in site.ancestors[-2:])
    return is_beside_experts or out_features == site.setting(EXPERT_COUNT)
