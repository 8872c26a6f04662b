"""Tells FP8 and MXFP4 checkpoints, which can be dequantized and trained, from those that are quantized otherwise."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from fp8cli.errors import Fp8Error


def quantization_of(config: PreTrainedConfig) -> dict[str, Any]:
    for holder in (config, getattr(config, "text_config", None)):
        if settings := getattr(holder, "quantization_config", None):
            return settings if isinstance(settings, dict) else {"quant_method": str(settings)}
    return {}


def is_mxfp4(settings: dict[str, Any]) -> bool:
    return str(settings.get("quant_method")).lower() == "mxfp4"


def without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    plain = copy.deepcopy(config)
    for holder in (plain, getattr(plain, "text_config", None)):
        if holder is not None:
            vars(holder).pop("quantization_config", None)
    return plain


def refuse_quantized(model: str, config: PreTrainedConfig) -> None:
    """Refuse a model that is quantized to anything but FP8 or MXFP4. The config tells, before any download."""
    settings = quantization_of(config)
    if settings and (name := _unreadable_format(settings)):
        raise Fp8Error(f"{model} is already quantized ({name}). Use the unquantized model that it was made from.")


def block_sizes(settings: dict[str, Any]) -> list[tuple[int, int]]:
    """Return each (rows, columns) that one scale may cover, according to a quantization config."""
    sizes = [settings.get("weight_block_size")]
    for weights in _weight_schemes(settings):
        sizes += [weights.get("block_structure"), weights.get("group_size") and (1, weights["group_size"])]
    pairs = [size.split("x") if isinstance(size, str) else size for size in sizes if size]
    return [(int(rows), int(columns)) for rows, columns in pairs]


def _weight_schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def _unreadable_format(settings: dict[str, Any]) -> str | None:
    method = str(settings.get("quant_method", "bitsandbytes")).lower()
    if method in ("fp8", "fbgemm_fp8", "mxfp4") or (method, settings.get("quant_algo")) == ("modelopt", "FP8"):
        return None
    if method != "compressed-tensors":
        return method.upper()
    for weights in _weight_schemes(settings):
        if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            return f"compressed-tensors, {weights.get('num_bits')}-bit {weights.get('type', 'int')}"
        if weights.get("symmetric") is False or weights.get("actorder") in ("group", True):
            return "compressed-tensors, with zero points or reordered columns"
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "compressed-tensors, with rotated or sparse weights"
    return None
