"""Observers: callbacks that let the proof and the plugins see each float8 GEMM as it runs."""

import contextlib
from collections.abc import Callable, Iterator

import torch

# An observer gets a layer's weight, and the tensor being cast for it: that weight, the input or the output gradient.
observers: list[Callable[[torch.Tensor, torch.Tensor], None]] = []
# These get each call of a fused block, with the reason if it ran unfused or partly so.
block_observers: list[Callable[[torch.nn.Module, str | None], None]] = []


def notify_of_block(block: torch.nn.Module, why_unfused: str | None) -> None:
    for observer in block_observers:
        observer(block, why_unfused)


def notify_observers(weight: torch.Tensor | None, cast: torch.Tensor) -> None:
    if weight is not None:
        for observer in observers:
            observer(weight, cast)


@contextlib.contextmanager
def observe_float8(key: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr) -> Iterator[set[int]]:
    """Yield a set that collects `key(weight)` of each layer that runs a float8 GEMM, in compiled graphs too."""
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
    """Pause all observers, so that the GEMMs of a probe or check do not count as the model's."""
    paused, observers[:] = list(observers), []
    try:
        yield
    finally:
        observers[:] = paused
