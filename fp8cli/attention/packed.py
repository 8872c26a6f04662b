"""Attention over packed rows, registered with transformers: each sample sees only itself, and no mask is built."""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fp8cli.attention.backends import WIDEST_FLASH_HEAD, attend, backend_for, masked_sdpa_kernels
from fp8cli.attention.keeping import keeping_attention
from fp8cli.compat.hf_models import attention_implementation
from fp8cli.kernels.attention.varlen import Scoring, first_keys, softmax_with_sinks

PACKED_ATTENTION = "fp8cli_packed"
# The same, except that it leaves wide heads to SDPA where it can. The benchmark's baselines use it.
LIBRARY_ATTENTION = "fp8cli_library"


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,  # transformers' name for the sinks [heads]
    prefers_sdpa: bool = False,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attend from [B, heads, S, D] to [B, S, heads, D], within the samples that `cu_seq_lens_q` marks."""
    (batch, heads, length, size), tokens = query.shape, query.shape[0] * query.shape[2]
    window = sliding_window if sliding_window and sliding_window < length else None
    scoring = Scoring(size**-0.5 if scaling is None else scaling, window, softcap)
    is_causal = getattr(module, "is_causal", True) and length == key.shape[2]
    # With one sample a row, SDPA's plain causal kernel is the fastest.
    beyond_sdpa = bool(softcap) or s_aux is not None
    is_plain = cu_seq_lens_q is None and not (window or beyond_sdpa) and (prefers_sdpa or size <= WIDEST_FLASH_HEAD)
    if is_causal and not is_plain:
        cu_seqlens = cu_seq_lens_q
        if cu_seqlens is None:
            cu_seqlens = torch.arange(0, tokens + 1, length, device=query.device, dtype=torch.int32)
        has_bias = attention_mask is not None or kwargs.get("position_bias") is not None
        narrower = size - value.shape[-1]
        backend = (
            None if has_bias or narrower < 0 else backend_for(query, key, length, scoring, dropout, s_aux is not None)
        )
        if backend:
            wide_value = F.pad(value, (0, narrower)) if narrower else value
            flat = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (query, key, wide_value))
            with keeping_attention(dropout):
                out = attend(backend, *flat, cu_seqlens, longest=length, scoring=scoring, dropout=dropout, sinks=s_aux)
            out = out.view(batch, length, heads, size)
            return out[..., :-narrower].contiguous() if narrower else out, None
        if attention_mask is None:
            token = torch.arange(tokens, device=query.device).view(batch, 1, 1, length)
            attention_mask = (token >= first_keys(cu_seqlens, tokens, window).view(batch, 1, length, 1)).tril()
    if beyond_sdpa:
        return _dense(query, key, value, attention_mask, scoring, s_aux, dropout), None
    kernels = contextlib.nullcontext() if attention_mask is None else masked_sdpa_kernels(query.device)
    with kernels, keeping_attention(dropout):
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)


def guarding_sdpa(model: PreTrainedModel, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return the context for a model's passes. Any attention but ours may give SDPA a mask."""
    is_ours = attention_implementation(model.config) == PACKED_ATTENTION
    return contextlib.nullcontext() if is_ours else masked_sdpa_kernels(device)


def _dense(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scoring: Scoring,
    sinks: torch.Tensor | None,
    dropout: float,
) -> torch.Tensor:
    """Attend with dense scores, for a softcap or sinks. `mask` says which keys are seen, or is added to them."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = (query @ key.mT).float() * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (F.dropout(softmax_with_sinks(scores, sinks), dropout).to(value.dtype) @ value).transpose(1, 2).contiguous()


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionInterface.register(LIBRARY_ATTENTION, functools.partial(packed_attention, prefers_sdpa=True))
