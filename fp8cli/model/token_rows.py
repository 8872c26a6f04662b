"""Trains a few tokens' rows of a frozen embedding and head.

Each of the two gets a parameter [K, H] that is added to those K rows. peft's trainable tokens would wrap the modules
and copy the whole matrix [V, H] in each pass, and the head could then be neither float8 nor fused with its loss.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

ROW_DELTAS, _TOKENS = "token_row_deltas", "token_row_indices"


class TokenRows(NamedTuple):
    tokens: torch.Tensor  # [K]
    deltas: torch.Tensor  # [K, H]


def add_token_rows(embedding: Any, head: Any, tokens: Sequence[int], others: Iterable[nn.Module] = ()) -> None:
    """Make these tokens' rows trainable. Modules that share the embedding's weight share its deltas too.

    A classifier has no `head`. `others` may hold further embeddings with that weight, as an encoder-decoder's.
    """
    shared = _zeros(embedding, len(tokens))
    tied = [x for x in others if isinstance(x, nn.Embedding) and x.weight is embedding.weight]
    hooks: dict[Any, Any] = dict.fromkeys([embedding, *tied], _add_to_embeddings)
    for module, hook in (hooks | ({} if head is None else {head: _add_to_logits})).items():
        deltas = shared if module.weight is embedding.weight else _zeros(module, len(tokens))
        module.register_parameter(ROW_DELTAS, deltas)
        module.register_buffer(_TOKENS, torch.tensor(tokens, device=deltas.device), persistent=False)
        module.register_forward_hook(hook)


def token_rows_of(module: nn.Module) -> TokenRows | None:
    return TokenRows(getattr(module, _TOKENS), getattr(module, ROW_DELTAS)) if hasattr(module, ROW_DELTAS) else None


def _zeros(module: Any, count: int) -> nn.Parameter:
    return nn.Parameter(module.weight.new_zeros(count, module.weight.shape[1]))


def _add_to_embeddings(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    is_token = inputs[0][..., None] == getattr(module, _TOKENS)  # [B, S, K]
    scale = getattr(module, "embed_scale", 1.0)  # Gemma scales its embeddings.
    return output + (is_token.to(output.dtype) @ getattr(module, ROW_DELTAS) * scale).to(output.dtype)


def _add_to_logits(module: Any, inputs: tuple[torch.Tensor, ...], logits: torch.Tensor) -> torch.Tensor:
    if not logits.shape[-1]:  # The fused loss has added the deltas itself, and leaves no logits.
        return logits
    extra = F.linear(inputs[0], getattr(module, ROW_DELTAS).to(inputs[0].dtype))
    return logits.index_add(-1, getattr(module, _TOKENS), extra.to(logits.dtype))
