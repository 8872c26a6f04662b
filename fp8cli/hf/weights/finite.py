"""Keeps NaN and infinity out of the weights that we save."""

import math
from collections.abc import Collection

import torch
from torch import nn

from fp8cli.compat.fsdp import local_shard
from fp8cli.errors import Fp8Error


def amax(tensor: torch.Tensor) -> float:
    """Return a tensor's largest magnitude, counting NaN as infinite, without a temporary of the tensor's size."""
    if not tensor.numel() or not tensor.is_floating_point():
        return 0.0
    low, high = torch.stack(torch.aminmax(tensor.detach())).tolist()
    return math.inf if math.isnan(low) or math.isnan(high) else max(-low, high)


def require_finite(key: str, tensor: torch.Tensor, model: str) -> None:
    if math.isinf(amax(tensor)):
        raise Fp8Error(f"{key} of {model} is not finite, so nothing was written. Use weights without NaN or infinity.")


def largest_weight(model: nn.Module) -> tuple[float, str]:
    """Return the amax of the trainable parameters, and the name of one that has it. Only local shards count."""
    trainable = ((amax(local_shard(x)), name) for name, x in model.named_parameters() if x.requires_grad)
    return max(trainable, key=lambda pair: pair[0], default=(0.0, ""))


def is_weight(name: str, parameters: Collection[str], buffers: Collection[str]) -> bool:
    """Return whether a stored tensor must be finite. Buffers need not be: masks and clipping bounds hold infinities.

    A tensor that the model does not load is judged by its name.
    """
    last = name.rpartition(".")[2]
    return name in parameters or (name not in buffers and (last in ("weight", "bias") or last.endswith("_proj")))
