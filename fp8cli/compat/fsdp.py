"""Sees through FSDP2, which shards a layer's weight between calls and gathers a plain one for each."""

import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn


def _is_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def unwrapped_class(module: nn.Module) -> type:
    """`fully_shard` gives a module a class with the bases (FSDPModule, its own)."""
    return type(module).__bases__[-1] if _is_fsdp(module) else type(module)


def set_unwrapped_class(module: nn.Module, cls: type) -> None:
    sharded: type = type(module)
    module.__class__ = _sharded_class(sharded, cls) if _is_fsdp(module) else cls


@functools.cache
def _sharded_class(like: type, cls: type) -> type:
    # transformers gives each subclass of a block a wrapper of the forward that it inherited.
    members = {name: member for name, member in vars(like).items() if name != "forward"}
    return type(f"FSDP{cls.__name__}", (*like.__bases__[:-1], cls), members)


def fsdp_groups(model: nn.Module) -> Iterator[Any]:
    """What FSDP2 keeps for each unit that has parameters, the root first. It has no public name."""
    for module in filter(_is_fsdp, model.modules()):
        if group := module._get_fsdp_state()._fsdp_param_group:  # type: ignore[operator]
            yield group


def fsdp_states(model: nn.Module) -> Iterator[Any]:
    """What FSDP2 keeps for each parameter."""
    for group in fsdp_groups(model):
        yield from group.fsdp_params


def is_shard(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements")


def local_shard(tensor: Any) -> torch.Tensor:
    """This rank's rows, as a plain view; all of a tensor that is not sharded."""
    return tensor._local_tensor.detach() if is_shard(tensor) else tensor


def rows_of_shard(rows: int, index: int, shards: int) -> slice:
    """The last shards may be short, or empty."""
    each = -(-rows // shards)
    return slice(min(index * each, rows), min((index + 1) * each, rows))


def shard_offset(tensor: Any) -> int:
    """Where `local_shard` begins in the whole tensor, flattened."""
    if not is_shard(tensor):
        return 0
    mesh = tensor.device_mesh
    return rows_of_shard(tensor.shape[0], mesh.get_coordinate()[-1], mesh.shape[-1]).start * tensor.shape[1:].numel()


def is_gathered_for_use(weight: torch.Tensor, owners: Iterable[nn.Module]) -> bool:
    """Whether this is a shard that FSDP2 makes whole. Tensor parallelism leaves a DTensor in `forward` too."""
    placements = getattr(weight, "placements", None)
    if not placements or not any(map(_is_fsdp, owners)):
        return False
    *replicas, shard = placements
    is_plain = type(weight._local_tensor) in (nn.Parameter, torch.Tensor)  # type: ignore[attr-defined]
    return is_plain and shard.is_shard() and len(replicas) <= 1 and all(p.is_replicate() for p in replicas)
