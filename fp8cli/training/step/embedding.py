"""Adds the embedding's gradient straight into its weight's, for the rows that a batch uses.

Autograd would sum the rows more slowly, into a new matrix [V, H], and add all of that to any gradient that a tied head
or an earlier micro-batch has left. DDP and FSDP2 would not see this gradient arrive, so it is for a single device.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from fp8cli.kernels.dispatch import kernels_for
from fp8cli.kernels.optim import row_gradients


class _RowGradients(TorchFunctionMode):
    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.embedding = embedding

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.embedding or args[1] is not self.embedding.weight or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        rows = F.embedding(args[0], args[1].detach()).requires_grad_()
        rows.register_hook(functools.partial(_add_rows, self.embedding, args[0].flatten()))
        return rows.clone()  # The model may write to its embeddings, which autograd forbids for a leaf.


def _add_rows(embedding: nn.Embedding, ids: torch.Tensor, gradient: torch.Tensor) -> None:
    weight = embedding.weight
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    kernels_for(row_gradients, weight).add_rows(weight.grad, ids, gradient.flatten(0, -2), embedding.padding_idx)


def with_row_gradients(embedding: nn.Module) -> Callable[..., torch.Tensor] | None:
    """Return a forward for the embedding that adds its gradient by rows, or None unless it is a plain trained one."""
    if not isinstance(embedding, nn.Embedding) or not embedding.weight.requires_grad or "forward" in vars(embedding):
        return None
    has_options = embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse
    if has_options or not embedding.weight.is_contiguous():
        return None
    own_forward = embedding.forward

    def forward(*args: Any, **kwargs: Any) -> torch.Tensor:
        with _RowGradients(embedding):  # A subclass's forward may scale the rows, as Gemma's does.
            return own_forward(*args, **kwargs)

    return forward
