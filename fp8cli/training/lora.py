"""Adds LoRA adapters through peft. Plans keep the names that layers had before, as in `fp8 inspect`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fp8cli.compat.modules import name_under_peft, peft_copies
from fp8cli.compat.sharded_loading import share_part
from fp8cli.errors import Fp8Error
from fp8cli.hf.loading import is_in_head
from fp8cli.hf.tasks import PEFT_TASKS, is_auto_class_for
from fp8cli.model.layers import block_linears, expert_weight_names
from fp8cli.plans.plan import Plan
from fp8cli.training.config import StepConfig


def add_adapters(model: PreTrainedModel, config: StepConfig, task: str = "causal", new: Sequence[str] = ()) -> Any:
    """Add adapters in place, and return the PEFT model that saves them. `new` names randomly initialized parameters."""
    from peft import LoraConfig, get_peft_model

    layers = block_linears(model)
    stacks = expert_weight_names(model) if config.lora_experts else []
    if not layers:
        raise Fp8Error(f"{type(model).__name__} has no block linears that can take an adapter. Leave out --lora.")
    if new and task != "classification":
        raise Fp8Error(f"This model has no trained {new[0]}, which LoRA would leave random. Leave out --lora.")
    assert config.lora
    # With a task type, peft's auto classes build that task's class, which for a model with towers may be the text
    # model alone, under other names. Without one, peft records this model's class and builds that.
    settings = LoraConfig(
        r=config.lora,
        lora_alpha=config.alpha,  # type: ignore[arg-type]
        target_modules=_shortest_names(model, [layer.name for layer in layers]),
        target_parameters=_shortest_names(model, stacks, fewest_parts=2) if stacks else None,
        fan_in_fan_out=all(layer.kind == "conv1d" for layer in layers),
        modules_to_save=_head_modules(model, new) if task == "classification" else None,
        task_type=PEFT_TASKS.get(task) if is_auto_class_for(model, task) else None,
    )
    with warnings.catch_warnings(action="ignore"):  # peft warns of fan_in_fan_out in mixed models, and corrects it.
        adapted: Any = get_peft_model(model, settings, autocast_adapter_dtype=False)  # peft's default is float32.
    if adapted.peft_config["default"].target_parameters and not stacks:
        raise Fp8Error("This peft puts adapters on stacked experts, which were not planned. Run: pip install -U peft")
    for original, copy in peft_copies(model):
        share_part(original, copy)
    if model.name_or_path and Path(model.name_or_path).is_dir():  # A relative path would work only from here.
        adapted.peft_config["default"].base_model_name_or_path = str(Path(model.name_or_path).resolve())
    return adapted


def plan_under_adapters(model: nn.Module, plan: Plan) -> Plan:
    """Return the plan with the names that its layers have inside peft's wrappers."""
    layers = (replace(layer, name=name_under_peft(model, layer.name)) for layer in plan.layers)
    return replace(plan, layers=tuple(layers))


def _shortest_names(model: nn.Module, names: list[str], fewest_parts: int = 1) -> list[str]:
    """Return short target names such as `q_proj`, which servers expect, unless they would match other modules too."""
    everything = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    for parts in range(fewest_parts, 3):
        endings = {".".join(name.split(".")[-parts:]) for name in names}
        if {name for name in everything if ".".join(name.split(".")[-parts:]) in endings} == set(names):
            return sorted(endings)
    return names


def _head_modules(model: PreTrainedModel, new: Sequence[str]) -> list[str]:
    """Return the modules to train in full: a classifier's head, and its pooler if that is new."""
    outside = [name for name, _ in model.named_parameters() if is_in_head(model, name) and ".pooler." not in name]
    poolers = [f"{name.partition('.pooler.')[0]}.pooler" for name in new if ".pooler." in name]
    return sorted({*(name.partition(".")[0] for name in outside), *poolers})
