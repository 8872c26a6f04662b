"""Keeps NaN and infinity out of the weights that we save."""

from collections.abc import Collection

import torch
from torch import nn

from fp8cli.errors import Fp8Error
from fp8cli.planning.sharding import local_part


def is_finite(tensor: torch.Tensor) -> bool:
    """Checks the extremes, which needs no temporary of the tensor's size. A NaN becomes both extremes."""
    if not tensor.numel() or not tensor.is_floating_point():
        return True
    return bool(torch.stack(torch.aminmax(tensor.detach())).isfinite().all())


def require_finite(key: str, tensor: torch.Tensor, model: str) -> None:
    if not is_finite(tensor):
        raise Fp8Error(f"{key} of {model} is not finite, so nothing was written. Use weights without NaN or infinity.")


def first_not_finite(model: nn.Module) -> str | None:
    """The first trainable parameter with a NaN or an infinity. Of a sharded model, this rank's rows are read."""
    trainable = ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    return next((name for name, parameter in trainable if not is_finite(local_part(parameter))), None)


def is_weight(name: str, parameters: Collection[str], buffers: Collection[str]) -> bool:
    """Whether a stored tensor must be finite. Buffers need not be: masks and clipping bounds hold infinities.

    Of the tensors that the model does not load, only the name tells.
    """
    last = name.rpartition(".")[2]
    return name in parameters or (name not in buffers and (last in ("weight", "bias") or last.endswith("_proj")))
