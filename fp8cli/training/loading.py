"""Loads the weights that a run starts from, and makes the output that will save them."""

import contextlib
import logging
from pathlib import Path

import torch

from fp8cli.compat.sharded_loading import loading_shard
from fp8cli.distributed.ranks import Ranks
from fp8cli.hf.adapter import Adapter
from fp8cli.hf.loading import load_with_head
from fp8cli.hf.weights.reader import Weights
from fp8cli.training.adapters.loading import load_adapter, needs_whole_weights
from fp8cli.training.checkpoint.folder import Checkpoint
from fp8cli.training.job import Job
from fp8cli.training.new_tokens import tokens_to_train
from fp8cli.training.output.result import AdapterOutput, Loaded, ModelOutput, Output
from fp8cli.training.output.run_folder import RunFolder
from fp8cli.training.step.planning import training_dtype

log = logging.getLogger(__name__)


def starting_adapter(job: Job, result: Path | None) -> Adapter | None:
    """Return the adapter to go on from: the run's own `result` if it is given, or else MODEL if that is one."""
    return Adapter(result) if result and job.config.lora else job.model.adapter


def load_base(job: Job, adapter: Adapter | None, ranks: Ranks) -> Loaded:
    """Each rank of a sharded model loads only its shard, unless the adapters are made from whole matrices."""
    spec, target, parallel = job.model, job.request.target, job.plan.prediction.footprint.parallel_config
    dtype, device = training_dtype(target), torch.device("cpu") if parallel.cpu_offload else target.device
    is_whole = spec.lora_settings.get("use_dora") or (adapter and needs_whole_weights(adapter))
    shard = loading_shard(ranks.rank % parallel.shards, parallel.shards, dtype, device)
    edited = spec.edited(Weights.of_model(spec.base, spec.config)) if spec.edits_weights else None
    with shard if parallel.is_sharded and not is_whole else contextlib.nullcontext():
        model, new = load_with_head(
            spec.base, spec.config, dtype, job.config.trust_remote_code, spec.auto_class, edited
        )
    if new and not adapter:
        log.info("%d tensors of the head start from random values, such as %s.", len(new), new[0])
    return Loaded(model, new, Weights.of_model(spec.base, spec.config))


def new_tokens_of(job: Job, stored: Weights, earlier: RunFolder | None, ranks: Ranks) -> list[int]:
    """Return the tokens whose rows are trained beside the adapters. A resumed run keeps those that it began with."""
    if earlier:
        return list(earlier.record.get("trained_tokens", ()))
    return ranks.broadcast(tokens_to_train(job, job.model.edited(stored)) if ranks.is_main else [])


def make_output(
    job: Job, loaded: Loaded, new_tokens: list[int], adapter: Adapter | None, latest: Checkpoint | None, ranks: Ranks
) -> Output:
    """Make the run's output, and leave trainable only what it saves. Under LoRA, the model gets its adapters here."""
    if not job.config.lora:
        whole = ModelOutput(job.model, job.plan, loaded, ranks.is_main)
        # A resumed run trains the same parameters.
        whole.writer.freeze_unsaved(but=latest.state["optimizer_steps"] if latest else ())
        return whole
    output = AdapterOutput(job.model, job.plan, loaded, new_tokens, ranks.is_main)
    if adapter:
        if ranks.is_main:
            adapter.require_base(job.model.base, output.base_checksums)
        load_adapter(adapter, output.peft_model)
    return output
