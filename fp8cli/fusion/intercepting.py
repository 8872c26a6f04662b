"""Lets a TorchFunctionMode see a module's call as one op, as it sees each call of a torch function."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

_SEQUENCES = (list, tuple)


class Announced:
    """A module's forward, or another function. Inside it, the mode that saw it sees nothing more."""

    def __init__(self, name: str | None, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def announce(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function through the active mode, if there is one."""
        if has_torch_function((self,)):
            return handle_torch_function(self, (), *args, **kwargs)
        return self.function(*args, **kwargs)


def flat_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return a call's arguments in order, with the members of its lists and tuples in their places."""
    flat: list[Any] = []
    for argument in (*args, *kwargs.values()) if kwargs else args:
        if issubclass(type(argument), _SEQUENCES):
            flat += argument
        else:
            flat.append(argument)
    return flat


def tensors_among(values: Any) -> list[torch.Tensor]:
    """Return the tensors in a list or tuple, or a single value if it is a tensor."""
    return [x for x in (values if isinstance(values, _SEQUENCES) else (values,)) if isinstance(x, torch.Tensor)]


def tensors_and_floats(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], tuple[float, ...]]:
    """Return a call's tensors, and its floats, such as a multiplier. Integers are mostly sizes, which vary."""
    tensors, floats = [], []
    for argument in flat_arguments(args, kwargs):
        kind = type(argument)
        if kind is float:
            floats.append(argument)
        elif kind is not int and issubclass(kind, torch.Tensor):
            tensors.append(argument)
    return tensors, tuple(floats)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply a function to a tensor, or to those in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {name: map_tensors(function, member) for name, member in value.items()}
    return type(value)(map_tensors(function, member) for member in value) if type(value) in (list, tuple) else value


def apart_from(inputs: list[torch.Tensor], result: Any) -> Any:
    """Replace any input in an op's result with a view. `.to` may return its input, and tensors are told apart by id."""
    return map_tensors(lambda x: x.view_as(x) if any(x is given for given in inputs) else x, result)


# These read a tensor's description and none of its values.
METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "is_meta")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__")),
}
