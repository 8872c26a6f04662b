"""The plan may spend spare memory on speed, by its estimate. These see whether the memory is really there."""

import torch
from torch import nn

from fp8cli.plans.plan import Plan

_MOST_OF_SPARE = 0.6


def spare_bytes(device: torch.device) -> int:
    """Beyond the peak so far, and whatever other processes hold."""
    if device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


def passing_bytes(device: torch.device, model: nn.Module) -> int:
    """The most that a step has held beside the weights."""
    return torch.cuda.max_memory_allocated(device) - sum(parameter.nbytes for parameter in model.parameters())


def weights_to_cache(model: nn.Module, plan: Plan, micro_batches: int, spare: int) -> list[nn.Parameter]:
    """Those whose casts are used again: frozen ones, and all with accumulation."""
    weights = [
        model.get_submodule(layer.name).get_parameter("weight")
        for layer in plan.float8_layers
        if layer.kind != "experts"
    ]
    weights = [weight for weight in weights if micro_batches > 1 or not weight.requires_grad]
    return weights if plan.prediction.caches_casts and cast_bytes(weights) <= _MOST_OF_SPARE * spare else []


def cast_bytes(weights: list[nn.Parameter]) -> int:
    return 2 * sum(weight.numel() for weight in weights)
