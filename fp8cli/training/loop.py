"""The training loop: takes the remaining steps, with evaluation, checkpoints and stop signals between them."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from fp8cli.errors import Fp8Error
from fp8cli.hf.weights.finite import largest_weight
from fp8cli.signals import Stopped, StopRequest
from fp8cli.training.batching.batches import Batcher, Position
from fp8cli.training.checkpoint.folder import CheckpointFolder
from fp8cli.training.checkpoint.saving import CheckpointSaver
from fp8cli.training.checkpoint.state import restore_weights
from fp8cli.training.config import TrainConfig
from fp8cli.training.divergence import Diverged, LossMonitor, NotFinite, check_weights, diverged, sample_size
from fp8cli.training.evaluation.evaluator import Evaluator
from fp8cli.training.evaluation.history import EvaluationHistory, Measures
from fp8cli.training.job import Job
from fp8cli.training.output.run_folder import RunFolder
from fp8cli.training.output.trackers import Trackers
from fp8cli.training.schedule import Schedule
from fp8cli.training.step.results import StepResult
from fp8cli.training.step.stepper import Stepper

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 30 * 60  # without --save-every

Report = Callable[[dict[str, Any]], None]
# A progress display takes the steps done and the total, and yields a function to call with each step's metrics.
Progress = Callable[[int, int], contextlib.AbstractContextManager[Report]]


def sample_loss(stepper: Stepper, batcher: Batcher, config: TrainConfig, steps: int) -> float:
    """Return the loss on the run's first rows. Dropout stays on, so that it is comparable with a step's loss."""
    count = min(sample_size(steps * config.rows_per_step), len(batcher.rows))
    return stepper.evaluate(batcher.shuffled_batches(range(count), config.seed, 0), training=True)["loss"]


@dataclass
class Start:
    """Where a process takes up a run."""

    position: Position
    history: EvaluationHistory
    checkpoint_step: int = 0  # the newest checkpoint's


@dataclass
class Loop:
    job: Job
    stepper: Stepper
    batcher: Batcher
    schedule: Schedule
    evaluate: Evaluator
    saver: CheckpointSaver
    folder: RunFolder
    trackers: Trackers
    stop: StopRequest
    monitor: LossMonitor
    start: Start

    def __post_init__(self) -> None:
        self.position, self.history = self.start.position, self.start.history
        self._saved_step, self._saved_at = self.start.checkpoint_step, time.monotonic()
        self._resumed_step = self.stepper.steps_taken
        self._initial_amax, self._largest_at_start = self._largest_weight()  # the amax, and its parameter's name
        self._has_spare_checkpoint = True  # An older one stays until the newest proves healthy.

    def run(self, progress: Progress) -> None:
        """Train and evaluate. If this returns, the model is unconverted and fit to be saved."""
        ranks = self.stepper.ranks
        for line in ranks.broadcast(list(self.folder.metrics()) if ranks.is_main else []):
            self.monitor.observe(int(line["step"]), line["loss"])
        try:
            self._run(progress)
        except Diverged as error:
            cause = self.monitor.with_earlier_rise(error) if isinstance(error, NotFinite) else error
            raise Diverged(cause.step, f"{cause}{self._give_up(cause.step)}") from None

    def write_checkpoint(
        self, folder: CheckpointFolder, in_background: bool = False, with_moments: bool = True
    ) -> None:
        facts = {"run": self.folder.record["id"], "position": self.position._asdict(), "rows": len(self.batcher.rows)}
        facts |= {"evaluations": asdict(self.history)} if self.history.last_step else {}
        self.saver.save(folder, facts, in_background=in_background, with_moments=with_moments)

    @property
    def is_saved(self) -> bool:
        """Whether the newest checkpoint is of the current step."""
        return self._saved_step == self.stepper.steps_taken

    def _run(self, progress: Progress) -> None:
        stepper, steps = self.stepper, self.schedule.steps
        try:
            if stepper.steps_taken:
                self._catch_up()
            else:
                self._evaluate_untrained()
                self.monitor.begin(sample_loss(stepper, self.batcher, self.job.config, steps))
            if stepper.converted.compiled:
                log.info("The first step compiles kernels, which takes a while.")
            with progress(stepper.steps_taken, steps) as report:
                self._take_steps(report)
            self.saver.wait()
            stepper.finish()
            self._choose_weights()
            self._judge_result()
        except Stopped as stopped:
            log.info("Saving before the run stops. Ctrl-C again stops it at once.")
            self._save(in_background=False)
            self._wait_for_checkpoints()
            message = f"Stopped, and saved at step {self._saved_step} of {steps}."
            raise Stopped(stopped.signal_number, message if self._saved_step else "Stopped before step 1.") from None

    def _take_steps(self, report: Report) -> None:
        stepper, config = self.stepper, self.job.config
        first = stepper.steps_taken + 1
        stream = self.batcher.steps(config.all_micro_batches, config.seed, self.position)
        self._check_for_stop()
        while (step := stepper.steps_taken + 1) <= self.schedule.steps and not self._has_run_out_of_patience:
            batches, position = next(stream)
            results, self.position = stepper.step(batches, self.schedule.lr_at(step)), position
            if step == first:
                self._after_first_step()
            self._record(results, report)
            # A signal or the clock may reach one rank a step before another.
            is_due, signal_number = stepper.ranks.largest(self._checkpoint_is_due(step), self.stop.signal_number)
            if is_due or signal_number or self._is_evaluated(step):
                self._record(stepper.drain(), report)
            if signal_number:
                raise Stopped(int(signal_number))
            if is_due or self._must_keep_step:
                self._save()
            self.saver.check()

    def _after_first_step(self) -> None:
        step, config, converted = self.stepper.steps_taken, self.job.config, self.stepper.converted
        if math.isinf(self._initial_amax):  # If the data reaches a bad weight, the step has raised, with more detail.
            raise Fp8Error(f"{self._largest_at_start} is not finite before step {step}. Check the model's weights.")
        if config.keep_best or 0 < (config.save_every or 0) <= self.schedule.steps:
            self.saver.reserve()
        plan, ran = self.job.plan, converted.float8_layers
        self.folder.note(
            fp8_layers=ran,
            fused_blocks=converted.fused_blocks,
            fused_loss=self.stepper.loss.is_fused,
            fp8_gathered_layers=self.stepper.parallel.gathered_layers,
        )
        if planned := len(plan.float8_layers):
            mode = "emulated float8" if plan.emulated else "float8"
            mode += " under their adapters" if config.lora else " and are in the optimizer"
            rest = f"; the other {planned - ran} were not reached" if ran < planned else ""
            rest += f"; {converted.fused_blocks} blocks ran fused" if converted.fused_blocks else ""
            log.info("Step %d: %d of %d planned layers ran in %s%s.", step, ran, planned, mode, rest)

    def _check_for_stop(self) -> None:
        (signal_number,) = self.stepper.ranks.largest(self.stop.signal_number)
        if signal_number:
            raise Stopped(int(signal_number))

    def _record(self, results: Iterable[StepResult], report: Report) -> None:
        """Log each step. One that is to be evaluated must be the last one taken."""
        for result in results:
            metrics = result._asdict()
            try:
                metrics |= self._evaluate_step() if self._is_evaluated(result.step) else {}
            finally:  # A stop may cut the evaluation short. `_catch_up` then repeats it.
                self.folder.log_step(metrics)
                self.trackers.log({name: value for name, value in metrics.items() if name != "step"}, result.step)
                report(metrics)
            self.monitor.observe(result.step, result.loss)
            self.monitor.check_steps()
            if self._has_spare_checkpoint and self.monitor.good_until >= self._saved_step:
                self._prune()

    def _is_evaluated(self, step: int) -> bool:
        every = self.job.config.eval_every
        return step in (self.schedule.steps, self.schedule.extended_after) or bool(every and step % every == 0)

    def _evaluate_untrained(self) -> None:
        if measures := self.evaluate(self._check_for_stop):
            self.folder.note(**{f"initial_{name}": value for name, value in measures.items()})
            self.trackers.log(measures, 0)
            log.info("Before training: %s.", _described(measures))

    def _evaluate_step(self) -> Measures:
        step, history = self.stepper.steps_taken, self.history
        history.observe(step, measures := self.evaluate(self._check_for_stop))
        history.misses *= step > self.schedule.extended_after
        if history.best_step:
            self.folder.note(best_step=history.best_step, best_eval_loss=history.best["eval_loss"])
        if measures and self.job.config.eval_every:
            best = "the best so far" if history.best_step == step else f"the best is of step {history.best_step}"
            log.info("Step %d: %s%s.", step, _described(measures), f"; {best}" * bool(history.best_step))
        return measures

    def _catch_up(self) -> None:
        """Do what a stop kept the last process from doing after its last step."""
        step = self.stepper.steps_taken
        if self._is_evaluated(step) and self.history.last_step != step:
            self.folder.cut_samples(step - 1)
            self.folder.amend_step(step, measures := self._evaluate_step())
            self.trackers.log(measures, step)
        if self._must_keep_step:
            self._save()

    @property
    def _has_run_out_of_patience(self) -> bool:
        return self.history.misses >= (self.job.config.patience or math.inf)

    @property
    def _must_keep_step(self) -> bool:
        """Whether this step is the best so far, and later ones will change its weights."""
        return self.job.config.keep_best and self.history.best_step == self.stepper.steps_taken < self.schedule.steps

    def _choose_weights(self) -> None:
        """Give the model the weights to save, and record which step they are of."""
        step, history = self.stepper.steps_taken, self.history
        saved_step, measures = step, history.last
        if step < self.schedule.steps:
            log.info("Stopping early: %d evaluations in a row did not beat step %d.", history.misses, history.best_step)
        if self.job.config.keep_best and history.best_step not in (0, step):
            best = self.folder.checkpoints.checked(history.best_step, self.folder.record["id"], self.stepper.ranks)
            if best:
                restore_weights(best, self.stepper)
                saved_step, measures = history.best_step, history.best
            else:
                log.warning("The best weights, of step %d, are lost, so the last ones are saved.", history.best_step)
        self.folder.note(last_step=step, saved_step=saved_step, **measures)
        self.evaluate.output.round_weights()

    def _checkpoint_is_due(self, step: int) -> bool:
        every = self.job.config.save_every
        if every is None:
            return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        return every > 0 and step % every == 0

    def _save(self, in_background: bool = True) -> None:
        if not self.is_saved:
            self._check_weights()
            self.saver.wait()
            self.folder.sync_logs()  # A checkpoint must never be ahead of the metrics on disk.
            self.write_checkpoint(self.folder.checkpoints, in_background)
            self._saved_step, self._saved_at = self.stepper.steps_taken, time.monotonic()
            self._prune()

    def _prune(self) -> None:
        """Remove old checkpoints, but never the best one, or the last whose weights went on to give a healthy loss."""
        config, good_until = self.job.config, min(self.monitor.good_until, self._saved_step)
        if self.stepper.ranks.is_main:
            self.saver.then(
                functools.partial(self.folder.checkpoints.prune, config.keep_checkpoints, good_until, config.keep_best)
            )
        self._has_spare_checkpoint = self.monitor.good_until < self._saved_step

    def _wait_for_checkpoints(self) -> None:
        """No rank may end the job while another is writing."""
        self.saver.wait()
        self.stepper.ranks.wait()

    def _largest_weight(self) -> tuple[float, str]:
        return max(self.stepper.ranks.each(largest_weight(self.stepper.model)))

    def _check_weights(self) -> None:
        check_weights(self.stepper.steps_taken, *self._largest_weight(), self._initial_amax)

    def _judge_result(self) -> None:
        """Raise `Diverged` if the last update, which no step's loss has seen, spoiled the weights."""
        record, step, steps = self.folder.record, self.stepper.steps_taken, self.schedule.steps
        self._check_weights()
        if record.get("initial_eval_loss") is not None and record.get("eval_loss", 0.0) is None:
            raise diverged(step, "the held-out loss is not finite")
        self.monitor.check_result(step, sample_loss(self.stepper, self.batcher, self.job.config, steps))
        self._prune()
        self.saver.wait()

    def _give_up(self, step: int) -> str:
        """Remove the checkpoints of the diverged weights, and return a sentence on how to go on from the last one left.

        The checkpoint that this process resumed from stays: the cause may be this machine, or a changed setting.
        """
        checkpoints, last = self.folder.checkpoints, None
        with contextlib.suppress(Fp8Error):
            self.saver.wait()
        if self.stepper.ranks.is_main:
            checkpoints.remove_from(max(self.monitor.good_until, self._resumed_step) + 1)
            last = max(checkpoints.steps(), default=None)
        self.folder.note(diverged_at=step)
        last = self.stepper.ranks.broadcast(last)  # No rank may end the job before the first has done the above.
        return f" To go on from step {last}, add a lower --lr to: {self.folder.resume_command}" if last else ""


def _described(measures: Measures) -> str:
    shown = {name.removeprefix("eval_"): "not finite" if x is None else f"{x:.4f}" for name, x in measures.items()}
    return "held-out " + ", ".join(f"{name} {value}" for name, value in shown.items())
