"""Records a step's forward and backward passes as one CUDA graph, so that the GPU never waits for the host.

A recording has fixed sizes. It leaves room for more samples and labels than were seen, and is made again, with more,
when a step does not fit. Each time, one step first runs unrecorded on the same buffers, to compile what it needs.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fp8cli.errors import first_line
from fp8cli.kernels.layouts import padded
from fp8cli.training.batching.batches import Batch

log = logging.getLogger(__name__)

# From the micro-batches and the step's count of labels to each one's loss. It leaves the gradients in the parameters.
Passes = Callable[[Sequence[Batch], int | torch.Tensor], list[torch.Tensor]]

SPARE_SAMPLES, SPARE_LABELS = 1.5, 1.2


class StaticBatches:
    """Batches at fixed addresses. Spare samples are empty, and spare labels are ignored ones."""

    batches: list[Batch]

    def __init__(self, batches: Sequence[Batch], earlier: "StaticBatches | None" = None) -> None:
        seen = [*batches, *(earlier.batches if earlier else ())]
        labels = max(int(SPARE_LABELS * max(x.labelled for x in batches)), *(x.labelled for x in seen))
        samples = max(int(SPARE_SAMPLES * max(map(_samples, batches))), *map(_samples, seen))
        self.labelled = batches[0].labels.new_zeros((), dtype=torch.float32)
        self.batches = []
        for batch in batches:
            own = {name: x.clone() for name, x in vars(batch).items() if isinstance(x, torch.Tensor)}
            if batch.cu_seqlens is not None:
                own["cu_seqlens"] = batch.cu_seqlens.new_zeros(padded(samples))
            self.batches.append(replace(batch, **own, labelled=labels))  # type: ignore[arg-type]

    def are_shaped_like(self, batches: Sequence[Batch]) -> bool:
        return [_shape(batch) for batch in batches] == [_shape(slot) for slot in self.batches]

    def have_room_for(self, batches: Sequence[Batch]) -> bool:
        slot = self.batches[0]
        return all(batch.labelled <= slot.labelled and _samples(batch) <= _samples(slot) for batch in batches)

    def fill(self, batches: Sequence[Batch]) -> None:
        self.labelled.fill_(sum(batch.labelled for batch in batches))
        for slot, batch in zip(self.batches, batches, strict=True):
            for name, values in vars(batch).items():
                if name == "cu_seqlens" and slot.cu_seqlens is not None:
                    slot.cu_seqlens.fill_(batch.input_ids.numel())[: len(values)] = values
                elif isinstance(values, torch.Tensor):
                    getattr(slot, name).copy_(values)


def _samples(batch: Batch) -> int:
    return 0 if batch.cu_seqlens is None else len(batch.cu_seqlens)


def _shape(batch: Batch) -> tuple[torch.Size, bool]:
    return batch.input_ids.shape, batch.cu_seqlens is None


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    losses: list[torch.Tensor]
    gradients: list[torch.Tensor | None]


class CudaGraphRunner:
    def __init__(
        self, parameters: Sequence[torch.Tensor], micro_batches: int, say_why_not: Callable[[str], None]
    ) -> None:
        self.parameters, self.micro_batches, self._say_why_not = parameters, micro_batches, say_why_not
        self.replays, self._has_given_up = 0, False
        self._slots: StaticBatches | None = None
        self._recording: _Recording | None = None

    def __call__(self, passes: Passes, batches: Sequence[Batch]) -> list[torch.Tensor]:
        slots, labelled = self._slots, sum(batch.labelled for batch in batches)
        is_usual = slots.are_shaped_like(batches) if slots else len(batches) == self.micro_batches
        if self._has_given_up or not is_usual:
            return passes(batches, labelled)
        if slots is None or not slots.have_room_for(batches):
            self._recording, self._slots = None, StaticBatches(batches, slots)
            self._slots.fill(batches)
            return self._rehearse(passes, self._slots)
        slots.fill(batches)
        recording = self._recording = self._recording or self._record(passes, slots)
        if recording is None:
            return passes(batches, labelled)
        recording.graph.replay()
        self.replays += 1
        for parameter, gradient in zip(self.parameters, recording.gradients, strict=True):
            parameter.grad = gradient
        return recording.losses

    def _rehearse(self, passes: Passes, slots: StaticBatches) -> list[torch.Tensor]:
        """Code that reads a value from the GPU may do something else next time, as dynamic RoPE does."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                losses = passes(slots.batches, slots.labelled)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._give_up("the model waits for the GPU")
        return losses

    def _record(self, passes: Passes, slots: StaticBatches) -> _Recording | None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph):
                losses = passes(slots.batches, slots.labelled)
        except RuntimeError as error:
            log.debug("Recording failed", exc_info=True)
            torch.cuda.set_stream(stream)
            self._give_up(first_line(error))
            for parameter in self.parameters:
                parameter.grad = None
            return None
        return _Recording(graph, losses, [parameter.grad for parameter in self.parameters])

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._say_why_not(reason)
