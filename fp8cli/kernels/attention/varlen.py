"""Reference causal attention over T packed tokens. Query is [T, H, D], and key and value are [T, G, D], G dividing H.

Token t attends to the keys from `first_keys[t]` to t. That one array describes both the samples and a sliding window.
"""

import math
from typing import NamedTuple

import torch


class Scoring(NamedTuple):
    """The way that a query and a key become a score."""

    scale: float
    window: int | None = None  # the number of keys that a token sees, its own included
    softcap: float | None = None  # A score s becomes softcap * tanh(s / softcap).


def positions_in_samples(cu_seqlens: torch.Tensor, tokens: int) -> torch.Tensor:
    """Return each token's position in its sample, as int32 [T]."""
    token = torch.arange(tokens, device=cu_seqlens.device, dtype=torch.int32)
    return token - cu_seqlens[torch.bucketize(token, cu_seqlens, right=True) - 1]


def first_keys(cu_seqlens: torch.Tensor, tokens: int, window: int | None) -> torch.Tensor:
    """Return the first key that each token sees, as int32 [T]. It never decreases."""
    behind = positions_in_samples(cu_seqlens, tokens).clamp(max=(window or tokens) - 1)
    return torch.arange(tokens, device=cu_seqlens.device, dtype=torch.int32) - behind


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor,
    scoring: Scoring,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the attention output [T, H, D], computed in float32."""
    token = torch.arange(len(query), device=query.device)
    is_seen = (token >= first_keys(cu_seqlens, len(query), scoring.window)[:, None]).tril()
    q, k, v = (
        x.float().repeat_interleave(query.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (query, key, value)
    )
    scores = q @ k.mT * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    return (softmax_with_sinks(scores.masked_fill(~is_seen, -math.inf), sinks) @ v).transpose(0, 1).to(query.dtype)


def softmax_with_sinks(scores: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Return the weights for scores [..., H, queries, keys]. Any `sinks` [H] take a share, which no key gets."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]
