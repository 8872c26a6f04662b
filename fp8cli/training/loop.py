"""Takes a run from where it stands to its last step, with evaluation, checkpoints and signals on the way."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fp8cli.training import checkpoint
from fp8cli.training.batches import Batch, Batcher, Position
from fp8cli.training.job import Job
from fp8cli.training.run_folder import RunFolder
from fp8cli.training.step import Stepper, StepResult
from fp8cli.training.stopping import Stopped, StopRequest
from fp8cli.training.trackers import Trackers

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 30 * 60  # without --save-every

Report = Callable[[dict[str, float]], None]
# Given the steps done and the steps in all, it yields what to call with each step's metrics.
Progress = Callable[[int, int], contextlib.AbstractContextManager[Report]]


@dataclass
class Loop:
    job: Job
    stepper: Stepper
    batcher: Batcher
    held_out: Batcher | None
    folder: RunFolder
    trackers: Trackers
    stop: StopRequest
    position: Position
    _saved_step: int = field(init=False)
    _saved_at: float = field(init=False)

    def __post_init__(self) -> None:
        self._saved_step, self._saved_at = self.stepper.steps_taken, time.monotonic()

    def run(self, steps: int, progress: Progress) -> None:
        """Leaves the model unconverted."""
        try:
            if not self.stepper.steps_taken:
                self._evaluate("initial_eval_")
            if self.stepper.compiled:
                log.info("The first step compiles kernels, which takes a while.")
            with progress(self.stepper.steps_taken, steps) as report:
                self._take_steps(steps, report)
            self.stepper.finish()
            self._evaluate("eval_")
        except Stopped as stopped:
            log.info("Saving before the run stops. Ctrl-C again stops it at once.")
            self._save()
            message = f"Stopped, and saved at step {self._saved_step} of {steps}."
            raise Stopped(stopped.signal_number, message if self._saved_step else "Stopped before step 1.") from None

    def _take_steps(self, steps: int, report: Report) -> None:
        stepper, config = self.stepper, self.job.config
        first, stream = (
            stepper.steps_taken + 1,
            self.batcher.steps(config.all_micro_batches, config.seed, self.position),
        )
        self._check_for_stop()
        for step, (batches, position) in zip(range(first, steps + 1), stream, strict=False):
            results, self.position = stepper.step(batches, config.lr_at(step, steps)), position
            if step == first:
                self._note_proof(step)
            self._record(results, report)
            # A signal or the clock may reach one rank a step before another.
            is_due, signal_number = stepper.ranks.largest(self._checkpoint_is_due(step), self.stop.signal_number)
            if is_due or signal_number or step == steps:
                self._record(stepper.drain(), report)
            if signal_number:
                raise Stopped(int(signal_number))
            if is_due:
                self._save()

    def _check_for_stop(self) -> None:
        (signal_number,) = self.stepper.ranks.largest(self.stop.signal_number)
        if signal_number:
            raise Stopped(int(signal_number))

    def _record(self, results: Iterable[StepResult], report: Report) -> None:
        for result in results:
            metrics = result._asdict()
            self.folder.log_step(metrics)
            self.trackers.log({name: value for name, value in metrics.items() if name != "step"}, result.step)
            report(metrics)

    def _note_proof(self, step: int) -> None:
        plan, ran = self.job.plan, self.stepper.float8_layers
        self.folder.note(
            fp8_layers=ran,
            fused_blocks=self.stepper.fused_blocks,
            fused_loss=self.stepper.loss.is_fused,
            fp8_gathered_layers=self.stepper.parallel.gathered_layers,
        )
        if planned := len(plan.float8_layers):
            how = "emulated float8" if plan.emulated else "float8"
            how += " under their adapters" if self.job.config.lora else " and are in the optimizer"
            rest = f"; the other {planned - ran} were not reached" if ran < planned else ""
            rest += f"; {fused} blocks ran fused" if (fused := self.stepper.fused_blocks) else ""
            log.info("Step %d: %d of %d planned layers ran in %s%s.", step, ran, planned, how, rest)

    def _checkpoint_is_due(self, step: int) -> bool:
        every = self.job.config.save_every
        if every is None:
            return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        return every > 0 and step % every == 0

    def _save(self) -> None:
        if self.stepper.steps_taken > self._saved_step:
            self.folder.sync_metrics()  # a checkpoint is never ahead of them
            rows, keep = len(self.batcher.rows), self.job.config.keep_checkpoints
            checkpoint.save(self.folder.checkpoints, self.stepper, self.job.plan, self.position, rows, keep)
            self.stepper.ranks.wait()
            self._saved_step, self._saved_at = self.stepper.steps_taken, time.monotonic()

    def _evaluate(self, prefix: str) -> None:
        """Called while the model is unconverted: the loss is that of the weights as anyone will load them."""
        if self.held_out:
            measures = self.stepper.evaluate(self._until_stopped(self.held_out))
            self.folder.note(**{prefix + name: x if math.isfinite(x) else None for name, x in measures.items()})
            self.trackers.log({f"eval_{name}": value for name, value in measures.items()}, self.stepper.steps_taken)

    def _until_stopped(self, batcher: Batcher) -> Iterator[Batch]:
        for batch in batcher.batches(range(len(batcher.rows))):
            self._check_for_stop()
            yield batch
