"""Fuses torchtune's chunked head with its cross-entropy. Imports torch.

A recipe passes a list of logits from the model to the loss. The model returns stand-ins for them, and the loss takes
the hidden states from those. A stand-in that meets any other code, such as a distillation loss, becomes its logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fp8cli


class DeferredLogits(torch.Tensor):
    """Stands in for `head(part)`, where the part is a chunk of the hidden states [B, S, H]."""

    head: nn.Linear
    hidden: torch.Tensor
    part: torch.Tensor
    logits: torch.Tensor | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def computed(self) -> torch.Tensor:
        if self.logits is None:
            with torch.inference_mode(False), torch.enable_grad():
                self.logits = self.head(self.part)
        return self.logits


class _StandIn(torch.autograd.Function):
    """A stand-in gets a gradient only from an autograd function that took it, which torch does not announce."""

    @staticmethod
    def forward(ctx: Any, chunk: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return chunk.new_full((), torch.nan).expand(*chunk.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, _gradient: torch.Tensor) -> Any:
        raise fp8cli.Fp8Error("This recipe gives its logits to an autograd function of its own. Add --head bf16.")


def can_defer(head: Any, hidden: torch.Tensor) -> bool:
    is_plain = isinstance(head, fp8cli.Float8Layer) and head.plain_class is nn.Linear
    is_training = torch.is_grad_enabled() and not torch.is_autocast_enabled(hidden.device.type)
    return is_plain and is_training and not torch.compiler.is_compiling()


def deferred(head: nn.Linear, hidden: torch.Tensor, chunks: int) -> list[DeferredLogits]:
    stand_ins = []
    for chunk in hidden.chunk(chunks, dim=1):
        stand_ins.append(_StandIn.apply(chunk, head.weight).as_subclass(DeferredLogits))
        vars(stand_ins[-1]).update(head=head, hidden=hidden, part=chunk)
    return stand_ins


def mean_cross_entropy(logits: Sequence[Any], labels: torch.Tensor, ignored: int) -> torch.Tensor | None:
    """Return the loss for labels [B, S], or None unless these are all of one call's stand-ins, unused and in order."""
    if not logits or not all(isinstance(x, DeferredLogits) and x.logits is None for x in logits):
        return None
    head, hidden = logits[0].head, logits[0].hidden
    expected = [chunk.data_ptr() for chunk in hidden.chunk(len(logits), dim=1)]
    if [x.part.data_ptr() for x in logits] != expected or labels.shape != hidden.shape[:2]:
        return None
    is_ignored = labels == ignored
    scores = fp8cli.token_scores(head, hidden, labels.masked_fill(is_ignored, -100))
    return -scores.log_probs.sum() / (~is_ignored).sum()
