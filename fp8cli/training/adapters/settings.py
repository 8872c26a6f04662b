"""Reads peft's `LoraConfig`, from `--lora-config` or from an adapter given as MODEL. Imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from fp8cli.errors import UsageError, first_line, suggest
from fp8cli.limits import LARGEST_SETTINGS, read_json
from fp8cli.settings import brief, flag
from fp8cli.yaml_files import read_mapping

_ADAPTER_CONFIG = "adapter_config.json"
_FLAGS = {"r": "lora", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
_TYPES: dict[str, Any] = {
    "r": int,
    "lora_alpha": float,
    "lora_dropout": float,
    "target_modules": list[str] | str,
    "exclude_modules": list[str] | str,
    "target_parameters": list[str],
    "layers_to_transform": list[int] | int,
    "layers_pattern": list[str] | str,
    "rank_pattern": dict[str, int],
    "alpha_pattern": dict[str, float],
    "use_rslora": bool,
    "use_dora": bool,
    "bias": Literal["none", "all", "lora_only"],
    "modules_to_save": list[str],
    "ensure_weight_tying": bool,
    "trainable_token_indices": list[int] | dict[str, list[int]],
    # The other ways to start an adapter change the base's weights, or need a pass over the data.
    "init_lora_weights": bool | Literal["gaussian", "orthogonal"],
}
# These describe a saved adapter, follow from the model, or apply only to settings that are refused.
_IGNORED = {"task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"}
_IGNORED |= {"fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"}


def is_adapter_folder(model: Any) -> bool:
    return isinstance(model, str | Path) and Path(model, _ADAPTER_CONFIG).is_file()


def lora_settings(model: Any, lora_config: Path | None) -> dict[str, Any]:
    """Return the keywords for `LoraConfig` that MODEL or the file gives."""
    if not is_adapter_folder(model):
        return _read(lora_config) if lora_config else {}
    if lora_config:
        raise UsageError(f"{model} is an adapter, which keeps its own settings. Leave out --lora-config.")
    return _read(Path(model, _ADAPTER_CONFIG))


def with_lora_settings(values: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options, with the rank, alpha and dropout of `settings` where no flag gives them."""
    implied = {name: settings[key] for key, name in _FLAGS.items() if key in settings}
    if is_adapter_folder(model := values.get("model")):
        changed = [name for name in ("lora", "lora_alpha") if values.get(name, implied.get(name)) != implied.get(name)]
        if changed := changed + ["lora_targets"] * bool(values.get("lora_targets")):
            raise UsageError(
                f"{model} is an adapter, which keeps its own rank, alpha and targets. Leave out {flag(changed[0])}, "
                "or merge the adapter with fp8 export and train a new one on that."
            )
    return implied | dict(values)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = dict(read_json(path, LARGEST_SETTINGS)) if path.suffix == ".json" else read_mapping(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, TypeError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{path} is not a JSON object ({first_line(error)}). Fix it.") from error
    if (kind := content.pop("peft_type", None)) not in (None, "LORA"):
        raise UsageError(f"{path} has the peft_type {brief(kind)}, and fp8 train trains only LORA. Use fp8 run.")
    if content.get("init_lora_weights") == "eva" and path.name == _ADAPTER_CONFIG:  # It has done its work.
        content |= {"init_lora_weights": True, "eva_config": None}
    # peft saves every setting, and those that are off have empty values.
    if others := [key for key, value in content.items() if value and key not in {*_TYPES, *_IGNORED}]:
        listed = ", ".join(map(brief, others[:20]))
        raise UsageError(f"{path} sets {listed}, which fp8 train does not take. {suggest(others[0], _TYPES)}")
    return {key: _checked(path, key, value) for key, value in content.items() if key in _TYPES and value is not None}


def _checked(path: Path, key: str, value: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError  # Imported late, to keep --help quick.

    try:
        return TypeAdapter(_TYPES[key]).validate_python(value)
    except ValidationError as error:
        wanted = "; or ".join(each["msg"].removeprefix("Input ") for each in error.errors()[:2])
        raise UsageError(f"In {path}, '{key}' cannot be {brief(value)}: it {wanted}.") from error
