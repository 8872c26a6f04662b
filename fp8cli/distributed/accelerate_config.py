"""Reads our settings from an accelerate config file, or from its launcher's variables. Imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp8cli.errors import UsageError
from fp8cli.yaml_files import read_mapping

_SAME = ("num_machines", "machine_rank", "main_process_ip", "main_process_port")
_ENGINES = ("fsdp", "deepspeed", "megatron_lm")
# With these variables set, accelerate would wrap the model twice, and transformers would load it on one rank alone.
OVERRULED = tuple(f"ACCELERATE_USE_{name.upper()}" for name in (*_ENGINES, "parallelism_config", "cpu"))


def from_file(path: Path) -> dict[str, Any]:
    config = read_mapping(path)
    if "distributed_type" not in config or config.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        raise UsageError(f"{path} is no accelerate config for this machine. Make one with: accelerate config")
    nested = [part for part in (config.get("fsdp_config"), config.get("parallelism_config")) if isinstance(part, dict)]
    details = {key: value for part in nested for key, value in part.items()}
    kind = str(config["distributed_type"] or "no").lower()  # YAML reads a bare NO as false.
    settings = {"processes": config.get("num_processes"), **{name: config.get(name) for name in _SAME}}
    if str(config.get("gpu_ids") or "all") != "all" and settings["processes"] == 1:
        raise UsageError(f"{path} picks a GPU for one process. Use CUDA_VISIBLE_DEVICES in its place.")
    return settings | _strategy(kind, details, str(path))


def from_variables(variables: Mapping[str, str]) -> dict[str, Any]:
    details = {name.lower(): value for name, value in variables.items()}
    kind = next((name for name in _ENGINES if _is_true(details.get(f"accelerate_use_{name}"))), "no")
    return _strategy(kind, details, "accelerate's config")


def _strategy(kind: str, details: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Translate accelerate's distributed type and FSDP keys into --strategy and --cpu-offload."""

    def is_split(axis: str) -> bool:
        return str(details.get(f"parallelism_config_{axis}_size") or 1) != "1"

    unsupported = [f"{axis}_size above 1" for axis in ("tp", "cp", "sp") if is_split(axis)]
    unsupported += [kind] * (kind not in ("no", "fsdp") and not kind.startswith("multi_"))
    if unsupported:
        raise UsageError(
            f"{source} asks for {unsupported[0]}, and fp8 train has DDP and FSDP2 alone. Choose one of those."
        )
    if kind != "fsdp":
        return {}
    mode = f"{details.get('fsdp_sharding_strategy')} {details.get('fsdp_reshard_after_forward')}".upper()
    strategy = "ddp" if "NO_SHARD" in mode else "hsdp" if "HYBRID" in mode or is_split("dp_replicate") else "fsdp"
    return {"strategy": strategy, "cpu_offload": _is_true(details.get("fsdp_offload_params")) or None}


def _is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "1")
