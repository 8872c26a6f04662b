"""Gathers the whole tensors of a sharded model. All ranks must call each function together."""

from typing import Any

import torch
import torch.distributed as dist

from fp8cli.compat.fsdp import is_shard, local_part


def is_sharded(model: torch.nn.Module) -> bool:
    return any(map(is_shard, model.parameters()))


def gather_adapters(model: Any) -> dict[str, torch.Tensor]:
    """The state dict that peft picks an adapter's tensors from, without the frozen shards."""
    state = model.state_dict(keep_vars=True)
    return {key: gather(x).cpu() for key, x in state.items() if x.requires_grad or not is_shard(x)}


def gather(tensor: Any) -> torch.Tensor:
    """The whole of a tensor, on its mesh's device. `DTensor.full_tensor` would crash on a GPU over gloo."""
    if not is_shard(tensor):
        return tensor.detach()
    mesh, rows = tensor.device_mesh, local_part(tensor)
    shards, each = mesh.shape[-1], -(-len(tensor) // mesh.shape[-1])
    own = rows.new_zeros((each, *rows.shape[1:]), device=mesh.device_type)
    own[: len(rows)] = rows
    whole = own.new_empty((shards, *own.shape))
    dist.all_gather(list(whole), own, mesh.get_group(mesh.ndim - 1))
    return whole.flatten(0, 1)[: len(tensor)]
