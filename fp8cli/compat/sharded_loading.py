"""Loads only one shard's rows of each matrix, whatever transformers does to a checkpoint on the way in.

transformers loads one tensor after another and registers each on its module. A hook then keeps this rank's rows, and
gives the module a placeholder: a parameter of the right shape that has a single row of memory.
Covers transformers 5.17 to 5.27.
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
    """Return evenly spaced values of the whole parameter, even if only a shard of it was loaded."""
    if part := vars(parameter).get(_PART):
        return part.sample
    return parameter.detach().flatten()[:: max(parameter.numel() // _SAMPLED, 1)].clone()


@contextlib.contextmanager
def loading_shard(index: int, shards: int, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Make `from_pretrained` keep only shard `index`, on `device`. Vectors and other dtypes are loaded whole."""

    def cut(_module: nn.Module, _name: str, whole: nn.Parameter) -> nn.Parameter | None:
        is_loaded = getattr(whole, "_is_hf_initialized", False) and not whole.is_meta and _PART not in vars(whole)
        if not is_loaded or whole.ndim < 2 or whole.dtype != dtype or not whole.numel():
            return None
        rows, sample = rows_of_shard(len(whole), index, shards), sample_of(whole)
        # transformers compares a checkpoint's two copies of a tied weight, so placeholders must differ as those do.
        row = sample[torch.arange(whole.shape[-1]) % len(sample)]
        placeholder = nn.Parameter(row.expand(whole.shape), whole.requires_grad)
        vars(placeholder).update(vars(whole) | {_PART: _Part(rows, whole.detach()[rows].to(device, copy=True), sample)})
        return placeholder

    hook = register_module_parameter_registration_hook(cut)  # type: ignore[arg-type]
    # transformers' loading threads would read ahead without limit.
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
    """Map each file anew for each tensor. transformers keeps files mapped, and their read pages count as our memory."""
    names = vars(modeling_utils)
    original, names["safe_open"] = names["safe_open"], _File
    try:
        yield
    finally:
        names["safe_open"] = original


def share_part(original: torch.Tensor, copy: torch.Tensor) -> None:
    """Give the deep copy of a placeholder the rows that were loaded for the original."""
    if part := vars(original).get(_PART):
        vars(copy)[_PART] = part


def restore_shape(parameter: nn.Parameter, device: torch.device) -> None:
    """Allocate a placeholder in full, with only its loaded rows set, for `fully_shard` to cut those rows from."""
    if part := vars(parameter).pop(_PART, None):
        parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        parameter.data[part.rows] = part.values
    elif not parameter.is_contiguous():
        parameter.data = parameter.data.contiguous()
