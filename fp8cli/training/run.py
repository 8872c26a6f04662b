"""A whole run of `fp8 train`: from settings to a finished folder."""

import contextlib
import datetime
import logging
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fp8cli.checkpoints.loading import load_processor, load_with_head
from fp8cli.errors import Fp8Error, UsageError
from fp8cli.planning.plan import PLAN_FILE
from fp8cli.planning.planner import settle
from fp8cli.training import checkpoint
from fp8cli.training.batches import Position
from fp8cli.training.checkpoint_folder import Checkpoint
from fp8cli.training.config import TrainConfig
from fp8cli.training.job import Job, prepare
from fp8cli.training.loop import Loop, Progress
from fp8cli.training.lora import add_adapters
from fp8cli.training.packing import Packing
from fp8cli.training.record import describe_run, model_fingerprint
from fp8cli.training.resuming import absolute, conflict, require_same_data, require_same_plan
from fp8cli.training.run_folder import RunFolder, check_output, fresh_folder, locked
from fp8cli.training.step import Stepper, training_dtype
from fp8cli.training.stopping import Stopped, deferring_signals
from fp8cli.training.trackers import Trackers

log = logging.getLogger(__name__)


@contextlib.contextmanager
def prepared(
    config: TrainConfig, planning: Mapping[str, Any], earlier: RunFolder | None
) -> Iterator[tuple[Job, Checkpoint | None]]:
    """Whatever can fail without the weights, before they are downloaded. `earlier` is the run to resume."""
    if config.lora and config.output and absolute(config.output) == absolute(config.model):
        raise UsageError("An adapter would replace the model that it needs. Choose another -o.")
    with contextlib.ExitStack() as resources:
        started, latest = datetime.datetime.now(), None
        if earlier:
            resources.enter_context(locked(earlier.path))
            started = datetime.datetime.fromisoformat(earlier.record.get("started", started.isoformat()))
            latest = earlier.checkpoints.latest()
        else:
            check_output(config.output, config.overwrite)
        own = {"plan": earlier and earlier.record.get("plan_file"), **planning}
        if latest:  # its plan holds, whatever `auto` would choose today
            own = {"plan": latest.path / PLAN_FILE, "emulate": planning.get("emulate")}
        job = prepare(config, settle(own, "train", config.model, is_resumed=bool(latest)), started, resources)
        if earlier:
            require_same_data(earlier, "data", job.corpus.facts())
            require_same_data(earlier, "eval_data", job.held_out.facts() if job.held_out else None)
            if latest and planning.get("plan"):
                require_same_plan(earlier, job.outline, job.plan, Path(planning["plan"]))
        yield job, latest


def train(job: Job, earlier: RunFolder | None, latest: Checkpoint | None, progress: Progress) -> RunFolder:
    config, target = job.config, job.request.target
    torch.manual_seed(config.seed)  # for a new head, and adapters
    dtype = training_dtype(target)
    model, new = load_with_head(config.model, job.model_config, dtype, config.trust_remote_code, job.auto_class)
    if new:
        log.info("%d tensors of the head start from random values, such as %s.", len(new), new[0])
    fingerprint = model_fingerprint(model, new)
    if earlier:
        _require_same_model(earlier, config, fingerprint, has_checkpoint=latest is not None)
    preprocessor = load_processor(config.model, model, config.trust_remote_code) or job.tokenizer
    if config.chat_template:
        preprocessor.chat_template = job.tokenizer.chat_template
    to_save = add_adapters(model, config, config.task, new) if config.lora else model

    stepper = Stepper(model, job.plan, target, config, config.task)
    can_pack = stepper.packing is not Packing.NONE
    if config.task == "causal" and not can_pack:
        log.warning("%s cannot keep packed samples apart, so each sample gets a row.", type(model).__name__)
    batcher = job.batcher(job.corpus, can_pack, fixed_shape=stepper.compiled)
    held_out = job.batcher(job.held_out, can_pack, fixed_shape=False) if job.held_out else None
    steps, rows, position = job.steps(batcher), len(batcher.rows), Position()
    if earlier and latest:
        if latest.state["rows"] != rows:
            raise conflict(earlier, f"the data was packed into {latest.state['rows']:,} rows, and now into {rows:,}")
        position = checkpoint.restore(latest, stepper)

    folder = earlier or _new_folder(job)
    with deferring_signals() as stop, _noting_failure(folder):
        facts = describe_run(job, stepper, steps, rows, folder.path) | {"model_fingerprint": fingerprint}
        _open(folder, facts, stepper.steps_taken, is_resumed=earlier is not None)
        _announce(folder, job, stepper)
        with contextlib.closing(Trackers()) as trackers:
            for name in dict.fromkeys(config.tracker):
                trackers.start(name, folder.live, folder.record, stepper.steps_taken)
            Loop(job, stepper, batcher, held_out, folder, trackers, stop, position).run(steps, progress)
        folder.finish(to_save, preprocessor, job.plan, keep_checkpoints=bool(config.save_every))
    if held_out and folder.record["eval_loss"] is None:
        raise Fp8Error(f"The model is saved in {folder.path}, but its held-out loss is not finite. Lower --lr.")
    return folder


def _require_same_model(earlier: RunFolder, config: TrainConfig, fingerprint: str, has_checkpoint: bool) -> None:
    # A run that overwrites its own model may have been killed just as it did so. Its checkpoint has every weight.
    is_in_place = has_checkpoint and absolute(config.model) == absolute(earlier.path)
    if earlier.record.get("model_fingerprint", fingerprint) != fingerprint and not is_in_place:
        was = earlier.record["config"]["model"]
        raise conflict(earlier, f"the weights of the model {config.model} are not those that it began with, from {was}")


def _new_folder(job: Job) -> RunFolder:
    path = job.config.output or fresh_folder(job.config.model)
    check_output(path, job.config.overwrite)  # again: another run may have come and gone while the data was read
    path.mkdir(parents=True, exist_ok=True)
    job.resources.enter_context(locked(path))
    return RunFolder.fresh(path)


def _open(folder: RunFolder, facts: dict[str, Any], done: int, is_resumed: bool) -> None:
    if is_resumed:
        record = folder.record
        facts["config"] |= {name: record["config"].get(name) for name in ("epochs", "global_batch_size")}
        facts |= {name: record[name] for name in ("id", "plan_file", "fp8_layers") if name in record}
        facts["resumed_at"] = [*record.get("resumed_at", ()), done]
    folder.note(**facts)
    folder.cut_metrics(done)


@contextlib.contextmanager
def _noting_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):  # a full disk must not hide the first error
            if folder.record.get("status") == "running":
                folder.note(status="interrupted" if isinstance(error, Stopped | KeyboardInterrupt) else "failed")
        if isinstance(error, Stopped):
            command = shlex.join(["fp8", "train", "--resume", "-o", str(folder.path)])
            raise Stopped(error.signal_number, f"{error} To go on: {command}") from None
        raise


def _announce(folder: RunFolder, job: Job, stepper: Stepper) -> None:
    record, config = folder.record, job.config
    what = config.task + (f", LoRA rank {config.lora}" if config.lora else "")
    log.info(
        "Training (%s) on %s in %s: %s tokens of %s in %s rows of up to %d, %d steps, into %s.",
        *(what, record["device"], record["dtype"], f"{record['data']['tokens']:,}", ", ".join(job.corpus.layouts)),
        *(f"{record['data']['rows']:,}", config.seq_len, record["config"]["steps"], folder.path),
    )
    if stepper.steps_taken:
        log.info("Resuming after step %d.", stepper.steps_taken)
    elif "resumed_at" in record:
        log.info("The run had no checkpoint yet, so it starts again at step 1.")
    # A new checkpoint is written before the oldest is removed.
    to_come = max(config.keep_checkpoints + 1 - len(folder.checkpoints.steps()), 1)
    needed, free = to_come * checkpoint.checkpoint_bytes(stepper), shutil.disk_usage(folder.path).free
    if needed > free:
        log.warning("Checkpoints may need %.1f GB, and %s has %.1f GB free.", needed / 1e9, folder.path, free / 1e9)
