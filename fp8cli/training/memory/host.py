"""Pinned host memory of an exact size, and tensors that wait there while the GPU goes on computing."""

import contextlib
import math
import mmap
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from fp8cli.errors import Fp8Error

_CGROUPS = Path("/sys/fs/cgroup")


def free_host_bytes(ranks: int) -> float:
    """Return the memory that each of this machine's `ranks` can still take, within any cgroup's limit."""
    limit, membership = math.inf, Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.partition(":/")[2])
        for folder in (group, *group.parents):
            for file in (_CGROUPS / folder / "memory.max", _CGROUPS / "memory" / folder / "memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
                    limit = min(limit, int(file.read_text()))
    return float(min(psutil.virtual_memory().available / ranks, limit / ranks - psutil.Process().memory_info().rss))


class _PinnedPages(mmap.mmap):
    address: int | None = None

    def __del__(self) -> None:
        if self.address is not None and not sys.is_finalizing():
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(self.address)


def pinned_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a host tensor that `device` can read directly. torch's own allocator rounds up to a power of two."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or not size:
        return torch.zeros(shape, dtype=dtype, pin_memory=device.type != "cpu")
    pages = _PinnedPages(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_DONTFORK)  # A fork would copy every pinned page.
    tensor = torch.frombuffer(pages, dtype=dtype).view(tuple(shape))
    if int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 0)):
        raise Fp8Error("The host cannot pin enough memory. Raise --max-memory, or lower --batch-size or --seq-len.")
    pages.address = tensor.data_ptr()
    return tensor


class HostSlot:
    """A reusable host buffer for one dense tensor. Copies run on `stream`, and the current stream waits only on use."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self._stream, self._bytes = stream, torch.empty(0, dtype=torch.uint8)
        self._on_device: torch.Tensor | None = None
        self._copied: torch.Event | None = None

    def store(self, tensor: torch.Tensor) -> None:
        """Start copying a tensor to the host. It stays allocated until `release`."""
        self.release()
        if len(self._bytes) < tensor.nbytes:
            self._bytes = pinned_zeros((tensor.nbytes,), torch.uint8, tensor.device)
        strides = torch.empty_like(tensor, device="meta").stride()
        self._on_host = self._bytes[: tensor.nbytes].view(tensor.dtype).as_strided(tensor.shape, strides)
        self._on_device, self._device = tensor.detach(), tensor.device
        self._copy(self._on_host, self._on_device)

    def prefetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._on_host, device=self._device, pin_memory=False)
            self._copy(self._on_device, self._on_host)

    def release(self) -> torch.Tensor | None:
        """Let go of the device's tensor, which is whole and free to reuse from here on in the current stream."""
        tensor, copied, self._on_device, self._copied = self._on_device, self._copied, None, None
        if copied is not None:
            torch.accelerator.current_stream().wait_event(copied)
        return tensor

    def take(self) -> torch.Tensor:
        self.prefetch()
        tensor = self.release()
        assert tensor is not None
        return tensor

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self._stream is None:
            target.copy_(source)
            return
        self._stream.wait_stream(torch.accelerator.current_stream())
        with self._stream:
            target.copy_(source, non_blocking=True)
            self._copied = self._stream.record_event()
