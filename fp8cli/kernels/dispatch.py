"""Chooses between a kernel and its twin."""

import importlib
import importlib.util
from types import ModuleType
from typing import Any

import torch

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and _HAS_TRITON


def kernels_for(references: ModuleType, tensor: torch.Tensor, emulated: bool = False) -> Any:
    """That module, or the one that has the same functions in Triton. An emulated arch's types may have no kernel."""
    return (
        importlib.import_module(f"{references.__name__}_triton") if uses_triton(tensor) and not emulated else references
    )
