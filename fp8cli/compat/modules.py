"""The private state of `nn.Module`, and how wrappers rename it. Covers torch 2.11 to 2.13, and peft 0.21 to 0.22."""

import copy
from typing import Any, Self

from torch import nn

from fp8cli.compat.fsdp import unwrapped_class

_PEFT_COPY = ".modules_to_save.default."


def children_of(module: nn.Module) -> dict[str, Any]:
    """Return the direct children. Unlike `named_children`, this lists a shared child under each of its names."""
    return module._modules


def tensors_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameters and buffers, without going through a property or a parametrization."""
    return {**module._buffers, **module._parameters}


def original_class(module: nn.Module) -> Any:
    """Return the module's class from before it was converted, fused or sharded."""
    cls = unwrapped_class(module)
    return vars(cls).get("plain_class", cls)


def bare_copy(module: nn.Module) -> nn.Module:
    """Return an unconverted module in training mode with this one's settings, and no tensors, children or hooks."""
    clone: nn.Module = object.__new__(original_class(module))
    nn.Module.__init__(clone)
    left_out = {*vars(clone), "forward", "_compiled_call_impl"}
    for name, value in vars(module).items():
        if name not in left_out:
            # The copy's forward pass may fill a cache in a container, which the module must not share.
            vars(clone)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    return clone


def name_under_peft(model: nn.Module, name: str) -> str:
    """Return where the module that was called `name` is now, inside peft's wrappers."""
    parts: list[str] = []
    for part in name.split("."):
        parts.append(part)
        while "base_layer" in (children := children_of(model.get_submodule(".".join(parts)))):
            parts.append("base_layer")  # Experts have a wrapper for each of their weights.
        parts += ["modules_to_save", "default"] * ("modules_to_save" in children)
    return ".".join(parts)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any of peft's wrappers."""
    while (inner := module._modules.get("base_layer", module._modules.get("original_module"))) is not None:
        module = inner
    return module


def trained_copy(module: Any) -> Any:
    """Return the copy that runs in place of one of peft's `modules_to_save`, or else the module itself."""
    copies = getattr(module, "_modules", {}).get("modules_to_save")
    return module if copies is None else copies["default"]


def peft_copies(model: nn.Module) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """Return each parameter of peft's `modules_to_save`, paired with the copy that peft trains in its place."""
    copies = [(name, parameter) for name, parameter in model.named_parameters() if _PEFT_COPY in name]
    return [(model.get_parameter(name.replace(_PEFT_COPY, ".original_module.")), x) for name, x in copies]


class MovableModule(nn.Module):
    """A module that is told of `.to()`, `.cuda()` and the like, for tensors that are neither parameter nor buffer."""

    def _after_move(self) -> None:
        """Bring those tensors to the module's new device."""

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._after_move()
        return self
