"""Predicts, without the model's weights, whether it can run packed samples through variable-length attention."""

import contextlib
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from fp8cli.attention.support import why_not_varlen
from fp8cli.fusion.cloning import clone_for_tracing, on_cpu
from fp8cli.fusion.gathering import CannotFuseError
from fp8cli.fusion.tracing import dummy_linear_attention

_REPORTING_ATTENTION = "fp8cli_reporting"


class _AttentionCalled(Exception):
    """Ends a clone's forward pass at its first attention call, whose keywords are the exception's arguments."""


def _report(*_args: Any, **keywords: Any) -> None:
    raise _AttentionCalled(*keywords)


AttentionInterface.register(_REPORTING_ATTENTION, _report)


def why_no_cu_seqlens(model: nn.Module) -> str | None:
    """Return why `cu_seqlens` would not reach our attention, or None. A clone that cannot run tells nothing."""
    if reason := why_not_varlen(model):
        return reason
    with contextlib.suppress(CannotFuseError), on_cpu():
        clone, keywords = clone_for_tracing(model, _REPORTING_ATTENTION)[model], ()
        try:
            with dummy_linear_attention(clone):
                clone(input_ids=torch.zeros(1, 2).long(), use_cache=False, cu_seq_lens_q=torch.tensor([0, 2]))
        except _AttentionCalled as call:
            keywords = call.args
        if "cu_seq_lens_q" not in keywords:
            return "it does not tell its attention where samples start"
    return None
