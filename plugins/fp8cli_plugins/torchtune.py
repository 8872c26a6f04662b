"""The plugin for torchtune. Its recipes run as `__main__`, so it patches the functions that they call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fp8cli import Plugin, PluginContext
from fp8cli_plugins.trained import Undecided

if TYPE_CHECKING:
    from torch import nn

plugin = Plugin()
_built = Undecided()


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
    elif isinstance(built, torch.optim.Optimizer):
        _built.settle([built], lambda model: _convert(context, model))
    return built


@plugin.wraps("torchtune.modules.optim", "OptimizerInBackward.__init__", optional=True)
def optimize_in_backward(
    context: PluginContext, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    _built.settle([optimizer], lambda model: _convert(context, model))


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
    if context.convert(model, head=head, classes=[Float8LoRALinear]) and output is not None and head is None:
        context.note("The head is tied to the embedding and is no layer of its own, so it stays in high precision.")
