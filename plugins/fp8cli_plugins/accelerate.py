"""The plugin for accelerate, and through it for transformers' Trainer and TRL."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from fp8cli import Plugin, PluginContext
from fp8cli_plugins.torchao import is_plain_tensorwise, refused_layers
from fp8cli_plugins.trained import Undecided, is_frozen, largest_first
from fp8cli_plugins.trainers import why_forward_must_be_exact

if TYPE_CHECKING:
    from torch import nn

plugin = Plugin()
_undecided = Undecided()
_heads: WeakSet[nn.Module] = WeakSet()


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


@plugin.wraps("transformers.generation.utils", "GenerationMixin.generate", optional=True)
@plugin.wraps("transformers.generation.continuous_batching", "ContinuousMixin.generate_batch", optional=True)
def generate(context: PluginContext, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    with context.paused(model):
        return original(model, *args, **kwargs)


@plugin.wraps("trl.kernels.chunked_logprob", "ChunkedLogProbFunction.apply", optional=True)
def score_tokens(context: PluginContext, original: Callable[..., Any], function: Any, *args: Any) -> Any:
    from fp8cli_plugins.trl_head import log_probs

    return log_probs(context, _heads, original, function, *args)


def _wants_another_recipe(accelerator: Any) -> bool:
    handler = accelerator.ao_recipe_handler
    return handler is not None and not is_plain_tensorwise(handler.config)


def _convert(context: PluginContext, accelerator: Any, model: nn.Module) -> None:
    if reason := why_forward_must_be_exact():
        context.keep_forward_exact(model, reason)
    if _wants_another_recipe(accelerator):
        return
    module_filter = getattr(accelerator.ao_recipe_handler, "module_filter_func", None)
    leave = refused_layers(model, module_filter) if module_filter else {}
    find_head = getattr(model, "get_output_embeddings", None)
    if find_head and (head := find_head()) is not None:
        _heads.add(head)
    will_shard = accelerator.distributed_type in ("FSDP", "DEEPSPEED", "MEGATRON_LM")
    will_compile = accelerator.state.dynamo_plugin.backend != "NO"
    recipe = "tensorwise" if accelerator.ao_recipe_handler else None
    context.convert(model, leave=leave, will_shard=will_shard, recipe=recipe, compile=will_compile or None)
