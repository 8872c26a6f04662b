"""Sees through FSDP2, which shards a layer's weight between calls and gathers a plain one for each."""

import functools
import sys
from collections.abc import Iterable

import torch
from torch import nn


def _is_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def own_class(module: nn.Module) -> type:
    """`fully_shard` gives a module a class with the bases (FSDPModule, its own)."""
    return type(module).__bases__[-1] if _is_fsdp(module) else type(module)


def set_own_class(module: nn.Module, cls: type) -> None:
    sharded: type = type(module)
    module.__class__ = _sharded_class(sharded, cls) if _is_fsdp(module) else cls


@functools.cache
def _sharded_class(like: type, cls: type) -> type:
    # transformers gives each subclass of a block a wrapper of the forward that it inherited.
    members = {name: member for name, member in vars(like).items() if name != "forward"}
    return type(f"FSDP{cls.__name__}", (*like.__bases__[:-1], cls), members)


def is_gathered_for_use(weight: torch.Tensor, owners: Iterable[nn.Module]) -> bool:
    """Whether this is a shard that FSDP2 makes whole. Tensor parallelism leaves a DTensor in `forward` too."""
    placements = getattr(weight, "placements", None)
    if not placements or not any(map(_is_fsdp, owners)):
        return False
    *replicas, shard = placements
    is_plain = type(weight._local_tensor) in (nn.Parameter, torch.Tensor)  # type: ignore[attr-defined]
    return is_plain and shard.is_shard() and len(replicas) <= 1 and all(p.is_replicate() for p in replicas)
