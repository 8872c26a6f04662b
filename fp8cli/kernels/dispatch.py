"""Chooses between a kernel and its twin."""

import importlib.util

import torch

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and _HAS_TRITON
