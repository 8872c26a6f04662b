"""Keeps the results of a checkpointed block's attention, so that recomputing the block skips its costliest kernel."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp8cli.compat.torch_ops import DispatchMode, is_attention_op

# This sets a tensor aside, and returns the function that gives it back.
Stash = Callable[[torch.Tensor], Callable[[], torch.Tensor]]

_active: list["KeptAttention"] = []  # Not thread-local, because autograd recomputes on other threads.


class KeptAttention(DispatchMode):
    """The attention of one call of a block. It works below autograd, which records each call as usual."""

    def __init__(self, stash: Stash) -> None:
        super().__init__()
        self._stash, self._is_replaying = stash, False
        self._results: deque[list[Any]] = deque()

    @contextlib.contextmanager
    def active(self, is_replaying: bool) -> Iterator[None]:
        self._is_replaying = is_replaying
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_attention_op(func):
            return func(*args, **kwargs or {})
        if self._is_replaying:
            kind, *results = self._results.popleft()
            return kind(x() if callable(x) else x for x in results)
        results = func(*args, **kwargs or {})
        self._results.append([type(results), *(self._stash(x) if isinstance(x, torch.Tensor) else x for x in results)])
        return results


def keeping_attention(dropout: float) -> contextlib.AbstractContextManager[Any]:
    """Return the context for an attention kernel. One with dropout must run again, to draw its random numbers."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() or dropout or not _active else _active[-1]
