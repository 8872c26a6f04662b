"""Tells whether a tokenizer's Rust backend may be called directly. Covers transformers 5.17 to 5.27."""

from typing import Any

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

_ENCODING_METHODS = ("__call__", "_encode_plus", "_batch_encode_plus")


def plain_backend(tokenizer: PreTrainedTokenizerBase) -> Any:
    """Return the backend, or None if the tokenizer has none or its class does something of its own to a text."""
    own, base = (
        [getattr(cls, x, None) for x in _ENCODING_METHODS] for cls in (type(tokenizer), PreTrainedTokenizerFast)
    )
    return tokenizer.backend_tokenizer if own == base else None
