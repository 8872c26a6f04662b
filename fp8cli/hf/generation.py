"""Reads and extends the tokens on which a model's generation stops."""

import contextlib
from collections.abc import Collection
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from fp8cli.hf.aux_files import AuxFiles, edit_json

_FILE = "generation_config.json"


def stop_tokens_of(model: str, config: PreTrainedConfig) -> list[int]:
    """Return the tokens on which `generate` stops for this model, as `from_pretrained` would load it."""
    with contextlib.suppress(OSError, ValueError):
        return _as_list(GenerationConfig.from_pretrained(model).eos_token_id)
    return _as_list(_implied_settings(config).get("eos_token_id"))


def add_stop_tokens(files: AuxFiles, config: PreTrainedConfig, tokens: Collection[int]) -> None:
    """Make a folder's generation config stop on these tokens too. The first stop token stays the first."""

    def edit(settings: dict[str, Any]) -> dict[str, Any]:
        settings = settings or _implied_settings(config)
        # With this flag, loaders may take the file for a copy of config.json, and prefer that.
        kept = {name: value for name, value in settings.items() if name != "_from_model_config"}
        return kept | {"eos_token_id": list(dict.fromkeys([*_as_list(settings.get("eos_token_id")), *sorted(tokens)]))}

    edit_json(files, _FILE, edit)


def _implied_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the generation config of a model that has no such file."""
    return GenerationConfig.from_model_config(config).to_diff_dict()


def _as_list(tokens: Any) -> list[int]:
    return [token for token in (tokens if isinstance(tokens, list | tuple) else [tokens]) if type(token) is int]
