"""Tells the model that is being trained from the reference and teacher models beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


def is_frozen(model: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in model.parameters())


def is_optimized(model: nn.Module, optimizers: Iterable[Optimizer]) -> bool:
    held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    return any(id(parameter) in held for parameter in model.parameters())


def largest_first(models: Iterable[nn.Module]) -> list[nn.Module]:
    """Sort models by size. The user's globs must match in the first one converted, which should be the main one."""
    return sorted(models, key=lambda model: -sum(parameter.numel() for parameter in model.parameters()))


class Undecided:
    """Models that stay unconverted until an optimizer that holds their parameters appears."""

    def __init__(self) -> None:
        self._models: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()

    def add(self, model: nn.Module) -> None:
        self._models[model] = None

    def __contains__(self, model: nn.Module) -> bool:
        return model in self._models

    def settle(self, optimizers: Iterable[Optimizer], convert: Callable[[nn.Module], object]) -> None:
        optimizers = list(optimizers)
        for model in largest_first(model for model in self._models if is_optimized(model, optimizers)):
            del self._models[model]
            convert(model)
