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
from transformers import PreTrainedModel

from fp8cli.compat.sharded_loading import loading_shard
from fp8cli.distributed.ranks import Ranks
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.hf.folder.disk import require_unlocked
from fp8cli.hf.folder.replacing import require_replaceable, writing_to
from fp8cli.hf.folder.run_record import METRICS
from fp8cli.hf.loading import load_with_head
from fp8cli.hf.weights.fingerprints import model_fingerprint
from fp8cli.hf.weights.reader import Weights
from fp8cli.model.token_rows import add_token_rows
from fp8cli.planner.planner import resolve_request
from fp8cli.plans.plan import PLAN_FILE
from fp8cli.settings import flag, options_of, subset, to_plain
from fp8cli.signals import Stopped, deferring_signals
from fp8cli.training.batching.batches import Position
from fp8cli.training.batching.packing import Packing
from fp8cli.training.checkpoint.folder import Checkpoint
from fp8cli.training.checkpoint.state import checkpoint_bytes, restore, trained_bytes
from fp8cli.training.config import TrainConfig
from fp8cli.training.divergence import LossMonitor
from fp8cli.training.finishing import save_output
from fp8cli.training.job import Job, prepare
from fp8cli.training.loop import Loop, Progress, sample_loss
from fp8cli.training.lora import add_adapters
from fp8cli.training.new_tokens import tokens_to_train
from fp8cli.training.output.metrics_file import cut_metrics
from fp8cli.training.output.record import describe_run
from fp8cli.training.output.result import AdapterOutput, ModelOutput, Output
from fp8cli.training.output.run_folder import ReadOnlyRunFolder, RunFolder, check_output, fresh_folder, logs_in
from fp8cli.training.output.trackers import Trackers
from fp8cli.training.resuming import absolute, conflict, data_format_of, require_same_data, require_same_plan
from fp8cli.training.step.planning import training_dtype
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
        if latest:  # The checkpoint's plan applies, whatever `auto` would choose here.
            options = {"plan": latest.path / PLAN_FILE, "emulate": planning.get("emulate")}
        request = resolve_request(options, "train", config.model, is_resumed=bool(latest))
        job = prepare(config, request, started, resources, data_format=data_format_of(earlier))
        if earlier:
            require_same_data(earlier, "data", job.corpus.facts())
            require_same_data(earlier, "eval_data", job.held_out.facts() if job.held_out else None)
            if latest and planning.get("plan"):
                require_same_plan(earlier, job.meta_model, job.plan, Path(planning["plan"]))
        shared = subset(to_plain(job.config), options_of(TrainConfig, per_machine=False))
        data = [corpus and corpus.fingerprint for corpus in (job.corpus, job.held_out)]
        plan = job.plan.layers, job.plan.prediction.footprint.parallel_config
        _require_agreement(ranks, {flag(name): value for name, value in shared.items()} | {"data": data, "plan": plan})
        yield job, latest


def train(
    job: Job, earlier: RunFolder | None, latest: Checkpoint | None, progress: Progress, ranks: Ranks
) -> RunFolder:
    """Load the model, restore any checkpoint, train, and save the result. Return the run's folder."""
    config, target = job.config, job.request.target
    _log_parallelism(job)
    torch.manual_seed(config.seed)  # This seeds a new head and the adapters.
    model, new = _load(job, ranks)
    if new:
        log.info("%d tensors of the head start from random values, such as %s.", len(new), new[0])
    fingerprint = model_fingerprint(model, new)
    _require_agreement(ranks, {"model": fingerprint})
    if earlier:
        _require_same_model(earlier, config, fingerprint, has_checkpoint=latest is not None)
    weights = Weights.of_model(config.model, job.model_config)
    new_tokens = _new_tokens(job, weights, earlier, ranks)
    output = _output(job, model, weights, new, new_tokens, latest, ranks)
    if config.output and ranks.is_main:
        require_replaceable(config.output, output.files, logs_in(config.output))

    resumed_packing = Packing(earlier.record["packing"]) if earlier and latest else None
    stepper = Stepper(model, job.plan, target, config, config.task, ranks, resumed_packing)
    can_pack = stepper.loss.packing is not Packing.NONE
    if config.task == "causal" and not can_pack:
        log.warning("%s cannot keep packed samples apart, so each sample gets a row.", type(model).__name__)
    own_share: dict[str, Any] = {"rank": ranks.rank, "ranks": ranks.size}
    batcher = replace(job.training_batcher(can_pack, stepper.converted.compiled), **own_share)
    held_out = replace(job.batcher(job.held_out, can_pack), **own_share) if job.held_out else None
    steps, rows, position = job.steps(batcher), len(batcher.rows), Position()
    monitor = LossMonitor(steps)
    if earlier and latest:
        if latest.state["rows"] != rows:
            raise conflict(earlier, f"the data was packed into {latest.state['rows']:,} rows, and now into {rows:,}")
        monitor.begin(sample_loss(stepper, batcher, config, steps))  # The model is still untrained here.
        position = restore(latest, stepper)

    _require_agreement(ranks, {"way to pack samples": stepper.loss.packing})
    folder = (earlier or _new_folder(job)) if ranks.is_main else ReadOnlyRunFolder(Path(), Path(), {})
    with deferring_signals() as stop, _noting_failure(folder, ranks):
        if ranks.is_main:
            facts = describe_run(job, stepper, steps, rows, folder.path)
            facts |= {"model_fingerprint": fingerprint, "trained_tokens": new_tokens}
            _write_record(folder, facts, stepper.steps_taken, is_resumed=earlier is not None)
            _announce(folder, job, stepper)
        folder.path, folder.live, folder.record = ranks.broadcast((folder.path, folder.live, folder.record))
        if isinstance(folder, ReadOnlyRunFolder) and stepper.parallel.config.shards > 1:
            folder.require_shared()
        with contextlib.closing(Trackers()) as trackers:
            for name in dict.fromkeys(config.tracker) if ranks.is_main else ():
                trackers.start(name, folder.live, folder.record, stepper.steps_taken)
            loop = Loop(job, stepper, batcher, held_out, folder, trackers, stop, monitor, position)
            loop.run(steps, progress, output)
        save_output(folder, output, loop)
    if held_out and folder.record["eval_loss"] is None:
        raise Fp8Error(f"The model is saved in {folder.path}, but its held-out loss is not finite. Check --eval-data.")
    return folder


def _claim(config: TrainConfig, path: Path, resources: contextlib.ExitStack, is_resumed: bool) -> None:
    """Lock the run's folder for as long as `resources` lasts, and check that the run may write there."""
    if config.dry_run and not path.is_file():
        require_unlocked(path)
    else:
        resources.enter_context(writing_to(path))
    if not is_resumed:
        check_output(path, config.overwrite)


def _new_tokens(job: Job, weights: Weights, earlier: RunFolder | None, ranks: Ranks) -> list[int]:
    """Return the tokens whose rows are trained beside the adapters. A resumed run keeps those that it began with."""
    if earlier:
        return list(earlier.record.get("trained_tokens", ()))
    return ranks.broadcast(tokens_to_train(job, weights) if ranks.is_main else [])


def _output(
    job: Job,
    model: PreTrainedModel,
    weights: Weights,
    new: list[str],
    new_tokens: list[int],
    latest: Checkpoint | None,
    ranks: Ranks,
) -> Output:
    """Make the run's output, and leave trainable only what it saves. Under LoRA, the model gets its adapters here."""
    config = job.config
    if config.lora:
        adapted = add_adapters(model, config, config.task, new)
        if new_tokens:
            add_token_rows(model.get_input_embeddings(), model.get_output_embeddings(), new_tokens)
        return AdapterOutput(job, model, weights, ranks.is_main, adapted, new_tokens)
    output = ModelOutput(job, model, weights, ranks.is_main, new)
    trained_so_far = latest.state["optimizer_steps"] if latest else ()  # A resumed run trains the same parameters.
    output.writer.freeze_unsaved(but=trained_so_far)
    return output


def _load(job: Job, ranks: Ranks) -> tuple[PreTrainedModel, list[str]]:
    config, target, parallel = job.config, job.request.target, job.plan.prediction.footprint.parallel_config
    dtype, device = training_dtype(target), torch.device("cpu") if parallel.cpu_offload else target.device
    shard = loading_shard(ranks.rank % parallel.shards, parallel.shards, dtype, device)
    with shard if parallel.is_sharded else contextlib.nullcontext():
        return load_with_head(config.model, job.model_config, dtype, config.trust_remote_code, job.auto_class)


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
        facts["config"] |= {name: record["config"].get(name) for name in ("epochs", "global_batch_size")}
        facts |= {name: record[name] for name in ("id", "plan_file", "fp8_layers") if name in record}
        facts["resumed_at"] = [*record.get("resumed_at", ()), done]
        record.pop("diverged_at", None)
    folder.note(**facts)
    cut_metrics(folder.live / METRICS, done)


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
    if job.new_stop_tokens:
        log.info("The saved generation config will also stop on %s.", job.token_names(job.new_stop_tokens))
        if config.lora:
            log.info("peft keeps the base model's instead. Pass this one to generate, or merge with fp8 export.")
    if tokens := record["trained_tokens"]:
        log.info(
            "The model has not learnt %s, so the embedding's and the head's rows train too.", job.token_names(tokens)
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
