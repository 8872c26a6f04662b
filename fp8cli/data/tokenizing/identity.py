"""Hashes all that decides which tokens a tokenizer gives, wherever it was loaded from."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase

_ABOUT_LOADING = ("name_or_path", "is_local", "local_files_only", "chat_template")


def tokenizer_identity(tokenizer: PreTrainedTokenizerBase) -> str:
    settings: dict[str, Any] = {}
    for name, value in tokenizer.init_kwargs.items():
        if name.endswith("_file"):  # A slow tokenizer's merges and scores are in its files alone.
            settings[name] = _file_digest(value) if value and not tokenizer.is_fast else None
        elif name not in _ABOUT_LOADING and isinstance(value, str | int | float):
            settings[name] = value
    model = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    versions = transformers.__version__, tokenizers.__version__
    parts = type(tokenizer).__qualname__, versions, settings, tokenizer.special_tokens_map, model
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def _file_digest(name: str) -> str | None:
    return hashlib.sha256(Path(name).read_bytes()).hexdigest() if Path(name).is_file() else None
