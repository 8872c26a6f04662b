"""The plugin for torchtune. Its recipes run as `__main__`, so it patches the functions that they call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from fp8cli import Plugin, PluginContext
from fp8cli_plugins.trained import Undecided

if TYPE_CHECKING:
    from torch import nn

plugin = Plugin()
_built = Undecided()
_converted: WeakSet[nn.Module] = WeakSet()
_preference_losses: WeakSet[nn.Module] = WeakSet()


@plugin.wraps("torchtune.config", "instantiate")
def instantiate(context: PluginContext, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Convert a model once its optimizer is built, which reference and teacher models never get.

    By then it is frozen, sharded and perhaps converted by `enable_fp8_training`, but has not yet been traced.
    """
    import torch

    if "caller_globals" in inspect.signature(original).parameters and kwargs.get("caller_globals") is None:
        kwargs["caller_globals"] = _callers_globals()
    built = original(*args, **kwargs)
    if isinstance(built, torch.nn.Module):
        _built.add(built)
        if {"rlhf", "grpo"} & set(type(built).__module__.split(".")):  # A recipe builds its loss after its optimizer.
            _preference_losses.add(built)
            for model in _converted:
                _keep_exact_if_needed(context, model)
    elif isinstance(built, torch.optim.Optimizer):
        _built.settle([built], lambda model: _convert(context, model))
    return built


@plugin.wraps("torchtune.modules.optim", "OptimizerInBackward.__init__", optional=True)
def optimize_in_backward(
    context: PluginContext, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    _built.settle([optimizer], lambda model: _convert(context, model))


@plugin.wraps("torchtune.modules.transformer", "TransformerDecoder.chunked_output", optional=True)
def chunked_output(
    context: PluginContext, original: Callable[..., Any], decoder: Any, *args: Any, **kwargs: Any
) -> Any:
    import torch

    from fp8cli_plugins.torchtune_head import can_defer, deferred

    (hidden,) = (*args, *kwargs.values())
    if can_defer(decoder.output, hidden):
        if not torch.distributed.is_initialized():
            return deferred(decoder.output, hidden, decoder.num_output_chunks)
        context.note("The loss is not fused with the head, whose weight FSDP gathers only for the model's own call.")
    return original(decoder, hidden)


@plugin.wraps("torchtune.modules.loss", "CEWithChunkedOutputLoss.forward", optional=True)
def cross_entropy(_context: PluginContext, original: Callable[..., Any], loss: Any, logits: Any, labels: Any) -> Any:
    from fp8cli_plugins.torchtune_head import mean_cross_entropy

    is_stock = type(loss).__name__ == "CEWithChunkedOutputLoss"
    fused = mean_cross_entropy(logits, labels, loss.ignore_index) if is_stock else None
    return original(loss, logits, labels) if fused is None else fused


def _keep_exact_if_needed(context: PluginContext, model: nn.Module) -> None:
    for loss in _preference_losses:
        context.keep_forward_exact(model, f"{type(loss).__name__} subtracts log-probabilities")


def _callers_globals() -> dict[str, Any]:
    """Return the real caller's globals. torchtune's main branch looks components up in its caller's module."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("fp8cli.", "fp8cli_plugins.")):
        frame = frame.f_back
    return frame.f_globals if frame else {}


def _convert(context: PluginContext, model: nn.Module) -> None:
    import torch

    from fp8cli_plugins.torchtune_lora import Float8LoRALinear

    output = getattr(getattr(model, "decoder", model), "output", None)
    head = output if isinstance(output, torch.nn.Module) else None
    _converted.add(model)
    _keep_exact_if_needed(context, model)
    if context.convert(model, head=head, classes=[Float8LoRALinear]) and output is not None and head is None:
        context.note("The head is tied to the embedding and is no layer of its own, so it stays in high precision.")
