"""Each token's log-probability from the fused head, for another trainer's loss, with the metrics that trainers log."""

import functools
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8cli.errors import UsageError
from fp8cli.float8.head_loss import can_fuse, token_losses
from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.layouts import padded, row_tiles
from fp8cli.kernels.loss import moments
from fp8cli.kernels.loss.cross_entropy import CHUNK_MULTIPLE, VOCABULARY_BLOCK, LogitTransform

# A head that trains holds one byte for each logit until its backward pass. Past this many, it recomputes them there.
MOST_HELD_LOGITS = 2**31


class TokenScores(NamedTuple):
    """Values for each token. Only `log_probs` has a gradient, and the others are None unless asked for."""

    log_probs: torch.Tensor
    entropy: torch.Tensor | None = None
    squared_probs: torch.Tensor | None = None  # their sum over the vocabulary
    mean_logit: torch.Tensor | None = None
    argmax: torch.Tensor | None = None


@torch.compiler.disable
def token_scores(
    head: nn.Linear,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    with_metrics: bool = False,
) -> TokenScores:
    """Score `targets` [...] under the logits of `head(hidden)` [..., V], which never exist all at once.

    The logits are `scale * x`, or `softcap * tanh(scale * x / softcap)`. A target of -100 has a log-probability of 0.
    """
    if not can_fuse(head):
        raise UsageError(f"token_scores needs a plain or converted nn.Linear as the head, not {type(head).__name__}.")
    if hidden.shape[:-1] != targets.shape or not targets.numel():
        raise UsageError(f"Give one target for each of at least one token, not {tuple(targets.shape)}.")
    score = functools.partial(_scores, head, LogitTransform(scale, softcap), with_metrics)
    x, flat = hidden.reshape(-1, hidden.shape[-1]), targets.flatten()
    holds_logits = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in head.parameters())
    tile = padded(MOST_HELD_LOGITS // head.out_features, CHUNK_MULTIPLE) if holds_logits else len(x)
    *earlier, last = row_tiles(len(x), tile)
    tiles = [checkpoint(score, x[rows], flat[rows], use_reentrant=False) for rows in earlier]
    tiles.append(score(x[last], flat[last]) if earlier else score(x, flat))
    return TokenScores(*(torch.cat(parts).view(targets.shape) for parts in zip(*tiles, strict=True)))


def _scores(
    head: nn.Linear, transform: LogitTransform, with_metrics: bool, x: torch.Tensor, targets: torch.Tensor
) -> list[torch.Tensor]:
    sums, argmaxes = [], []

    def measure(logits: torch.Tensor, max_logits: torch.Tensor, log_denominators: torch.Tensor) -> None:
        sums.append(kernels_for(moments, logits).row_sums(logits, log_denominators, transform))
        argmaxes.append(_argmax(logits, max_logits, transform))

    log_probs = -token_losses(head, x, targets, transform, measure if with_metrics else None)
    if not with_metrics:
        return [log_probs]
    negative_entropy, squared_probs, logit_sums = torch.cat(sums).unbind(1)
    return [log_probs, -negative_entropy, squared_probs, logit_sums / head.out_features, torch.cat(argmaxes)]


def _argmax(logits: torch.Tensor, max_logits: torch.Tensor, transform: LogitTransform) -> torch.Tensor:
    """Find each row's first largest logit. `max_logits` [T, blocks] tells which block to search."""
    first = max_logits.argmax(1, keepdim=True) * VOCABULARY_BLOCK
    offsets = torch.arange(min(VOCABULARY_BLOCK, logits.shape[1]), device=logits.device)
    block = logits.gather(1, (first + offsets).clamp_(max=logits.shape[1] - 1))
    return first[:, 0] + (block if transform.scale > 0 else -block).argmax(1)
