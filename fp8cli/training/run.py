"""A whole run of `fp8 train`: from settings to a finished folder."""

import contextlib
import logging
import math
import platform
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from fp8cli import __version__
from fp8cli.checkpoints.loading import (
    build_model,
    load_config,
    load_model,
    load_processor,
    load_tokenizer,
    refuse_quantized,
)
from fp8cli.errors import Fp8Error
from fp8cli.float8.convert import revert
from fp8cli.planning.options import WORKLOAD
from fp8cli.planning.plan import Plan
from fp8cli.planning.planner import settle
from fp8cli.settings import to_plain
from fp8cli.training.batches import Batcher, pack
from fp8cli.training.causal import require_causal
from fp8cli.training.config import TrainConfig
from fp8cli.training.data import Sample, read_texts, tokenize
from fp8cli.training.packing import Packing
from fp8cli.training.run_folder import RunFolder, check_output
from fp8cli.training.step import Stepper, StepResult, plan_for_training, sequence_length, training_dtype

log = logging.getLogger(__name__)

# Given the number of steps, it yields what to call with each step's metrics.
Progress = Callable[[int], contextlib.AbstractContextManager[Callable[[dict[str, float]], None]]]


def train(config: TrainConfig, planning: Mapping[str, Any], progress: Progress) -> RunFolder:
    # Whatever can fail without the weights comes before they are downloaded.
    check_output(config.output, config.overwrite)
    request = settle(planning, "train", config.model)
    target, trusted = request.target, config.trust_remote_code
    texts = {path: read_texts(path) for path in (config.data, config.eval_data) if path}
    model_config = load_config(config.model, trusted)
    refuse_quantized(config.model, model_config)
    outline = build_model(model_config, "meta", torch.bfloat16, trusted)
    require_causal(outline)
    plan, seq_len = plan_for_training(outline, request, config), sequence_length(outline, config)
    tokenizer = load_tokenizer(config.model, trusted)
    samples = {path: tokenize(path, texts.pop(path), tokenizer, seq_len) for path in list(texts)}
    _require_known_tokens(outline, samples)

    model = load_model(config.model, model_config, training_dtype(target), trusted)
    preprocessor = load_processor(config.model, model, trusted) or tokenizer
    stepper = Stepper(model, plan, target, config)
    if stepper.packing is Packing.NONE:
        log.warning("%s cannot keep packed samples apart, so each sample gets a row.", type(model).__name__)
    rows = {
        path: [[sample] for sample in found] if stepper.packing is Packing.NONE else pack(found, seq_len)
        for path, found in samples.items()
    }
    batcher = Batcher(rows[config.data], config.batch_size, fixed_width=seq_len if stepper.compiled else None)
    held_out = Batcher(rows[config.eval_data], config.batch_size) if config.eval_data else None
    steps = config.steps or math.ceil((config.epochs or 1) * batcher.steps_per_epoch(config.micro_batches))

    folder = RunFolder(config.output, config.model)
    resolved = {"seq_len": seq_len, "steps": steps, "grad_accum": config.micro_batches, "compile": stepper.compiled}
    options = {name: value for name, value in to_plain(plan.options).items() if name not in WORKLOAD}
    folder.note(
        status="running",
        config=to_plain(config) | options | resolved | {"output": str(folder.path)},
        versions=versions(),
        device=target.gpu.name if target.gpu else "cpu",
        dtype=str(model.dtype).removeprefix("torch."),
        arch=plan.arch,
        emulated=plan.emulated,
        recipe=plan.recipe if plan.float8_layers else "bf16",
        world_size=stepper.accelerator.num_processes,
        strategy="single",
        packing=stepper.packing.value,
        fp8_layers=0,
    )
    tokens = sum(len(sample.tokens) for sample in samples[config.data])
    log.info(
        "Training on %s in %s: %s tokens in %s rows of up to %d, %d steps, into %s.",
        *(folder.record["device"], folder.record["dtype"], f"{tokens:,}", f"{len(batcher.rows):,}"),
        *(seq_len, steps, folder.path),
    )
    try:
        _evaluate(stepper, held_out, folder, "initial_eval_loss")
        _run_steps(stepper, batcher, steps, config, folder, progress)
        revert(model)
        _evaluate(stepper, held_out, folder, "eval_loss")
        folder.finish(model, preprocessor, plan)
    except BaseException as error:
        with contextlib.suppress(OSError):  # a full disk must not hide the first error
            folder.note(status="interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        raise
    if held_out and folder.record["eval_loss"] is None:
        raise Fp8Error(f"The model is saved in {folder.path}, but its held-out loss is not finite. Lower --lr.")
    return folder


def versions(*others: str) -> dict[str, str]:
    found = {"fp8cli": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("triton", "transformers", "accelerate", *others):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _run_steps(
    stepper: Stepper, batcher: Batcher, steps: int, config: TrainConfig, folder: RunFolder, progress: Progress
) -> None:
    torch.manual_seed(config.seed)
    if stepper.compiled:
        log.info("The first step compiles the model's blocks, which takes a while.")

    def results() -> Iterator[StepResult]:
        for step, batches in zip(range(1, steps + 1), batcher.steps(config.micro_batches, config.seed), strict=False):
            yield from stepper.step(batches, config.lr_at(step, steps))
        yield from stepper.drain()

    with progress(steps) as report:
        for result in results():
            if result.step == 1:
                folder.note(fp8_layers=stepper.float8_layers, fused_loss=stepper.loss.is_fused)
                _announce_proof(stepper.plan, stepper.float8_layers)
            folder.log_step(result._asdict())
            report(result._asdict())


def _announce_proof(plan: Plan, ran: int) -> None:
    if planned := len(plan.float8_layers):
        rest = f"; the other {planned - ran} were not reached" if ran < planned else ""
        how = "emulated float8" if plan.emulated else "float8"
        log.info("Step 1: %d of %d planned layers ran in %s and are in the optimizer%s.", ran, planned, how, rest)


def _evaluate(stepper: Stepper, held_out: Batcher | None, folder: RunFolder, key: str) -> None:
    """Called while the model is unconverted: the loss is that of the weights as anyone will load them."""
    if held_out:
        loss = stepper.evaluate(held_out.batches(range(len(held_out.rows))))
        folder.note(**{key: loss if math.isfinite(loss) else None})


def _require_known_tokens(model: PreTrainedModel, samples: Mapping[Path, list[Sample]]) -> None:
    """On a GPU, an unknown token is a device-side assertion that names nothing."""
    size = getattr(model.get_input_embeddings(), "num_embeddings", math.inf)
    for path, found in samples.items():
        if (largest := max(sample.tokens.max() for sample in found)) >= size:
            raise Fp8Error(
                f"The tokenizer gives the token {largest} in {path}, but the model embeds only {size}. "
                "Use the tokenizer that belongs to this model."
            )
