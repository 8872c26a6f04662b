"""Lets the proof and the plugins see each float8 product as it runs."""

import contextlib
from collections.abc import Callable, Iterator

import torch

# Each is called with a layer's weight and the tensor being cast for it: the weight itself, or the output's gradient.
observers: list[Callable[[torch.Tensor, torch.Tensor], None]] = []


def notify_observers(weight: torch.Tensor | None, cast: torch.Tensor) -> None:
    if weight is not None:
        for observer in observers:
            observer(weight, cast)


@contextlib.contextmanager
def observe_float8(key: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr) -> Iterator[set[int]]:
    """Collects the weight's key for each layer that runs a float8 product, inside compiled graphs too."""
    seen: set[int] = set()

    def observer(weight: torch.Tensor, _cast: torch.Tensor) -> None:
        seen.add(key(weight))

    observers.append(observer)
    try:
        yield seen
    finally:
        observers.remove(observer)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For products of our own, which must not pass for a model's."""
    paused, observers[:] = list(observers), []
    try:
        yield
    finally:
        observers[:] = paused
