"""Runs `fp8 train` from its settings to a finished folder."""

import contextlib
import datetime
import errno
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fp8cli.distributed.ranks import Ranks
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.hf.folder.disk import require_unlocked
from fp8cli.hf.folder.manifest import keep_ownership
from fp8cli.hf.folder.replacing import require_replaceable, writing_to
from fp8cli.hf.weights.fingerprints import model_fingerprint
from fp8cli.planner.planner import resolve_request
from fp8cli.plans.plan import PLAN_FILE
from fp8cli.settings import flag, options_of, subset, to_plain
from fp8cli.signals import Stopped, deferring_signals
from fp8cli.training.batching.batches import Batcher, Position
from fp8cli.training.batching.packing import Packing
from fp8cli.training.checkpoint.folder import Checkpoint
from fp8cli.training.checkpoint.saving import CheckpointSaver
from fp8cli.training.checkpoint.state import checkpoint_bytes, restore, trained_bytes
from fp8cli.training.config import TrainConfig
from fp8cli.training.divergence import LossMonitor
from fp8cli.training.evaluation.evaluator import Evaluator
from fp8cli.training.evaluation.history import EvaluationHistory
from fp8cli.training.extending import announce_extension, extensions_of
from fp8cli.training.finishing import save_output
from fp8cli.training.job import Job, prepare
from fp8cli.training.loading import load_base, make_output, new_tokens_of, starting_adapter
from fp8cli.training.loop import Loop, Progress, Start, sample_loss
from fp8cli.training.output.record import describe_run
from fp8cli.training.output.result import Output
from fp8cli.training.output.run_folder import ReadOnlyRunFolder, RunFolder, check_output, fresh_folder, logs_in
from fp8cli.training.output.trackers import Trackers
from fp8cli.training.resuming import (
    absolute,
    conflict,
    earlier_choices,
    require_same_data,
    require_same_plan,
    with_own_numerics,
)
from fp8cli.training.schedule import Schedule
from fp8cli.training.step.stepper import Stepper

log = logging.getLogger(__name__)


@contextlib.contextmanager
def prepared(
    config: TrainConfig, planning: Mapping[str, Any], earlier: RunFolder | None, ranks: Ranks
) -> Iterator[tuple[Job, Checkpoint | None]]:
    """Yield the job and any checkpoint of `earlier`, the run to resume. This fails before weights are downloaded."""
    if config.lora and config.output and absolute(config.output) == absolute(config.model):
        raise UsageError("An adapter would replace the model that it needs. Choose another -o.")
    with contextlib.ExitStack() as resources:
        started, latest = ranks.broadcast(datetime.datetime.now()), None
        if config.output and ranks.is_main:
            _claim(config, config.output, resources, is_resumed=earlier is not None)
        run_id = earlier and earlier.record.get("id")
        _require_agreement(ranks, {"run to resume": (run_id, earlier and list(earlier.checkpoints.steps()))})
        if earlier:
            started = datetime.datetime.fromisoformat(earlier.record.get("started", started.isoformat()))
            latest = earlier.checkpoints.latest(earlier.record.get("id"), ranks)
        options = {"plan": earlier and earlier.record.get("plan_file"), **planning}
        planned = latest.path if latest else earlier and earlier.own_result
        if planned:  # The run's plan applies, whatever `auto` would choose here.
            options = {"plan": planned / PLAN_FILE, "emulate": planning.get("emulate")}
        request = resolve_request(options, "train", config.model, is_resumed=bool(planned))
        job = prepare(
            config, request, started, resources, earlier=earlier_choices(earlier, config) if earlier else None
        )
        if earlier and latest:
            job = replace(job, plan=with_own_numerics(earlier, job.plan))
        if earlier:
            require_same_data(earlier, "data", job.corpus.facts())
            require_same_data(earlier, "eval_data", job.held_out.facts() if job.held_out else None)
            if planned and planning.get("plan"):
                require_same_plan(earlier, job.model.meta_model, job.plan, Path(planning["plan"]))
        shared = subset(to_plain(job.config), options_of(TrainConfig, per_machine=False))
        data = [corpus and corpus.fingerprint for corpus in (job.corpus, job.held_out)]
        plan = job.plan.layers, job.plan.prediction.footprint.parallel_config
        _require_agreement(ranks, {flag(name): value for name, value in shared.items()} | {"data": data, "plan": plan})
        yield job, latest


def train(
    job: Job, earlier: RunFolder | None, latest: Checkpoint | None, progress: Progress, ranks: Ranks
) -> RunFolder:
    """Load the model, restore any checkpoint, train, and save the result. Return the run's folder."""
    config = job.config
    _log_parallelism(job)
    torch.manual_seed(config.seed)  # This seeds a new head and the adapters.
    result = earlier.own_result if earlier and not latest else None
    output, facts = _load(job, earlier, latest, result, ranks)
    resumed_packing = Packing(earlier.record["packing"]) if earlier and (latest or result) else None
    stepper = Stepper(output.model, job.plan, job.request.target, config, config.task, ranks, resumed_packing)
    _require_agreement(ranks, {"way to pack samples": stepper.loss.packing})
    batcher, held_out = _batchers(job, stepper)
    schedule = Schedule(config, job.steps(batcher), extensions_of(earlier, has_checkpoint=latest is not None))
    steps, monitor, start = schedule.steps, LossMonitor(schedule.steps), Start(Position(), EvaluationHistory())
    if earlier and (latest or result):
        was, rows = latest.state["rows"] if latest else earlier.record["data"]["rows"], len(batcher.rows)
        if was != rows:
            raise conflict(earlier, f"the data was packed into {was:,} rows, and now into {rows:,}")
        monitor.begin(sample_loss(stepper, batcher, config, steps))  # No checkpoint is loaded yet.
        start = _take_up(stepper, batcher, schedule, latest)

    folder = (earlier or _new_folder(job)) if ranks.is_main else ReadOnlyRunFolder(Path(), Path(), {})
    with deferring_signals() as stop, _noting_failure(folder, ranks):
        if ranks.is_main:
            facts = describe_run(job, stepper, steps, len(batcher.rows), folder.path) | facts
            if folder.is_finished:
                announce_extension(schedule, has_moments=bool(latest and latest.state["optimizer_steps"]))
                keep_ownership(folder.path)
            facts |= {"extensions": schedule.extensions} if schedule.extensions else {}
            _write_record(folder, facts, stepper.steps_taken, is_resumed=earlier is not None)
            _announce(folder, job, stepper)
        folder.path, folder.live, folder.record = ranks.broadcast((folder.path, folder.live, folder.record))
        if isinstance(folder, ReadOnlyRunFolder) and stepper.parallel.config.shards > 1:
            folder.require_shared()
        with CheckpointSaver(stepper, job.plan) as saver:
            with contextlib.closing(Trackers()) as trackers:
                for name in dict.fromkeys(config.tracker) if ranks.is_main else ():
                    trackers.start(name, folder.live, folder.record, stepper.steps_taken)
                evaluator = Evaluator(job, stepper, output, held_out, folder)
                loop = Loop(job, stepper, batcher, schedule, evaluator, saver, folder, trackers, stop, monitor, start)
                loop.run(progress)
            save_output(folder, output, loop)
    if held_out and folder.record["eval_loss"] is None:
        raise Fp8Error(f"The model is saved in {folder.path}, but its held-out loss is not finite. Check --eval-data.")
    return folder


def _load(
    job: Job, earlier: RunFolder | None, latest: Checkpoint | None, result: Path | None, ranks: Ranks
) -> tuple[Output, dict[str, Any]]:
    """Load the model with any adapters. Return the output that holds it, and what run.json says of it."""
    config, adapter = job.config, starting_adapter(job, result)
    loaded = load_base(job, adapter, ranks)
    fingerprint = model_fingerprint(loaded.model, loaded.new)
    _require_agreement(ranks, {"model": fingerprint})
    if earlier and earlier.extended_base:
        fingerprint = earlier.record.get("model_fingerprint", fingerprint)
    elif earlier:
        _require_same_model(earlier, config, fingerprint, has_checkpoint=latest is not None)
    new_tokens = new_tokens_of(job, loaded.stored, earlier, ranks)
    output = make_output(job, loaded, new_tokens, adapter, latest, ranks)
    if config.output and ranks.is_main:
        require_replaceable(config.output, output.files, logs_in(config.output))
    return output, {"model_fingerprint": fingerprint, "trained_tokens": new_tokens}


def _batchers(job: Job, stepper: Stepper) -> tuple[Batcher, Batcher | None]:
    """Return this rank's batchers for the training data and for any held-out data."""
    can_pack = stepper.loss.packing is not Packing.NONE
    if job.config.task == "causal" and not can_pack:
        log.warning("%s cannot keep packed samples apart, so each sample gets a row.", type(stepper.model).__name__)
    own_share: dict[str, Any] = {"rank": stepper.ranks.rank, "ranks": stepper.ranks.size}
    batcher = replace(job.training_batcher(can_pack, stepper.converted.compiled), **own_share)
    return batcher, replace(job.batcher(job.held_out, can_pack), **own_share) if job.held_out else None


def _take_up(stepper: Stepper, batcher: Batcher, schedule: Schedule, latest: Checkpoint | None) -> Start:
    """Bring the stepper to the checkpoint's step or, without one, to that of the result that was loaded."""
    if latest:
        start = Start(restore(latest, stepper), EvaluationHistory(**latest.state.get("evaluations", {})))
        start.checkpoint_step = stepper.steps_taken
    else:
        extension, config = schedule.extensions[-1], stepper.config
        stepper.steps_taken = extension["saved_step"]
        epoch, step = divmod(stepper.steps_taken, batcher.steps_per_epoch(config.all_micro_batches))
        start = Start(Position(epoch, step * config.rows_per_step), EvaluationHistory(**extension["evaluations"]))
    start.history.misses *= stepper.steps_taken > schedule.extended_after  # An extension gets the whole patience.
    return start


def _claim(config: TrainConfig, path: Path, resources: contextlib.ExitStack, is_resumed: bool) -> None:
    """Lock the run's folder for as long as `resources` lasts, and check that the run may write there."""
    if config.dry_run and not path.is_file():
        require_unlocked(path)
    else:
        resources.enter_context(writing_to(path))
    if not is_resumed:
        check_output(path, config.overwrite)


def _require_agreement(ranks: Ranks, facts: Mapping[str, Any]) -> None:
    """Check that these values equal rank 0's. Ranks that differ would deadlock, or train different models as one."""
    for name, first in ranks.broadcast(facts).items():
        if facts[name] != first:
            raise Fp8Error(
                f"This rank and the first differ in their {name}. "
                "Run the same command on every machine, with the same files and GPUs, in a folder that they share."
            )
    ranks.wait()


def _log_parallelism(job: Job) -> None:
    config, footprint = job.config, job.plan.prediction.footprint
    if not footprint.parallel_config.is_single:
        log.info("%s.", footprint)
    if idle := config.micro_batches * config.processes - config.all_micro_batches:
        log.warning(
            "%d of %d processes idle for a micro-batch of each step, as its %d rows are no multiple of "
            "--batch-size %d times %d.",
            *(idle, config.processes, config.rows_per_step, config.batch_size, config.processes),
        )


def _require_same_model(earlier: RunFolder, config: TrainConfig, fingerprint: str, has_checkpoint: bool) -> None:
    # A run that overwrites its own model may have been killed just as it did so. Its checkpoint has every weight.
    is_in_place = has_checkpoint and absolute(config.model) == absolute(earlier.path)
    if earlier.record.get("model_fingerprint", fingerprint) != fingerprint and not is_in_place:
        was = earlier.record["config"]["model"]
        raise conflict(earlier, f"the weights of the model {config.model} are not those that it began with, from {was}")


def _new_folder(job: Job) -> RunFolder:
    path = job.config.output or fresh_folder(job.config.model)
    if not job.config.output:
        job.resources.enter_context(writing_to(path))
    return RunFolder.fresh(path)


def _write_record(folder: RunFolder, facts: dict[str, Any], done: int, is_resumed: bool) -> None:
    """Write run.json, keeping a resumed run's identity, and drop any metrics after step `done`."""
    if is_resumed:
        record = folder.record
        kept = ("global_batch_size", "lora_config", *["epochs"] * (not folder.is_finished))
        facts["config"] |= {name: record["config"].get(name) for name in kept}
        facts |= {name: record[name] for name in ("id", "plan_file", "fp8_layers") if name in record}
        facts["resumed_at"] = [*record.get("resumed_at", ()), done]
        for name in ("diverged_at", "uploaded_to"):
            record.pop(name, None)
    folder.note(**facts)
    folder.cut_logs(done)


@contextlib.contextmanager
def _noting_failure(folder: RunFolder, ranks: Ranks) -> Iterator[None]:
    """Mark the run as failed or interrupted if the block raises. After a stop or a full disk, say how to resume."""
    ranks.before_abort.append(lambda: folder.note_stop("failed"))
    try:
        yield
    except BaseException as error:
        folder.note_stop("interrupted" if isinstance(error, Stopped | KeyboardInterrupt) else "failed")
        if isinstance(error, Stopped):
            raise Stopped(error.signal_number, f"{error} To go on: {folder.resume_command}") from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Fp8Error(
                f"Cannot write to {folder.path}: {error.strerror}. "
                f"Free some space, then go on from the last checkpoint: {folder.resume_command}"
            ) from error
        raise


def _announce(folder: RunFolder, job: Job, stepper: Stepper) -> None:
    record, config = folder.record, job.config
    what = config.task + (f", LoRA rank {config.lora}" if config.lora else "")
    log.info(
        "Training (%s) on %s in %s: %s tokens of %s in %s rows of up to %d, %d steps, into %s.",
        *(
            what,
            record["device"],
            record["dtype"],
            f"{record['data']['tokens']:,}",
            ", ".join(job.corpus.report.layouts),
        ),
        *(f"{record['data']['rows']:,}", config.seq_len, record["config"]["steps"], folder.path),
    )
    if job.model.new_stop_tokens:
        log.info("The saved generation config will also stop on %s.", job.model.token_names(job.model.new_stop_tokens))
        if config.lora:
            log.info("peft keeps the base model's instead. Pass this one to generate, or merge with fp8 export.")
    if tokens := record["trained_tokens"]:
        log.info(
            "The model has not learnt %s, so the embedding's and the head's rows train too.",
            job.model.token_names(tokens),
        )
    if stepper.steps_taken:
        log.info("Resuming after step %d.", stepper.steps_taken)
    elif "resumed_at" in record:
        log.info("The run had no checkpoint yet, so it starts again at step 1.")
    # A new checkpoint is written before the oldest is removed.
    to_come = max(config.keep_checkpoints + 1 - len(folder.checkpoints.steps()), 1)
    needed = to_come * checkpoint_bytes(stepper) + trained_bytes(stepper)
    if needed > (free := shutil.disk_usage(folder.path).free):
        log.warning("This run may need %.1f GB, and %s has %.1f GB free.", needed / 1e9, folder.path, free / 1e9)
