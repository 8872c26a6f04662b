"""Checks a model's files against the limits before transformers, which has no limits, reads them."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.configuration_utils import get_configuration_file
from transformers.utils import cached_file

from fp8cli import limits
from fp8cli.limits import LimitError

# The largest size of each file that is read when the weights, the tokenizer or the processor load.
_BESIDE_THE_CONFIG = {
    **dict.fromkeys(("generation_config.json", "adapter_config.json", "processor_config.json"), limits.LARGEST_CONFIG),
    **dict.fromkeys(("preprocessor_config.json", "video_preprocessor_config.json"), limits.LARGEST_CONFIG),
    **dict.fromkeys(("chat_template.json", "chat_template.jinja"), limits.LARGEST_CONFIG),
    **dict.fromkeys(("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"), limits.LARGEST_JSON),
    **dict.fromkeys(("model.safetensors.index.json", "pytorch_model.bin.index.json"), limits.LARGEST_JSON),
}
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json", "vocab.txt", "merges.txt", "tokenizer.model")

# Architectures name their counts differently. The first pattern that matches a whole key gives its limit.
_REPEATED = (
    "layers|blocks|stages|depths?|repeats|feature_levels|stacks|codebooks|quantizers|flows|networks|convs|cycles|loops"
)
_COUNTS = (
    (limits.MOST_LABELS, r"(.*_)?(num|n)_(.*_)?(labels|classes)"),
    (limits.MOST_EXPERTS, r"(.*_)?(experts|num_expert|expert_num)"),
    (limits.MOST_LAYERS, rf"(.*_)?({_REPEATED})(_per_.*)?|(.*_)?(n|num)_?(layers?|block)|.*(layer|block)_num(ber)?"),
    (limits.MOST_LAYERS, r"attention_types|block_sizes|first_k_dense_replace|depth_(coefficient|multiplier)"),
    (limits.MOST_LAYERS, r"(.*_)?(hidden_groups|code_groups|group_num|num_inputs|hash_functions|point_embeddings)"),
    (limits.MOST_LAYERS, r"group_detr|n_codes_total|num_image_with_embedding|num_conv_pos_embeddings|merger_times"),
    (limits.MOST_LAYERS, r"num_self_attends_per_block|decoder_n_points|num_multimask_outputs"),
    (limits.MOST_LAYERS, r"conv_symmetric_num|enc_res2net_scale|num_input_timesteps|num_query_pool|mesh_splits"),
    (limits.MOST_EXPERTS, r"(.*_)?(heads|n_head)"),
    (limits.LARGEST_WIDTH, r"(.*_)?(hidden_size|intermediate_size|dim|d_model|d_ff|d_kv|n_embd|n_inner)"),
)
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers")
# A config's entries with these names map labels or tokens, so their keys are not settings.
_TABLES = re.compile(r".*(2id|_to_id|_map)")


def check_config_files(model: str) -> None:
    """Check config.json, and the files beside it in a local folder. From the Hub, fetch only the config."""
    path, config = Path(model), None
    if found := path if path.is_file() else _fetch(model, "config.json"):
        with contextlib.suppress(OSError, ValueError):
            config = limits.read_json(found, limits.LARGEST_CONFIG)
    if isinstance(config, dict) and "configuration_files" in config and not path.is_file():
        _check(_fetch(model, get_configuration_file(config["configuration_files"])), limits.LARGEST_CONFIG)
    for name, largest in _BESIDE_THE_CONFIG.items():
        _check(path / name, largest)


def check_tokenizer_files(model: str) -> None:
    """Check the vocabulary of a local folder. From the Hub, fetch and check the files that every model has."""
    if Path(model).exists():
        for name in _VOCABULARIES:
            _check(Path(model, name), limits.LARGEST_JSON)
        return
    with contextlib.suppress(OSError):
        _check(_fetch(model, "generation_config.json"), limits.LARGEST_CONFIG)
        for name in ("tokenizer_config.json", "tokenizer.json"):
            _check(_fetch(model, name), limits.LARGEST_JSON)


def _fetch(model: str, name: str) -> Path | None:
    found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _check(path: Path | None, largest: int) -> None:
    """Refuse a file that is past a limit. A missing or broken one is left to transformers, which may not need it."""
    if path:
        with contextlib.suppress(OSError, ValueError):
            (limits.read_json_text if path.suffix == ".json" else limits.read_bytes)(path, largest)


def check_counts(model: str, config: dict[str, Any]) -> None:
    """Refuse a parsed config.json whose counts would make transformers loop or allocate without end."""

    def require(count: float, most: int, what: str) -> None:
        if count > most:
            raise LimitError(f"The config.json of {model} has {what} above the limit of {most:,}. Fix the file.")

    values = list(_values(config))
    require(len(values), limits.MOST_CONFIG_VALUES, "a number of values")
    for section in (value for value in values if isinstance(value, dict)):
        for key in ("id2label", "label2id"):
            require(len(section[key]) if isinstance(section.get(key), dict) else 0, limits.MOST_LABELS, f"'{key}'")
    for section in _sections(config):
        layers = max(_count(key, section.get(key)) for key in _LAYER_COUNTS)
        for key, value in section.items():
            count, most = _count(key, value), None
            if count > 1:
                most = next((most for most, pattern in _COUNTS if re.fullmatch(pattern, key[-80:].lower())), None)
            is_experts = "expert" in key and most == limits.MOST_EXPERTS
            if most is None or (is_experts and section.get("model_type") == "doge"):  # Its experts are embedding rows.
                continue
            require(count, most, f"'{key[-80:]}'")
            if is_experts:
                require(count * layers, limits.MOST_EXPERTS_IN_ALL_LAYERS, f"'{key[-80:]}' times its layers")


def _values(value: Any) -> Iterator[Any]:
    """Yield `value` and everything nested in it."""
    pending = [value]
    while pending:
        yield (value := pending.pop())
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _sections(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the config and its sub-configs at any depth."""
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if isinstance(item, dict | list) and not _TABLES.fullmatch(key)]
    for item in value if isinstance(value, list) else ():
        yield from _sections(item)


def _count(key: str, value: Any) -> float:
    """Return the count that a config's entry stands for. A list holds a count per stage, or indices of layers."""
    if not isinstance(value, list):
        return value if isinstance(value, int | float) else 0
    if key.endswith("layers") and "num" not in key:  # Some configs list the widths of an MLP under such a name.
        return 0
    counts = [_count(key, item) for item in value]
    return sum(counts) if key.endswith("depths") else max(counts, default=0)
