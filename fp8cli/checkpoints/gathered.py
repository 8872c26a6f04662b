"""Writes a sharded model's weights as `save_pretrained` would, gathering them one file at a time."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from fp8cli.checkpoints.file_layout import file_name, split_into_files, write_index
from fp8cli.planning.sharding import is_shard, local_part
from fp8cli.planning.units import units_of

FILE_BYTES = 2 * 10**9


def is_sharded(model: torch.nn.Module) -> bool:
    return any(map(is_shard, model.parameters()))


def gather_adapters(model: Any) -> dict[str, torch.Tensor]:
    """What peft picks an adapter's tensors from. All ranks must call it."""
    state = model.state_dict(keep_vars=True)
    return {key: _whole(x).cpu() for key, x in state.items() if x.requires_grad or not is_shard(x)}


def write_gathered(model: PreTrainedModel, folder: Path | None) -> None:
    """All ranks must call it, and one has the folder. That one holds no more than another shard's worth, or a unit."""
    by_unit = _state_by_unit(model)
    sizes = {unit: sum(x.numel() * x.itemsize for x in state.values()) for unit, state in by_unit.items()}
    shards = next(filter(is_shard, model.parameters())).device_mesh.shape[-1]  # type: ignore[attr-defined]
    files = split_into_files(sizes, min(FILE_BYTES, sum(sizes.values()) / shards))
    names: dict[str, str] = {}
    for number, units in enumerate(files, start=1):
        tensors = {}
        for key, tensor in (item for unit in units for item in by_unit[unit].items()):
            whole = _whole(tensor)
            if folder:
                tensors[key] = whole.cpu()
        if folder:
            # Back to the checkpoint's own names and layout, which may join or split the tensors of one block.
            tensors = {key: x.contiguous() for key, x in revert_weight_conversion(model, tensors).items()}
            save_file(tensors, folder / file_name(number, len(files)), metadata={"format": "pt"})
            names |= dict.fromkeys(tensors, file_name(number, len(files)))
    if folder:
        write_index(folder, names, sum(sizes.values()))


def _state_by_unit(model: PreTrainedModel) -> dict[str, dict[str, torch.Tensor]]:
    """A tied weight comes once, under the name that the others are tied to."""
    units, state = set(units_of(model)), model.state_dict(keep_vars=True)
    prefixes = [f"{name}." for name, module in model.named_modules() if module in units]
    keys = sorted(state.keys() - set(model._keys_to_ignore_on_save or ()))
    kept = {id(state[key]): key for key in sorted(keys, key=lambda key: key not in model.all_tied_weights_keys)}
    by_unit: dict[str, dict[str, torch.Tensor]] = {prefix: {} for prefix in ("", *prefixes)}
    for key in sorted(kept.values()):
        by_unit[next((prefix for prefix in prefixes if key.startswith(prefix)), "")][key] = state[key]
    return {unit: tensors for unit, tensors in by_unit.items() if tensors}


def _whole(tensor: Any) -> torch.Tensor:
    """Not by `full_tensor`, which crashes on a GPU over gloo."""
    if not is_shard(tensor):
        return tensor.detach()
    mesh, rows = tensor.device_mesh, local_part(tensor)
    shards, each = mesh.shape[-1], -(-len(tensor) // mesh.shape[-1])
    own = rows.new_zeros((each, *rows.shape[1:]), device=mesh.device_type)
    own[: len(rows)] = rows
    whole = own.new_empty((shards, *own.shape))
    dist.all_gather(list(whole), own, mesh.get_group(mesh.ndim - 1))
    return whole.flatten(0, 1)[: len(tensor)]
