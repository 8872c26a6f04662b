"""The training loop: takes the remaining steps, with evaluation, checkpoints and stop signals between them."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fp8cli.errors import Fp8Error
from fp8cli.hf.weights.finite import largest_weight
from fp8cli.signals import Stopped, StopRequest
from fp8cli.training.batching.batches import Batch, Batcher, Position
from fp8cli.training.checkpoint.folder import CheckpointFolder
from fp8cli.training.checkpoint.state import save
from fp8cli.training.config import TrainConfig
from fp8cli.training.divergence import Diverged, LossMonitor, NotFinite, check_weights, diverged, sample_size
from fp8cli.training.job import Job
from fp8cli.training.output.result import Output
from fp8cli.training.output.run_folder import RunFolder
from fp8cli.training.output.trackers import Trackers
from fp8cli.training.step.results import StepResult
from fp8cli.training.step.stepper import Stepper

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 30 * 60  # without --save-every

Report = Callable[[dict[str, float]], None]
# A progress display takes the steps done and the total, and yields a function to call with each step's metrics.
Progress = Callable[[int, int], contextlib.AbstractContextManager[Report]]


def sample_loss(stepper: Stepper, batcher: Batcher, config: TrainConfig, steps: int) -> float:
    """Return the loss on the run's first rows. Dropout stays on, so that it is comparable with a step's loss."""
    count = min(sample_size(steps * config.rows_per_step), len(batcher.rows))
    return stepper.evaluate(batcher.shuffled_batches(range(count), config.seed, 0), training=True)["loss"]


@dataclass
class Loop:
    job: Job
    stepper: Stepper
    batcher: Batcher
    held_out: Batcher | None
    folder: RunFolder
    trackers: Trackers
    stop: StopRequest
    monitor: LossMonitor
    position: Position

    def __post_init__(self) -> None:
        self._saved_step, self._saved_at = self.stepper.steps_taken, time.monotonic()
        self._resumed_step = self.stepper.steps_taken
        self._initial_amax, self._largest_at_start = self._largest_weight()  # the amax, and its parameter's name
        self._has_spare_checkpoint = True  # An older one stays until the newest proves healthy.

    def run(self, steps: int, progress: Progress, output: Output) -> None:
        """Train and evaluate. If this returns, the model is unconverted and fit to be saved."""
        ranks = self.stepper.ranks
        for line in ranks.broadcast(list(self.folder.metrics()) if ranks.is_main else []):
            self.monitor.observe(int(line["step"]), line["loss"])
        try:
            self._run(steps, progress, output)
        except Diverged as error:
            cause = self.monitor.with_earlier_rise(error) if isinstance(error, NotFinite) else error
            raise Diverged(cause.step, f"{cause}{self._give_up(cause.step)}") from None

    def write_checkpoint(self, folder: CheckpointFolder, with_moments: bool = True) -> None:
        facts = {"run": self.folder.record["id"], "position": self.position._asdict(), "rows": len(self.batcher.rows)}
        save(folder, self.stepper, self.job.plan, facts, with_moments)

    @property
    def is_saved(self) -> bool:
        """Whether the newest checkpoint is of the current step."""
        return self._saved_step == self.stepper.steps_taken

    def _run(self, steps: int, progress: Progress, output: Output) -> None:
        try:
            if not self.stepper.steps_taken:
                self._evaluate("initial_eval_")
                self.monitor.begin(sample_loss(self.stepper, self.batcher, self.job.config, steps))
            if self.stepper.converted.compiled:
                log.info("The first step compiles kernels, which takes a while.")
            with progress(self.stepper.steps_taken, steps) as report:
                self._take_steps(steps, report)
            self.stepper.finish()
            output.round_weights()
            self._check_weights()
            self._evaluate("eval_")
            self._judge_result(steps)
        except Stopped as stopped:
            log.info("Saving before the run stops. Ctrl-C again stops it at once.")
            self._save()
            message = f"Stopped, and saved at step {self._saved_step} of {steps}."
            raise Stopped(stopped.signal_number, message if self._saved_step else "Stopped before step 1.") from None

    def _take_steps(self, steps: int, report: Report) -> None:
        stepper, config = self.stepper, self.job.config
        first = stepper.steps_taken + 1
        stream = self.batcher.steps(config.all_micro_batches, config.seed, self.position)
        self._check_for_stop()
        for step, (batches, position) in zip(range(first, steps + 1), stream, strict=False):
            results, self.position = stepper.step(batches, config.lr_at(step, steps)), position
            if step == first:
                # If the data reaches a bad weight, the step has raised already, with more detail.
                if math.isinf(self._initial_amax):
                    raise Fp8Error(
                        f"{self._largest_at_start} is not finite before step {step}. Check the model's weights."
                    )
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
            self.monitor.observe(result.step, result.loss)
            self.monitor.check_steps()
            if self._has_spare_checkpoint and self.monitor.good_until >= self._saved_step:
                self._prune()

    def _note_proof(self, step: int) -> None:
        plan, ran = self.job.plan, self.stepper.converted.float8_layers
        self.folder.note(
            fp8_layers=ran,
            fused_blocks=self.stepper.converted.fused_blocks,
            fused_loss=self.stepper.loss.is_fused,
            fp8_gathered_layers=self.stepper.parallel.gathered_layers,
        )
        if planned := len(plan.float8_layers):
            mode = "emulated float8" if plan.emulated else "float8"
            mode += " under their adapters" if self.job.config.lora else " and are in the optimizer"
            rest = f"; the other {planned - ran} were not reached" if ran < planned else ""
            rest += f"; {fused} blocks ran fused" if (fused := self.stepper.converted.fused_blocks) else ""
            log.info("Step %d: %d of %d planned layers ran in %s%s.", step, ran, planned, mode, rest)

    def _checkpoint_is_due(self, step: int) -> bool:
        every = self.job.config.save_every
        if every is None:
            return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        return every > 0 and step % every == 0

    def _save(self) -> None:
        if not self.is_saved:
            self._check_weights()
            self.folder.sync_metrics()  # A checkpoint must never be ahead of the metrics on disk.
            self.write_checkpoint(self.folder.checkpoints)
            self.stepper.ranks.wait()
            self._saved_step, self._saved_at = self.stepper.steps_taken, time.monotonic()
            self._prune()

    def _prune(self) -> None:
        """Remove old checkpoints, but never the last one whose weights went on to give a healthy loss."""
        if self.stepper.ranks.is_main:
            good_until = min(self.monitor.good_until, self._saved_step)
            self.folder.checkpoints.prune(self.job.config.keep_checkpoints, good_until)
        self._has_spare_checkpoint = self.monitor.good_until < self._saved_step

    def _largest_weight(self) -> tuple[float, str]:
        return max(self.stepper.ranks.each(largest_weight(self.stepper.model)))

    def _check_weights(self) -> None:
        check_weights(self.stepper.steps_taken, *self._largest_weight(), self._initial_amax)

    def _judge_result(self, steps: int) -> None:
        """Raise `Diverged` if the last update, which no step's loss has seen, spoiled the weights."""
        record = self.folder.record
        if record.get("initial_eval_loss") is not None and record.get("eval_loss", 0.0) is None:
            raise diverged(steps, "the held-out loss is not finite")
        self.monitor.check_result(steps, sample_loss(self.stepper, self.batcher, self.job.config, steps))
        self._prune()

    def _give_up(self, step: int) -> str:
        """Remove the checkpoints of the diverged weights, and return a sentence on how to go on from the last one left.

        The checkpoint that this process resumed from stays: the cause may be this machine, or a changed setting.
        """
        checkpoints, last = self.folder.checkpoints, None
        if self.stepper.ranks.is_main:
            checkpoints.remove_from(max(self.monitor.good_until, self._resumed_step) + 1)
            last = max(checkpoints.steps(), default=None)
        self.folder.note(diverged_at=step)
        last = self.stepper.ranks.broadcast(last)  # No rank may end the job before the first has done the above.
        return f" To go on from step {last}, add a lower --lr to: {self.folder.resume_command}" if last else ""

    def _evaluate(self, prefix: str) -> None:
        """Measure and record the held-out loss. The model is unconverted here, as it is when someone loads it."""
        if self.held_out:
            measures = self.stepper.evaluate(self._until_stopped(self.held_out))
            self.folder.note(**{prefix + name: x if math.isfinite(x) else None for name, x in measures.items()})
            self.trackers.log({f"eval_{name}": value for name, value in measures.items()}, self.stepper.steps_taken)

    def _until_stopped(self, batcher: Batcher) -> Iterator[Batch]:
        for batch in batcher.batches(range(len(batcher.rows))):
            self._check_for_stop()
            yield batch
