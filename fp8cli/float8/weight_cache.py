"""The weight-cast cache: float8 copies of weights, reused between passes by a loop that knows when weights change.

It cannot detect changes itself: fused optimizers and writes through `.data` do not bump a tensor's version counter.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_active: list["WeightCastCache"] = []  # Not thread-local, because autograd runs backward on other threads.


class WeightCastCache:
    """The casts of the given weights, by data pointer. Call `forget` on the weights that change."""

    def __init__(self, weights: Iterable[torch.Tensor] = ()) -> None:
        self._casts: dict[int, dict[Hashable, Any]] = {weight.data_ptr(): {} for weight in weights}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)

    def forget(self, changed: Iterable[torch.Tensor]) -> None:
        for weight in changed if self._casts else ():
            self._casts.get(weight.data_ptr(), {}).clear()


def cached_cast(weight: torch.Tensor, layout: Hashable, cast: Callable[[], T]) -> T:
    """Return `cast()`, computed once per `layout` if an active cache covers `weight`."""
    casts = next((x._casts[weight.data_ptr()] for x in _active if x._casts and weight.data_ptr() in x._casts), None)
    if casts is None:
        return cast()
    if layout not in casts:
        casts[layout] = cast()
    return casts[layout]
