"""Checkpoints blocks. What they save can include attention's output, and can wait in pinned host memory."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fp8cli.attention.keeping import KeptAttention
from fp8cli.plans.savings import Savings
from fp8cli.training.memory.host import HostSlot

SMALLEST_OFFLOADED = 2**12  # elements; seeds and other bookkeeping stay where they are


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.Stream(device)


class CheckpointedForward:
    """A block's `forward`, under torch's checkpoint. Each forward pass must end its backward pass before the next.

    With offloading, a block's tensors go to the host while the next block runs, and come back while that block runs
    backward. So the GPU holds those of two blocks at most.
    """

    def __init__(self, forward: Callable[..., Any], savings: Savings, previous: "CheckpointedForward | None") -> None:
        self._forward, self._savings, self._previous = forward, savings, previous
        self._slots: list[HostSlot] = []
        self._used = 0  # the number of slots that the last call filled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        # A step is captured only if it draws no random numbers, and a capture cannot restore the generator.
        is_capturing = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": not is_capturing}
        if self._savings.keeps_attention:
            kept = KeptAttention(self._stash)
            options["context_fn"] = lambda: (kept.active(is_replaying=False), kept.active(is_replaying=True))
        self._used, hooks = 0, contextlib.nullcontext[None]()
        if self._savings.offloads_activations:  # These hooks see only the arguments; checkpoint has its own inside.
            hooks = torch.autograd.graph.saved_tensors_hooks(self._stash, lambda take: take())  # type: ignore[assignment]
        with hooks:
            result = checkpoint(functools.partial(self._forward, **kwargs), *args, **options)
        for slot in self._previous_slots():
            slot.release()
        return result

    def _previous_slots(self) -> list[HostSlot]:
        return self._previous._slots[: self._previous._used] if self._previous else []

    def _stash(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if not self._savings.offloads_activations or tensor.numel() < SMALLEST_OFFLOADED:
            # The first detach drops the graph, and the second gives each user a tensor of its own.
            return tensor.detach().detach
        if self._used == len(self._slots):
            self._slots.append(HostSlot(_copy_stream(tensor.device)))
        slot, self._used = self._slots[self._used], self._used + 1
        slot.store(tensor)
        return functools.partial(self._take, slot)

    def _take(self, slot: HostSlot) -> torch.Tensor:
        tensor = slot.take()
        for earlier in self._previous_slots():
            earlier.prefetch()
        return tensor
