"""Recognizes FSDP2's module classes and sharded weights, without importing it. Covers torch 2.11 to 2.13."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def _is_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def unwrapped_class(module: nn.Module) -> type:
    """Return the module's class from before `fully_shard`, which gives it one with the bases (FSDPModule, that one)."""
    return type(module).__bases__[-1] if _is_fsdp(module) else type(module)


def set_unwrapped_class(module: nn.Module, cls: type) -> None:
    """Change the module's class, and keep it sharded if it is."""
    sharded: type = type(module)
    module.__class__ = _sharded_class(sharded, cls) if _is_fsdp(module) else cls


@functools.cache
def _sharded_class(like: type, cls: type) -> type:
    # transformers gives each subclass of a block a wrapper of the forward that it inherited.
    members = {name: member for name, member in vars(like).items() if name != "forward"}
    return type(f"FSDP{cls.__name__}", (*like.__bases__[:-1], cls), members)


def is_fsdp_managed(module: nn.Module) -> bool:
    """Return whether FSDP shards the module's parameters, as a unit of its own or inside another."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_shard(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements")


def local_shard(tensor: Any) -> torch.Tensor:
    """Return this rank's rows as a plain view, or the whole tensor if it is not sharded."""
    return tensor._local_tensor.detach() if is_shard(tensor) else tensor


def rows_of_shard(rows: int, index: int, shards: int) -> slice:
    """Return the rows that FSDP2 gives to shard `index`. The last shards may be short, or empty."""
    each = -(-rows // shards)
    return slice(min(index * each, rows), min((index + 1) * each, rows))


def shard_offset(tensor: Any) -> int:
    """Return the index at which `local_shard` begins in the whole tensor, flattened."""
    if not is_shard(tensor):
        return 0
    mesh = tensor.device_mesh
    return rows_of_shard(tensor.shape[0], mesh.get_coordinate()[-1], mesh.shape[-1]).start * tensor.shape[1:].numel()


def is_gathered_for_use(weight: torch.Tensor, owners: Iterable[nn.Module]) -> bool:
    """Return whether FSDP2 gathers this shard for `forward`. Under tensor parallelism, it would stay a DTensor."""
    placements = getattr(weight, "placements", None)
    if not placements or not any(map(_is_fsdp, owners)):
        return False
    *replicas, shard = placements
    is_plain = type(weight._local_tensor) in (nn.Parameter, torch.Tensor)  # type: ignore[attr-defined]
    return is_plain and shard.is_shard() and len(replicas) <= 1 and all(p.is_replicate() for p in replicas)
