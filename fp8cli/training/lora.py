"""Adds LoRA adapters through peft. Plans keep the names that layers had before, as in `fp8 inspect`."""

import copy
import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fp8cli.compat.modules import name_under_peft, peft_copies, unwrapped
from fp8cli.compat.peft_experts import is_param_wrapper
from fp8cli.compat.sharded_loading import share_part
from fp8cli.errors import Fp8Error, UsageError, first_line, require_extra
from fp8cli.hf.loading import is_in_head
from fp8cli.hf.tasks import PEFT_TASKS, is_auto_class_for
from fp8cli.model.experts import is_in_registry
from fp8cli.model.layers import block_linears, expert_weight_names
from fp8cli.plans.plan import Plan
from fp8cli.settings import without
from fp8cli.training.adapters.targets import target_settings
from fp8cli.training.config import StepConfig

log = logging.getLogger(__name__)

_TARGETS = ("target_modules", "target_parameters")
_HEADS_OF_PEFT = ("classifier", "score")  # peft lists both for any classifier.


def add_adapters(
    model: PreTrainedModel,
    config: StepConfig,
    task: str = "causal",
    new: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """Add adapters in place, and return the PEFT model that saves them.

    `new` names randomly initialized parameters, and `settings` has further keywords of `LoraConfig`.
    """
    from peft import LoraConfig, get_peft_model

    if new and task != "classification":
        raise Fp8Error(f"This model has no trained {new[0]}, which LoRA would leave random. Leave out --lora.")
    keywords = _keywords(model, config, task, new, settings or {})
    has_own_targets = any(name in (settings or ()) for name in _TARGETS)
    try:
        with warnings.catch_warnings(action="ignore"):  # peft warns of fan_in_fan_out in mixed models, and corrects it.
            adapted: Any = get_peft_model(model, LoraConfig(**keywords), autocast_adapter_dtype=False)
    except (ValueError, TypeError, re.error) as error:
        raise UsageError(f"peft refuses these LoRA settings: {first_line(error)}. Change them.") from error
    made = adapted.peft_config["default"]
    if made.target_parameters and not (keywords.get("target_parameters") or has_own_targets):
        raise Fp8Error("This peft puts adapters on stacked experts, which were not planned. Run: pip install -U peft")
    for stack in (unwrapped(wrapper) for wrapper in filter(is_param_wrapper, model.modules())):
        if not is_in_registry(stack):
            raise UsageError(
                f"{type(stack).__name__} cannot take adapters on its parameters, as only the experts in transformers' "
                "registry can. Take it out of target_parameters."
            )
    _add_dropout(model, made, config.lora_dropout)
    for original, trained in peft_copies(model):
        share_part(original, trained)
    if model.name_or_path and Path(model.name_or_path).is_dir():  # A relative path would work only from here.
        made.base_model_name_or_path = str(Path(model.name_or_path).resolve())
    return adapted


def adapted_copy(model: PreTrainedModel, config: StepConfig, task: str, settings: Mapping[str, Any]) -> Any | None:
    """Try adapters other than the default ones on a copy of a meta model, and return the PEFT model."""
    if not (config.lora and (settings or config.lora_targets or config.lora_dropout)):
        return None
    require_extra("peft", "lora", "--lora")
    if settings.get("use_dora") and config.lora_base == "fp8":
        raise UsageError("DoRA reads the base's weights in bf16. Leave out --lora-base fp8.")
    _check_names(model, settings)
    # On the meta device, only the plain start works.
    adapted = add_adapters(copy.deepcopy(model), config, task, (), {**settings, "init_lora_weights": True})
    if config.lora_dropout and any(map(is_param_wrapper, adapted.modules())):
        log.warning("peft has no dropout for stacked experts, so only the other layers' adapters get it.")
    return adapted


def plan_under_adapters(model: nn.Module, plan: Plan) -> Plan:
    """Return the plan with the names that its layers have inside peft's wrappers."""
    layers = (replace(layer, name=name_under_peft(model, layer.name)) for layer in plan.layers)
    return replace(plan, layers=tuple(layers))


def _keywords(
    model: PreTrainedModel, config: StepConfig, task: str, new: Sequence[str], settings: Mapping[str, Any]
) -> dict[str, Any]:
    # `model.token_rows` trains single tokens' rows, and `_add_dropout` adds the dropout.
    keywords = copy.deepcopy(without(settings, "trainable_token_indices", "lora_dropout"))
    if config.lora_targets or not any(name in settings for name in _TARGETS):
        keywords |= target_settings(model, config)
        if settings.get("layers_to_transform") is not None:
            _restrict_to_layers(keywords)
    if keywords.get("use_dora") and keywords.get("target_parameters"):
        raise UsageError("peft has no DoRA for stacked experts. Add --no-lora-experts.")
    if task == "classification":
        keywords["modules_to_save"] = sorted({*keywords.get("modules_to_save", ()), *_head_modules(model, new)})
    # With a task type, peft's auto classes build that task's class, which for a model with towers may be the text
    # model alone, under other names. Without one, peft records this model's class and builds that.
    return keywords | {
        "r": config.lora,
        "lora_alpha": config.alpha,
        "fan_in_fan_out": all(layer.kind == "conv1d" for layer in block_linears(model)),
        "task_type": PEFT_TASKS.get(task) if is_auto_class_for(model, task) else None,
    }


def _restrict_to_layers(keywords: dict[str, Any]) -> None:
    """peft applies `layers_to_transform` only to targets that are the end of a name, and never to stacked experts."""
    if keywords["target_parameters"]:
        raise UsageError("peft's layers_to_transform skips stacked experts. Choose layers with --lora-targets.")
    names = keywords["target_modules"]
    keywords["target_modules"] = [name.partition(".")[2] if name.count(".") > 2 else name for name in names]


def _add_dropout(model: nn.Module, made: Any, probability: float) -> None:
    """peft refuses a config with dropout and stacked experts. There the linears get it, and it is not recorded."""
    if not probability:
        return
    made.lora_dropout = 0.0 if made.target_parameters else probability
    for module in list(model.modules()):
        if "default" in getattr(module, "lora_dropout", ()) and not is_param_wrapper(module):
            module.get_submodule("lora_dropout").add_module("default", nn.Dropout(probability))


def _check_names(model: PreTrainedModel, settings: Mapping[str, Any]) -> None:
    """Warn of a name that matches nothing, which peft passes over."""
    names = [name for name, _ in model.named_modules()] + expert_weight_names(model)
    for key in ("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "alpha_pattern"):
        for given in () if isinstance(settings.get(key), str) else settings.get(key, ()):
            try:
                pattern = re.compile(rf"(.*\.)?({given if key.endswith('pattern') else re.escape(given)})")
            except re.error as error:
                raise UsageError(f"'{given}' in LoRA's {key} is no regular expression ({error}). Fix it.") from error
            if given not in _HEADS_OF_PEFT and not any(map(pattern.fullmatch, names)):
                log.warning("'%s' in LoRA's %s matches no module of this model.", given, key)


def _head_modules(model: PreTrainedModel, new: Sequence[str]) -> list[str]:
    """Return the modules to train in full: a classifier's head, and its pooler if that is new."""
    outside = [name for name, _ in model.named_parameters() if is_in_head(model, name) and ".pooler." not in name]
    poolers = [f"{name.partition('.pooler.')[0]}.pooler" for name in new if ".pooler." in name]
    return sorted({*(name.partition(".")[0] for name in outside), *poolers})
