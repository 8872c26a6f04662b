"""Observes float8 GEMMs as they run, eager or compiled, and records each layer's first one for the report."""

import logging
import os
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn

from fp8cli.compat.torch_ops import define_op
from fp8cli.float8.observers import block_observers, observers
from fp8cli.model.experts import weights_of
from fp8cli.patching.shared_folder import SharedFolder

log = logging.getLogger(__name__)

_recorders: list["GemmRecorder"] = []


def _pass_through(scale: torch.Tensor) -> torch.Tensor:
    for recorder in _recorders:
        recorder.saw_gemm("library", scale.device)
    return scale.clone()


# The op is opaque to the compiler, so its body runs on every step. The GEMM needs its result, so it is never dropped.
define_op("record_gemm(Tensor scale) -> Tensor", _pass_through, torch.empty_like)


class GemmRecorder:
    def __init__(self, folder: SharedFolder) -> None:
        self._folder = folder
        self._awaited: WeakKeyDictionary[nn.Module, tuple[int, str]] = WeakKeyDictionary()
        self._looked_up: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # weights, by id
        self._seen: set[tuple[int, str]] = set()  # This is keyed by process id, as a forked worker inherits it.
        self._most_tokens = 0
        # Each block's model, its index, and the outcomes of its calls that have been recorded.
        self._blocks: WeakKeyDictionary[nn.Module, tuple[int, int, set[str | None]]] = WeakKeyDictionary()

    def __enter__(self) -> "GemmRecorder":
        observers.append(self._saw_cast)
        block_observers.append(self._saw_block)
        _recorders.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        observers.remove(self._saw_cast)
        block_observers.remove(self._saw_block)
        _recorders.remove(self)

    def expect(self, model: int, layers: Mapping[str, nn.Module]) -> None:
        self._awaited.update({module: (model, name) for name, module in layers.items()})
        self._looked_up.clear()

    def expect_blocks(self, model: int, blocks: Iterable[nn.Module]) -> None:
        self._blocks.update({block: (model, index, set()) for index, block in enumerate(blocks)})

    def pass_through(self, scale: torch.Tensor) -> torch.Tensor:
        return torch.ops.fp8cli.record_gemm(scale)

    def saw_gemm(self, by: str, device: torch.device) -> None:
        if (os.getpid(), by) not in self._seen:
            self._seen.add((os.getpid(), by))
            self._folder.record("products", by=by, device=device.type)
            log.info("Float8 matmuls are running.")

    def _saw_block(self, block: nn.Module, why_unfused: str | None) -> None:
        if block in self._blocks:
            model, index, recorded = self._blocks[block]
            if why_unfused not in recorded:
                recorded.add(why_unfused)
                self._folder.record("block", model=model, index=index, why_unfused=why_unfused)

    def _saw_cast(self, weight: torch.Tensor, cast: torch.Tensor) -> None:
        if id(weight) not in self._looked_up:
            if not _address(weight):
                return  # The weight is on the meta device, or is being traced.
            self._looked_up[id(weight)] = weight
            self.saw_gemm("fp8cli", weight.device)
            self._look_up(weight)
        if cast.shape[0] > self._most_tokens and cast.data_ptr() != weight.data_ptr():
            self._most_tokens = cast.shape[0]
            self._folder.record("tokens", count=self._most_tokens)

    def _look_up(self, weight: torch.Tensor) -> None:
        """Record the layers that own this weight, by its current address: FSDP gathers all layers into one buffer."""
        for module, (model, name) in list(self._awaited.items()):
            if _address(weights_of(module)[0]) == weight.data_ptr():
                self._awaited.pop(module, None)
                self._folder.record("ran", model=model, layer=name)


def _address(tensor: torch.Tensor | None) -> int:
    return tensor.data_ptr() if tensor is not None and type(tensor) in (torch.Tensor, nn.Parameter) else 0
