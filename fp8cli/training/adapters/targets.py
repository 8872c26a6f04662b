"""Turns `--lora-targets`, or its default of every linear in the blocks, into the names that peft takes."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fp8cli.errors import Fp8Error, UsageError
from fp8cli.model.layers import block_linears, embedding_and_head, expert_weight_names
from fp8cli.training.config import StepConfig


def target_settings(model: PreTrainedModel, config: StepConfig) -> dict[str, Any]:
    """Return `LoraConfig`'s target_modules and target_parameters."""
    modules = [layer.name for layer in block_linears(model)]
    stacks = expert_weight_names(model) if config.lora_experts else []
    if not modules:
        raise Fp8Error(f"{type(model).__name__} has no block linears that can take an adapter. Leave out --lora.")
    patterns = [part for given in config.lora_targets for part in re.split(r"[\s,]+", given.strip())]
    if patterns:
        ends = embedding_and_head(model)
        outside = [name for name, module in model.named_modules() if module in ends]
        chosen = {name for pattern in patterns for name in _matching(pattern, modules + stacks, outside)}
        modules, stacks = ([name for name in names if name in chosen] for names in (modules + outside, stacks))
    return {
        "target_modules": _shortest_names(model, modules) if modules else [],
        "target_parameters": _shortest_names(model, stacks, fewest_parts=2) if stacks else None,
    }


def _matching(pattern: str, names: Sequence[str], outside: Sequence[str]) -> list[str]:
    """Match a glob to whole parts of each name. The head and the embedding, which cost more, must be spelled out."""
    glob = "*" if pattern == "all-linear" else pattern
    found = [name for name in names if fnmatchcase(f".{name}.", f"*.{glob}.*")]
    found += [name for name in outside if f".{name}".endswith(f".{pattern}")]
    if not found:
        choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in (*names, *outside)))
        raise UsageError(f"--lora-targets '{pattern}' matches no layer that can take an adapter. There are: {choices}.")
    return found


def _shortest_names(model: nn.Module, names: list[str], fewest_parts: int = 1) -> list[str]:
    """Return short target names such as `q_proj`, which servers expect, unless they would match other modules too."""
    everything = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    for parts in range(fewest_parts, 3):
        endings = {".".join(name.split(".")[-parts:]) for name in names}
        if {name for name in everything if ".".join(name.split(".")[-parts:]) in endings} == set(names):
            return sorted(endings)
    return names
