"""Captures a step's forward and backward passes as one CUDA graph, so that the GPU never waits for the host.

A graph has fixed sizes. It leaves room for more samples and labels than were seen, and is captured again, larger, when
a step does not fit. Before each capture, one step runs eagerly on the same buffers, to compile what it needs.
"""

import logging
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fp8cli.errors import first_line
from fp8cli.kernels.layouts import padded
from fp8cli.training.batching.batches import Batch

log = logging.getLogger(__name__)

# This takes the micro-batches and the step's number of labels, accumulates the gradients, and returns each loss.
Passes = Callable[[Sequence[Batch], int | torch.Tensor], list[torch.Tensor]]

SPARE_SAMPLES, SPARE_LABELS = 1.5, 1.2


class StaticBatches:
    """The graph's input buffers. Unused entries of cu_seqlens are empty samples, and unused labels are ignored."""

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


def _host_generator_states() -> tuple[object, ...]:
    return torch.get_rng_state().tolist(), random.getstate()


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    losses: list[torch.Tensor]
    gradients: list[torch.Tensor | None]


class CudaGraphRunner:
    def __init__(
        self, parameters: Sequence[torch.Tensor], micro_batches: int, log_failure: Callable[[str], None]
    ) -> None:
        self.parameters, self.micro_batches, self._log_failure = parameters, micro_batches, log_failure
        self.replays, self._has_given_up = 0, False
        self._static: StaticBatches | None = None
        self._captured: _Capture | None = None

    def __call__(self, passes: Passes, batches: Sequence[Batch]) -> list[torch.Tensor]:
        static, labelled = self._static, sum(batch.labelled for batch in batches)
        is_usual = static.are_shaped_like(batches) if static else len(batches) == self.micro_batches
        if self._has_given_up or not is_usual:
            self.release()
            return passes(batches, labelled)
        if static is None or not static.have_room_for(batches):
            self._captured, self._static = None, StaticBatches(batches, static)
            self._static.fill(batches)
            return self._warm_up(passes, self._static)
        static.fill(batches)
        captured = self._captured = self._captured or self._capture(passes, static)
        if captured is None:
            return passes(batches, labelled)
        captured.graph.replay()
        self.replays += 1
        for parameter, gradient in zip(self.parameters, captured.gradients, strict=True):
            parameter.grad = gradient
        return captured.losses

    def release(self) -> None:
        """Free the graph's memory for other work, such as an epoch's short last step. The next step captures again."""
        self._captured = None

    def _warm_up(self, passes: Passes, static: StaticBatches) -> list[torch.Tensor]:
        """Run eagerly, and give up on code that may branch: one that reads GPU values, or draws numbers on the host."""
        generators = _host_generator_states()
        with warnings.catch_warnings(record=True, action="always") as caught:
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                losses = passes(static.batches, static.labelled)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._give_up("the model waits for the GPU")
        elif _host_generator_states() != generators:
            self._give_up("the model draws random numbers on the host")
        return losses

    def _capture(self, passes: Passes, static: StaticBatches) -> _Capture | None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph):
                losses = passes(static.batches, static.labelled)
        except RuntimeError as error:
            log.debug("The CUDA graph's capture failed", exc_info=True)
            torch.cuda.set_stream(stream)
            self._give_up(first_line(error))
            for parameter in self.parameters:
                parameter.grad = None
            return None
        return _Capture(graph, losses, [parameter.grad for parameter in self.parameters])

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._log_failure(reason)
