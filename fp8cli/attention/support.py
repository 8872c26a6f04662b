"""Tells from a model's config and modules how it mixes tokens, and whether its samples can be packed."""

import inspect
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from fp8cli.compat.hf_models import attention_implementation, takes_varlen_attention
from fp8cli.compat.linear_attention import delta_rule_namespace
from fp8cli.model.blocks import blocks_of
from fp8cli.model.dimensions import config_value, first_position, text_setting

_KNOWN_LAYERS = {"full_attention", "sliding_attention"}


class AttentionLayer(NamedTuple):
    heads: int
    size: int
    window: int | None = None
    is_linear: bool = False  # It is a gated delta rule.


def attention_layers(model: nn.Module) -> list[AttentionLayer]:
    """Describe the attention of each of the text model's layers."""
    depth, heads = config_value(model, "num_hidden_layers") or 1, config_value(model, "num_attention_heads") or 0
    size = config_value(model, "head_dim") or (config_value(model, "hidden_size") or 0) // max(heads, 1)
    own_sizes, linear = {}, set()
    for module in model.modules():
        index, attributes = vars(module).get("layer_idx"), vars(module)
        if index is not None and type(attributes.get("head_dim")) is int:
            own_sizes[index] = attributes["head_dim"]
        if index is not None and delta_rule_namespace(module):
            linear.add(index)
    rule = (
        config_value(model, "linear_num_value_heads") or heads,
        config_value(model, "linear_value_head_dim") or size,
    )
    return [
        AttentionLayer(*rule, is_linear=True)
        if index in linear
        else AttentionLayer(heads, own_sizes.get(index, size), window)
        for index, window in enumerate(sliding_windows(model)[:depth])
    ]


def sliding_windows(model: nn.Module) -> list[int | None]:
    """Return each layer's window, as the config gives it."""
    depth, window = config_value(model, "num_hidden_layers") or 1, config_value(model, "sliding_window")
    kinds = text_setting(model, "layer_types") or ["sliding_attention"] * depth
    return [window if kind == "sliding_attention" else None for kind in kinds]


def has_attention_softcap(model: nn.Module) -> bool:
    return bool(text_setting(model, "attn_logit_softcapping"))


def has_sinks(model: nn.Module) -> bool:
    """Return whether attention has a learned logit for each head, which joins its softmax."""
    return any(isinstance(getattr(module, "sinks", None), nn.Parameter) for module in model.modules())


def replaces_eager_attention(model: nn.Module) -> bool:
    """Return whether the model is eager only for a softcap or for sinks, which SDPA lacks and our kernels have."""
    return has_attention_softcap(model) or has_sinks(model)


def has_dense_scores(model: nn.Module) -> bool:
    """Return whether attention writes its scores [B, heads, S, S] to memory, as transformers' eager attention does."""
    is_eager = isinstance(model, PreTrainedModel) and attention_implementation(model.config) == "eager"
    return is_eager and why_not_varlen(model) is not None


def why_not_varlen(model: nn.Module) -> str | None:
    """Return why the model cannot use `packed_attention`, or None if it can, as far as its structure tells."""
    if not isinstance(model, PreTrainedModel) or not takes_varlen_attention(model):
        return "it does not take a variable-length attention kernel"
    if attention_implementation(model.config) == "eager" and not replaces_eager_attention(model):
        return "its attention is eager"
    kinds = set(text_setting(model, "layer_types") or ())
    has_delta_rule = "linear_attention" in kinds and any(map(delta_rule_namespace, model.modules()))
    if unknown := kinds - _KNOWN_LAYERS - ({"linear_attention"} if has_delta_rule else set()):
        return f"it has {min(unknown).replace('_', ' ')} layers of an unknown kind"
    decoder: Any = model.get_decoder()
    if "position_ids" not in inspect.signature(decoder.forward).parameters or first_position(model):
        return "it numbers its own positions"
    blocks = blocks_of(decoder if model.config.sub_configs else model)
    return "its recurrent layers cannot be reset" if any(map(has_unknown_mixer, blocks)) else None


def has_unknown_mixer(block: nn.Module) -> bool:
    """Return whether a block has a convolution over its tokens, as recurrent layers do, outside a gated delta rule."""
    if isinstance(block, nn.Conv1d):
        return True
    return not delta_rule_namespace(block) and any(map(has_unknown_mixer, block.children()))


def _rope_settings(model: nn.Module) -> list[dict[str, Any]]:
    """Return the rotary embedding's settings, of which a model may have one set for each kind of layer."""
    settings = text_setting(model, "rope_parameters") or {}
    return [x for x in (settings, *settings.values()) if isinstance(x, dict) and "rope_type" in x]


def has_dynamic_rope(model: nn.Module) -> bool:
    """Return whether the model reads a batch's largest position on the host, to choose its rotary frequencies."""
    return any("dynamic" in str(x["rope_type"]) or x["rope_type"] == "longrope" for x in _rope_settings(model))


def depends_on_longest_row(model: nn.Module, seq_len: int) -> bool:
    """Return whether rows of this length can change the rotary frequencies of the whole batch."""
    own = config_value(model, "original_max_position_embeddings") or seq_len
    limits = (
        x.get("original_max_position_embeddings", own) for x in _rope_settings(model) if x["rope_type"] == "longrope"
    )
    return any(limit < seq_len for limit in limits)


def why_not_at_length(model: nn.Module, seq_len: int) -> str | None:
    """Return why samples that stay apart in a short row would not in one of `seq_len`, or None if nothing says so."""
    if depends_on_longest_row(model, seq_len):
        return "at this length, the longest sample would choose the rotary frequencies for all"
    # A chunk or window matters only in a longer row, but Llama 4's temperature changes at its limit's own token.
    reached = {"attention_chunk_size": seq_len - 1, "keep_window_size": seq_len - 1}
    if text_setting(model, "attn_temperature_tuning"):
        reached["floor_scale"] = seq_len
    for name, furthest in reached.items():
        if (limit := config_value(model, name)) and limit <= furthest:
            return f"past {limit} tokens, its attention depends on a token's place in the row"
    return None
