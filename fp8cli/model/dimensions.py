"""Reads sizes from a model's config."""

from typing import Any

from torch import nn

DEFAULT_SEQUENCE = 2048


def text_setting(model: nn.Module, name: str) -> Any:
    """Return a setting of the model's text config, or None."""
    config: Any = getattr(model, "config", None)
    try:
        return getattr(config.get_text_config(), name)
    except Exception:  # no config, no such setting, or one that differs by layer
        return None


def config_value(model: nn.Module, *names: str) -> int | None:
    """Return the first of these settings that the model's text config has as a positive whole number."""
    values = (text_setting(model, name) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def context_limit(model: nn.Module) -> int | None:
    return config_value(model, "max_position_embeddings", "max_seq_len", "max_target_positions")


def default_sequence(model: nn.Module) -> int:
    return min(DEFAULT_SEQUENCE, context_limit(model) or DEFAULT_SEQUENCE)


def first_position(model: nn.Module) -> int:
    """Return the position of a sequence's first token. RoBERTa's positions start after its padding token's."""
    embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1
