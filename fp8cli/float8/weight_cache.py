"""Float8 copies of weights that are kept between passes, by a training loop that knows when the weights change.

Nothing else may keep them: fused optimizers and writes through `.data` leave no trace on a tensor.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_active: list["WeightCastCache"] = []  # not thread-local, as the backward pass has threads of its own


class WeightCastCache:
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
    casts = _active[-1]._casts.get(weight.data_ptr()) if _active else None
    if casts is None:
        return cast()
    if layout not in casts:
        casts[layout] = cast()
    return casts[layout]
