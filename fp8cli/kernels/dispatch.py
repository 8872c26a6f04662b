"""Chooses between the Triton kernels and their reference implementations."""

import importlib
import importlib.util
from types import ModuleType
from typing import Any

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and HAS_TRITON


def kernels_for(references: ModuleType, tensor: torch.Tensor, emulated: bool = False) -> Any:
    """Return the `_triton` module beside `references` if it can run, else `references`. Emulation uses the latter."""
    if uses_triton(tensor) and not emulated:  # An emulated arch's dtypes may have no kernel on this GPU.
        return importlib.import_module(f"{references.__name__}_triton")
    return references
