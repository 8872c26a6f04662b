"""Norms that a grad_weight GEMM found as it wrote a gradient, so that clipping need not read that gradient again."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch

from fp8cli.compat.torch_ops import was_changed_in_place

_active: list["KnownNorms"] = []  # Not thread-local, because autograd runs backward on other threads.


class KnownNorms:
    """The norms from the passes that were last recorded. Replaying a CUDA graph of those passes refreshes them."""

    def __init__(self) -> None:
        # By the weight's data pointer: the storage and the norm of each gradient that was written for it.
        self._written: dict[int, list[tuple[weakref.ref[torch.UntypedStorage], torch.Tensor]]] = defaultdict(list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._written.clear()
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)

    def of(self, weight: torch.Tensor) -> torch.Tensor | None:
        """Return the norm of `weight.grad`, if that is the very tensor that one GEMM wrote, unchanged since."""
        written = self._written.get(weight.data_ptr(), []) if self._written else []
        if len(written) != 1 or weight.grad is None or was_changed_in_place(weight.grad):
            return None
        ((storage, norm),) = written
        return norm if storage() is weight.grad.untyped_storage() else None


def is_recording() -> bool:
    return bool(_active)


def record(weight: torch.Tensor, gradient: torch.Tensor, norm: torch.Tensor) -> None:
    _active[-1]._written[weight.data_ptr()].append((weakref.ref(gradient.untyped_storage()), norm))
