"""Lets the proof and the plugins see each float8 product as it runs."""

import contextlib
from collections.abc import Callable, Iterator

import torch

# Each is called with a layer's weight and the tensor being cast for it: the weight itself, or the output's gradient.
watchers: list[Callable[[torch.Tensor, torch.Tensor], None]] = []


def tell_watchers(weight: torch.Tensor | None, cast: torch.Tensor) -> None:
    if weight is not None:
        for watcher in watchers:
            watcher(weight, cast)


@contextlib.contextmanager
def watch_float8(key: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr) -> Iterator[set[int]]:
    """Collects the weight's key for each layer that runs a float8 product, inside compiled graphs too."""
    seen: set[int] = set()

    def watcher(weight: torch.Tensor, _cast: torch.Tensor) -> None:
        seen.add(key(weight))

    watchers.append(watcher)
    try:
        yield seen
    finally:
        watchers.remove(watcher)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For products of our own, which must not pass for a model's."""
    paused, watchers[:] = list(watchers), []
    try:
        yield
    finally:
        watchers[:] = paused
