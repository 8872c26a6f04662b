"""The plugin for accelerate, and through it for transformers' Trainer and TRL."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fp8cli import Plugin, PluginContext
from fp8cli_plugins.torchao import is_plain_tensorwise, refused_layers
from fp8cli_plugins.trained import Undecided, is_frozen, largest_first

if TYPE_CHECKING:
    from torch import nn

plugin = Plugin()
_undecided = Undecided()

# Their losses multiply by the head's weight, and never call the head.
_BYPASS_THE_HEAD = ("trl", "liger_kernel")


@plugin.wraps("accelerate.accelerator", "Accelerator.prepare")
def prepare(context: PluginContext, original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    optimizers = [item for item in args if isinstance(item, torch.optim.Optimizer)]
    for model in largest_first(item for item in args if isinstance(item, torch.nn.Module)):
        if optimizers or is_frozen(model):
            _undecided.add(model)
        else:
            _convert(context, accelerator, model)
    _undecided.settle(optimizers, lambda model: _convert(context, accelerator, model))
    return original(accelerator, *args, **kwargs)


@plugin.wraps("accelerate.accelerator", "Accelerator.prepare_model")
def prepare_model(
    context: PluginContext,
    original: Callable[..., Any],
    accelerator: Any,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
    **kwargs: Any,
) -> Any:
    if evaluation_mode or is_frozen(model):
        _undecided.add(model)
    elif model not in _undecided:
        _convert(context, accelerator, model)
    return original(accelerator, model, device_placement, evaluation_mode, **kwargs)


@plugin.wraps("accelerate.accelerator", "Accelerator._prepare_ao")
def prepare_torchao(context: PluginContext, original: Callable[..., Any], accelerator: Any, *args: Any) -> Any:
    """Intercept accelerate's own float8. `prepare` has converted for tensorwise; torchao runs any other recipe."""
    handler = accelerator.ao_recipe_handler
    if not _wants_another_recipe(accelerator):
        if accelerator.is_fsdp2 and handler and handler.config.enable_fsdp_float8_all_gather:
            context.note("FSDP gathers the weights in high precision, though the script asks for float8.")
        return args
    if not accelerator.is_fsdp2:
        # The float8 all-gather would replace the weights, and leave the optimizer holding the old ones.
        handler.config = dataclasses.replace(handler.config, enable_fsdp_float8_all_gather=False)
    return original(accelerator, *args)


@plugin.wraps("accelerate.accelerator", "Accelerator._prepare_te", optional=True)
def prepare_transformer_engine(context: PluginContext, _original: Callable[..., Any], _: Any, *args: Any) -> Any:
    context.note("Transformer Engine's layers and recipe, which the script asks for, are not used.")
    return args


def _wants_another_recipe(accelerator: Any) -> bool:
    handler = accelerator.ao_recipe_handler
    return handler is not None and not is_plain_tensorwise(handler.config)


def _convert(context: PluginContext, accelerator: Any, model: nn.Module) -> None:
    if _wants_another_recipe(accelerator):
        return
    module_filter = getattr(accelerator.ao_recipe_handler, "module_filter_func", None)
    leave = refused_layers(model, module_filter) if module_filter else {}
    bypasser = next((name for name in _BYPASS_THE_HEAD if name in sys.modules), None)
    find_head = getattr(model, "get_output_embeddings", None)
    if bypasser and find_head and (head := find_head()) is not None:
        leave[head] = f"{bypasser} reads its .weight in place of calling it"
    will_compile = accelerator.state.dynamo_plugin.backend != "NO"
    recipe = "tensorwise" if accelerator.ao_recipe_handler else None
    context.convert(model, leave=leave, recipe=recipe, compile=will_compile or None)
