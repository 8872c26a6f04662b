"""Finds the parameters that a model casts in its own `forward`, as Switch Transformers does its routers to float32.

DDP, FSDP2 and a checkpoint's moments each fix a parameter's dtype before the first pass, so the cast must come earlier.
"""

import contextlib
import copy

import torch
from torch import nn


def cast_in_forward(model: nn.Module) -> dict[nn.Parameter, torch.dtype]:
    """Each such parameter, and the dtype that it will get. Only modules that keep a dtype of their own are tried."""
    casts: dict[nn.Parameter, torch.dtype] = {}
    for module in model.modules():
        dtype = vars(module).get("dtype")
        if isinstance(dtype, torch.dtype) and any(parameter.dtype != dtype for parameter in module.parameters()):
            casts |= _tried_on_meta(module)
    return casts


def _tried_on_meta(module: nn.Module) -> dict[nn.Parameter, torch.dtype]:
    parameters = list(module.parameters())
    memo = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), requires_grad=False) for p in parameters}
    copied = module
    # A router reads its choices back, which fails on the meta device, but only after the cast.
    with contextlib.suppress(Exception):
        copied = copy.deepcopy(module, memo)
        copied(parameters[0].new_empty((1, 1, parameters[0].shape[-1]), device="meta"))
    pairs = zip(parameters, copied.parameters(), strict=False)
    return {before: after.dtype for before, after in pairs if after.dtype != before.dtype}
