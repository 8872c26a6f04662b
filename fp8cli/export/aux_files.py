"""Builds an export's auxiliary files: the base model's, with an adapter's laid over them."""

from typing import Any

import torch

from fp8cli.export.source import ExportSource
from fp8cli.hf.aux_files import AuxFiles, config_parts, edit_config, edit_json, parse_json, read_aux_files
from fp8cli.hf.folder.manifest import matches

_TOKENIZER_CONFIG = "tokenizer_config.json"
# These would override, or add to, the settings of an adapter's own tokenizer.
_TOKENIZER_SETTINGS = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)
_DTYPE_KEYS = ("dtype", "torch_dtype")


def exported_aux_files(source: ExportSource, quantization: dict[str, Any]) -> AuxFiles:
    files = read_aux_files(source.weights)
    if source.adapter:
        files = _with_adapters(files, read_aux_files(source.adapter.weights, model_bytes=source.weights.nbytes))

    def describe_weights(config: dict[str, Any]) -> dict[str, Any]:
        if source.weights.main_dtype == torch.bfloat16 and not quantization:
            return config  # No tensor changes its dtype.
        for part in config_parts(config):
            part.update({name: "bfloat16" for name in _DTYPE_KEYS if part.get(name)})
        if not any(config.get(name) for name in _DTYPE_KEYS):
            config["dtype"] = "bfloat16"
        return config | ({"quantization_config": quantization} if quantization else {})

    edit_config(files, source.config_changes)
    edit_json(files, "config.json", describe_weights)
    return files


def _with_adapters(base: AuxFiles, adapter: AuxFiles) -> AuxFiles:
    """Lay an adapter's files over its base's, since it may have its own chat template or tokens."""
    adapter.pop("config.json", None)
    card = adapter.get("README.md")
    if isinstance(card, bytes) and b"library_name: peft" in card:  # It describes an adapter, and not a merged model.
        del adapter["README.md"]
    if _TOKENIZER_CONFIG not in adapter:
        return base | adapter
    # An adapter's folder has to name its tokenizer's class, which the export's config.json makes needless again.
    own, bases = (parse_json(files, _TOKENIZER_CONFIG) | {"tokenizer_class": None} for files in (adapter, base))
    if own == bases:
        del adapter[_TOKENIZER_CONFIG]
    return {name: content for name, content in base.items() if not matches(name, _TOKENIZER_SETTINGS)} | adapter
