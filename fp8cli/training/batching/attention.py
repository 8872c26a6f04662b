"""Attention over packed rows, registered with transformers: each sample sees only itself, and no mask is built."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fp8cli.compat.hf_models import attention_implementation, takes_varlen_attention
from fp8cli.compat.torch_ops import causal_varlen_attention
from fp8cli.model.dimensions import config_value

PACKED_ATTENTION = "fp8cli_packed"


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attend from [B, heads, S, D] to [B, S, heads, D], within the samples that `cu_seq_lens_q` marks."""
    batch, heads, length, size = query.shape
    if cu_seq_lens_q is not None and attention_mask is None:
        fits_flash = query.is_cuda and query.itemsize == 2 and size == value.shape[-1] <= 256 and size % 8 == 0
        if fits_flash and not dropout and kwargs.get("position_bias") is None:
            q, k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (query, key, value))
            out = causal_varlen_attention(q, k, v, cu_seq_lens_q, length, scaling)
            return out.view(batch, length, heads, size), None
        token = torch.arange(batch * length, device=query.device, dtype=torch.int32)
        sample = torch.bucketize(token, cu_seq_lens_q, right=True).view(batch, 1, length)
        attention_mask = (sample[..., :, None] == sample[..., None, :]).tril()
    return sdpa_attention_forward(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **kwargs)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)


def can_use_packed_attention(model: PreTrainedModel, seq_len: int) -> bool:
    """Return whether `packed_attention` fits the model. It has no sliding window, so a window must span the row."""
    windows = (config_value(model, name) or seq_len for name in ("sliding_window", "attention_chunk_size"))
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return (
        attention_implementation(model.config) == "sdpa"
        and takes_varlen_attention(model)
        and min(windows) >= seq_len
        and layer_types <= {"full_attention", "sliding_attention"}
    )
