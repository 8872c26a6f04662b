"""Loads only one shard's rows of each matrix, whatever transformers does to a checkpoint on the way in.

It loads one tensor after another and hands each to its module. There the rows are cut out, and the module gets a
stand-in: a parameter of the right shape that has a single row of memory.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import wrapt
from accelerate.utils import patch_environment
from safetensors import safe_open
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils

from fp8cli.compat.fsdp import rows_of_shard

_SAMPLED = 256  # values of each parameter
_PART = "fp8_part"


class _Part(NamedTuple):
    rows: slice
    values: torch.Tensor
    sample: torch.Tensor


def sample_of(parameter: torch.Tensor) -> torch.Tensor:
    """Values spread over the whole of it, also if it is a stand-in."""
    if part := vars(parameter).get(_PART):
        return part.sample
    return parameter.detach().flatten()[:: max(parameter.numel() // _SAMPLED, 1)].clone()


@contextlib.contextmanager
def loading_shard(index: int, shards: int, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Around `from_pretrained`. The rows wait on `device`. Vectors, and what has another dtype, are loaded whole."""

    def cut(_module: nn.Module, _name: str, whole: nn.Parameter) -> nn.Parameter | None:
        is_loaded = getattr(whole, "_is_hf_initialized", False) and not whole.is_meta and _PART not in vars(whole)
        if not is_loaded or whole.ndim < 2 or whole.dtype != dtype or not whole.numel():
            return None
        rows, sample = rows_of_shard(len(whole), index, shards), sample_of(whole)
        # transformers compares two weights that a checkpoint has for one tie, so stand-ins differ as those do.
        row = sample[torch.arange(whole.shape[-1]) % len(sample)]
        stand_in = nn.Parameter(row.expand(whole.shape), whole.requires_grad)
        vars(stand_in).update(vars(whole), **{_PART: _Part(rows, whole.detach()[rows].to(device, copy=True), sample)})
        return stand_in

    hook = register_module_parameter_registration_hook(cut)  # type: ignore[arg-type]
    # Its threads would read ahead without limit.
    with hook, patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"), _mapping_each_tensor_anew():
        yield


class _File(wrapt.ObjectProxy):
    def __init__(self, path: str, **options: Any) -> None:
        self._self_open = functools.partial(safe_open, path, **options)
        super().__init__(self._self_open())

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self, key)


class _Slice(wrapt.ObjectProxy):
    def __init__(self, file: _File, key: str) -> None:
        super().__init__(file.__wrapped__.get_slice(key))
        self._self_open, self._self_key = file._self_open, key

    def __getitem__(self, index: Any) -> torch.Tensor:
        with self._self_open() as file:
            return file.get_slice(self._self_key)[index]


@contextlib.contextmanager
def _mapping_each_tensor_anew() -> Iterator[None]:
    """transformers keeps all files mapped to the end, and pages that were read count as the process's until then."""
    names = vars(modeling_utils)
    original, names["safe_open"] = names["safe_open"], _File
    try:
        yield
    finally:
        names["safe_open"] = original


def share_part(original: torch.Tensor, copy: torch.Tensor) -> None:
    """A deep copy of a stand-in has lost its rows."""
    if part := vars(original).get(_PART):
        vars(copy)[_PART] = part


def restore_shape(parameter: nn.Parameter, device: torch.device) -> None:
    """Gives a stand-in the memory of a whole tensor, for `fully_shard` to cut the same rows from. The rest is unset."""
    if part := vars(parameter).pop(_PART, None):
        parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        parameter.data[part.rows] = part.values
    elif not parameter.is_contiguous():
        parameter.data = parameter.data.contiguous()
