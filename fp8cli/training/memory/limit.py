"""Holds torch's allocator to `--max-memory`, and measures the room that is left under it."""

import os

import torch

from fp8cli.compat.torch_ops import set_allocator_settings
from fp8cli.planner.memory import GIB
from fp8cli.plans.plan import Plan

_TIGHT_SHARE = 0.75  # of the limit


def hold_to_limit(plan: Plan, device: torch.device) -> None:
    """Apply the plan's limit. Where memory is tight, let segments grow, which leaves the allocator little slack."""
    if device.type != "cuda":
        return
    is_tight = plan.prediction.memory_gib > _TIGHT_SHARE * plan.prediction.fit.limit_gib
    if is_tight and not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        set_allocator_settings("expandable_segments:True")
    if plan.options.max_memory:
        torch.cuda.empty_cache()
        share = plan.options.max_memory * GIB / torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), _index(device))


def spare_bytes(device: torch.device) -> int:
    """Return the GPU memory, within the limit, that neither this process's peak so far nor another has taken."""
    if device.type != "cuda":
        return 0
    allowed = int(torch.cuda.get_per_process_memory_fraction(_index(device)) * torch.cuda.mem_get_info(device)[1])
    return min(_free_bytes(device) + torch.cuda.memory_reserved(device), allowed) - torch.cuda.max_memory_allocated(
        device
    )


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index
