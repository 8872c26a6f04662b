"""Copies a checkpoint's tensors to host memory, from where they can be written while training changes the originals."""

import logging
from collections.abc import Mapping

import torch

from fp8cli.errors import Fp8Error
from fp8cli.kernels.layouts import padded
from fp8cli.training.checkpoint.shards import SavedShard
from fp8cli.training.memory.host import free_host_bytes, pinned_zeros

log = logging.getLogger(__name__)

_ALIGNMENT = 256  # bytes
_SHARE_OF_FREE = 0.5  # The rest of the host's memory is left to the page cache and to other programs.


class StagingBuffer:
    """One buffer of pinned memory for all saves. Pinning takes many times as long as a copy."""

    def __init__(self, device: torch.device, local_ranks: int) -> None:
        """`local_ranks` is the number of ranks on this machine that each have such a buffer."""
        self._device, self._local_ranks = device, local_ranks
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._is_too_large = False

    def reserve(self, shards: Mapping[str, SavedShard]) -> bool:
        """Make room for these shards, and return whether the host has it."""
        needed = sum(_sizes(shards))
        if needed > len(self._bytes) and not self._is_too_large:
            self._bytes = torch.empty(0, dtype=torch.uint8)
            try:
                if needed > _SHARE_OF_FREE * free_host_bytes(self._local_ranks):
                    raise MemoryError
                self._bytes = pinned_zeros((needed,), torch.uint8, self._device)
            except (MemoryError, OSError, Fp8Error):
                self._is_too_large = True
                log.warning("Training waits for each checkpoint: the host has no %.1f GB to spare.", needed / 1e9)
        return not self._is_too_large

    def copy(self, shards: Mapping[str, SavedShard]) -> dict[str, SavedShard]:
        """Return copies of the shards, which stay valid until the next call. `reserve` must have made room."""
        sizes, copies = _sizes(shards), {}
        for (key, (values, first_row)), space in zip(
            shards.items(), self._bytes[: sum(sizes)].split(sizes), strict=True
        ):
            target = space[: values.nbytes].view(values.dtype).view(values.shape)
            copies[key] = SavedShard(target.copy_(values, non_blocking=True), first_row)
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        return copies


def _sizes(shards: Mapping[str, SavedShard]) -> list[int]:
    return [padded(shard.values.nbytes, _ALIGNMENT) for shard in shards.values()]
