"""Small copies of any architecture's default config, by the usual names of its sizes."""

import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY = 512
_DEPTH = r"(num|n)_(\w+_)?layers?|(encoder|decoder)_layers|depth|num_blocks"
_NOT_DEPTH = r".*(shared|dense|nextn|mtp|window|merge|expert|conv|feat).*"
# The most that each may be. No head or matmul depends on these.
_FREE = {
    r"(\w+_)?vocab(_size(_\w+)?)?": VOCABULARY,
    r"(\w+_)?intermediate_(size|dim)(_\w+)?|\w*ffn_(dim|hidden_size)|d_ff|dff|d_inner|n_inner": 96,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|n_group|topk_group|num_expert_group": 2,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"ngram_vocab_size_ratio": 1,
    r"(mamba_)?chunk_size": 16,
}
# For default configs that leave these unset, and so do not build.
_IF_UNSET = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_IF_UNSET |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 16}
_IF_UNSET |= {"indexer_compress_ratio": 4, "clip_qkv": 8.0}
# Defaults that keep a model from training on a few tokens.
_IF_PRESENT = {"is_decoder": True, "axial_pos_embds": False, "hash_seed": 0, "num_buckets": 2}
_WIDTH = r"hidden_size|d_model|n_embd|emb_dim|embed_dim|hidden_dim|embedding_dim|word_embed_proj_dim|lru_width"
_WIDTH += r"|attention_hidden_size|adapter_in(_dim|put_size)"
_WIDTH += r"|mamba_d_ssm"  # It must stay the product of the Mamba heads and their size.
_HEADS = r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads"


def shrunken(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """Settings to try, the smallest first. Not every size can be changed in every architecture."""
    for settings in (config.to_dict(), _completed(config.to_dict())):
        for heads in (2, 4, 8, None):
            for each_kind in (1, 2, None):
                yield _shrink(settings, heads, each_kind)


def _completed(settings: dict[str, Any]) -> dict[str, Any]:
    settings = {key: _completed(x) if isinstance(x, dict) else x for key, x in settings.items()}
    heads, depth = settings.get("num_attention_heads"), settings.get("num_hidden_layers") or 0
    values = _IF_UNSET | {"num_key_value_heads": heads, "head_dim": 64, "layer_types": ["full_attention"] * depth}
    values |= {"default_language": next(iter(settings.get("languages") or ()), None)}
    settings |= {key: value for key, value in values.items() if settings.get(key, "") is None}
    if "kv_n_heads" in settings:
        settings["rope_theta"] = 10000.0
    return settings | {key: value for key, value in _IF_PRESENT.items() if key in settings}


def _shrink(settings: dict[str, Any], heads: int | None, each_kind: int | None) -> dict[str, Any]:
    """Width and heads are divided alike, so that a head keeps its size."""
    settings = {key: _shrink(x, heads, each_kind) if isinstance(x, dict) else x for key, x in settings.items()}
    for tower in settings.values():
        if isinstance(tower, dict) and "adapter_out_dim" in tower and "text_config" in settings:
            tower["adapter_out_dim"] = settings["text_config"]["hidden_size"]

    def named(pattern: str) -> dict[str, int]:
        return {key: x for key, x in settings.items() if type(x) is int and re.fullmatch(pattern, str(key))}

    for pattern, most in _FREE.items():
        settings |= {key: min(x, most) for key, x in named(pattern).items()}
    settings |= {key: x % (VOCABULARY // 2) for key, x in named(r"\w+_token_(id|index)").items() if x >= VOCABULARY}
    if heads:
        now = next(iter(named(r"num_attention_heads|n_heads?|num_heads|decoder_attention_heads").values()), 16)
        for key, size in named(f"{_WIDTH}|{_HEADS}").items():
            settings[key] = max(size * heads // max(now, heads), 1)
    # Large weights would amplify any rounding.
    settings |= {key: min(settings[key], 0.02) for key in ("initializer_range", "init_std") if settings.get(key)}
    for key, depth in named(_DEPTH).items():
        if each_kind and not re.fullmatch(_NOT_DEPTH, key):
            _cut_depth(settings, key, depth, each_kind)
    return settings


def _cut_depth(settings: dict[str, Any], key: str, depth: int, each_kind: int) -> None:
    """To the first layers, enough for so many of each kind."""
    by_layer = {name: x for name, x in settings.items() if isinstance(x, list) and len(x) == depth > 4}
    kinds = [x for x in by_layer.values() if isinstance(x[0], str)]
    firsts = [index for x in kinds for index, kind in enumerate(x) if x[:index].count(kind) < each_kind]
    settings[key] = min(depth, max(4, max(firsts, default=0) + 1))
    settings.update({name: x[: settings[key]] for name, x in by_layer.items()})
    for name, value in settings.items():
        if name == "per_layer_config" and isinstance(value, dict):
            settings[name] = {index: own for index, own in value.items() if int(index) < settings[key]}
        elif re.fullmatch(r"\w+_(layers|layer_ids)", name) and isinstance(value, list) and name not in by_layer:
            settings[name] = [index for index in value if type(index) is not int or index < settings[key]]
