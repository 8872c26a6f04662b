"""Brings each step's loss, gradient norm and time to the host, and explains a step that is not finite."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8cli.distributed.ranks import Ranks
from fp8cli.training.batching.batches import Batch
from fp8cli.training.divergence import NotFinite
from fp8cli.training.optim.adamw import GradientNorms
from fp8cli.training.step.loss import Loss


class Timestamp:
    """The moment when the device finishes all that is queued so far. On a CPU, that is now."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event = None if device.type == "cpu" else torch.Event(enable_timing=True)
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        """Block until that moment. Work that was queued later keeps running."""
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        self.wait()
        return earlier._event.elapsed_time(self._event) / 1e3


class StepResult(NamedTuple):
    step: int
    lr: float
    loss: float
    grad_norm: float  # before clipping
    tokens: int
    tokens_per_second: float


class PendingStep(NamedTuple):
    """A step whose kernels are queued, and may not have run yet."""

    step: int
    batches: Sequence[Batch]  # this rank's
    lr: float
    tokens: int  # on all ranks
    values: torch.Tensor  # the gradient norm, then every micro-batch's loss; valid on the host once `end` has passed
    gradient_norms: GradientNorms
    start: Timestamp
    end: Timestamp


class ResultQueue:
    """Holds the last step's result until it is read.

    With `runs_ahead`, a result is read one step late. Waiting for it would empty the GPU's queue, and the next forward
    pass would then run no faster than the host can launch it.
    """

    def __init__(self, loss: Loss, ranks: Ranks, device: torch.device, runs_ahead: bool) -> None:
        self._loss, self._ranks, self._device, self.runs_ahead = loss, ranks, device, runs_ahead
        self.pending: PendingStep | None = None

    def start_time(self) -> Timestamp:
        return self.pending.end if self.pending else Timestamp(self._device)

    def copy_to_host(self, grad_norm: torch.Tensor, losses: list[torch.Tensor]) -> torch.Tensor:
        """Start copying `PendingStep.values`, with the losses of all ranks in micro-batch order."""
        if self._ranks.size > 1:
            table = losses[0].new_zeros(len(losses), self._ranks.size)
            table[:, self._ranks.rank] = torch.stack(losses)
            dist.all_reduce(table)
            losses = list(table.flatten())
        return torch.stack([grad_norm, *losses]).to("cpu", non_blocking=True)

    def drain(self) -> list[StepResult]:
        """Wait for the pending step, if there is one, and return its result."""
        pending, self.pending = self.pending, None
        if pending is None:
            return []
        pending.end.wait()
        grad_norm, *losses = pending.values.tolist()
        if not math.isfinite(grad_norm + sum(losses)):
            raise _non_finite_error(pending, losses, self._loss, self._ranks)
        speed = round(pending.tokens / pending.end.seconds_since(pending.start), 1)
        return [StepResult(pending.step, pending.lr, sum(losses), grad_norm, pending.tokens, speed)]


def _non_finite_error(pending: PendingStep, losses: Sequence[float], loss: Loss, ranks: Ranks) -> NotFinite:
    """Name the module where a step first went wrong. AdamW skipped the update, so the step can be run again."""
    step, batches, gradients = pending.step, pending.batches, pending.gradient_norms
    bad = next((index for index, value in enumerate(losses) if not math.isfinite(value)), None)
    if bad is None:
        # Backward runs last layer first, so the last bad gradient is nearest the cause.
        norms = dict(zip(map(id, gradients.parameters), gradients.norms.tolist(), strict=True))
        names = [name for name, p in loss.model.named_parameters() if not math.isfinite(norms.get(id(p), 0.0))]
        what = f"The gradient is not finite at step {step}" + (f", first in {names[-1]}" if names else "")
    else:
        turn, owner = divmod(bad, ranks.size)
        # A sharded model runs only if all ranks run it.
        locations, module = ranks.each((batches[turn].locations, _first_bad_module(loss, batches[turn])))[owner]
        shown = "; ".join(locations[:3]) + ("; ..." if len(locations) > 3 else "")
        what = (
            f"The loss is {losses[bad]} at step {step}, micro-batch {bad + 1}"
            f"{f' ({shown})' if locations else ''}, first in {module}"
        )
    remedy = "Check the model's weights" if step == 1 else "Lower --lr"
    return NotFinite(step, f"{what}. {remedy}; if --recipe bf16 gets past this step, --exclude that layer.")


def _first_bad_module(loss: Loss, batch: Batch) -> str:
    names = {module: name for name, module in loss.model.named_modules()}
    found: list[str] = []

    def check(module: torch.nn.Module, _inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if not found and isinstance(output, torch.Tensor) and not output.isfinite().all():
            found.append(names[module])

    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in names:
            hooks.enter_context(module.register_forward_hook(check))
        loss(batch)
    return found[0] if found else names.get(loss.head, "the loss")
