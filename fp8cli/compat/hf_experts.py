"""transformers' registry of implementations for stacked experts. Covers transformers 5.17 to 5.27."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

_ECHO = "fp8cli_echo"

register_implementation = ALL_EXPERTS_FUNCTIONS.register
register_implementation(_ECHO, lambda module, *_: module)


def set_implementation(config: Any, name: str) -> None:
    """Set it on this config alone. The public setter also changes the sub-configs, which copies share."""
    config._experts_implementation_internal = name


@functools.cache
def dispatches_to_registry(cls: Any) -> bool:
    """Return whether `forward` uses the registry, by calling it. Subclasses and quantized experts may not."""
    dummy = SimpleNamespace(config=SimpleNamespace(_experts_implementation=_ECHO))
    try:
        return cls.forward(dummy, None, None, None) is dummy
    except Exception:
        return False


def gate_of(module: Any) -> Any:
    """Return the activation between the experts' two projections, from [rows, 2I] if it is gated, to [rows, I]."""
    return module._apply_gate if module.has_gate else module.act_fn


def has_custom_gate(module: Any) -> bool:
    return module._apply_gate.__module__ != ALL_EXPERTS_FUNCTIONS.__module__


def apply_post_expert_norm(module: Any, rows: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
    return module._apply_post_expert_norm(rows, expert_ids)


def is_expert_parallel(module: Any) -> bool:
    return getattr(module, "_is_expert_parallel", False)
