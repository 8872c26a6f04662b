"""Tells without a model's weights whether its samples will be packed, so that a dry run can count the steps."""

import copy
import logging
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fp8cli.attention.support import has_unknown_mixer, why_not_at_length
from fp8cli.fusion.cloning import LowRankLinear, random_like
from fp8cli.planner.varlen import why_no_cu_seqlens
from fp8cli.training.batching.packing import Packing, set_up_packing

log = logging.getLogger(__name__)

_PROBED_LENGTH = 12
_LARGE = 2**21  # elements; a router's weight is smaller


def will_pack(meta_model: PreTrainedModel, seq_len: int) -> bool | None:
    """Return whether the run's own probe will find a way to pack, or None if only the real weights can tell."""
    if why_not_at_length(meta_model, seq_len):
        return False
    if not why_no_cu_seqlens(meta_model):
        return True
    decoder = meta_model.get_decoder()
    if has_unknown_mixer(getattr(decoder, "layers", decoder)):  # Running recurrent layers would take a minute.
        return False
    # Only running a model shows whether its own mask keeps samples apart.
    try:
        return set_up_packing(_with_cheap_weights(meta_model), _PROBED_LENGTH) is not Packing.NONE
    except Exception:
        log.debug("The model does not run on random weights", exc_info=True)
        return None


def _with_cheap_weights(meta_model: PreTrainedModel) -> PreTrainedModel:
    """Build the model with random weights that take next to no memory, and with linears of low rank."""
    model = copy.deepcopy(meta_model).float()
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # This gives buffers, such as rotary frequencies, their real values.
    for seed, module in enumerate(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            # With every stride 1, each row is the one before it, shifted.
            values = random_like((sum(parameter.shape) + 1,), "cpu", torch.float32, seed)
            values = values / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 1 + values / 8
            setattr(module, name, nn.Parameter(values.as_strided(parameter.shape, [1] * parameter.ndim), False))
        if forward := _cheap_forward(module, 2 * seed):
            module.forward = forward
    return model


def _cheap_forward(module: Any, seed: int) -> Any:
    """Return a stand-in for a module that works on each token alone, and whose GEMM would copy its large weight."""
    if any(x.ndim > 2 and x.numel() > _LARGE for x in module.parameters(recurse=False)):  # stacked experts
        return lambda hidden, *_args, **_kwargs: hidden
    if isinstance(module, nn.Linear | Conv1D) and module.weight.numel() > _LARGE:
        outputs, inputs = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
        return LowRankLinear(inputs, outputs, False, seed, False).forward
    return None
