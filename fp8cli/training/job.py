"""Prepares everything of a run that needs no weights: the task, the plan and the data. `--dry-run` stops here."""

import contextlib
import datetime
import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from fp8cli.data.corpus import Corpus, read_corpus
from fp8cli.data.examples import Classes, Sample
from fp8cli.data.layouts import LayoutDetector, read_columns
from fp8cli.data.readers.text_files import read_document
from fp8cli.data.rows import Row, Rows
from fp8cli.data.sources import DataSource
from fp8cli.data.store import SampleStore
from fp8cli.data.tokenizing import Encoder
from fp8cli.distributed.sharded import require_shardable
from fp8cli.errors import Fp8Error, require_extra
from fp8cli.hf.configs import load_config
from fp8cli.hf.loading import build_model, load_tokenizer
from fp8cli.hf.quantization import refuse_quantized
from fp8cli.hf.tasks import AUTO_CLASSES, name_classes, own_task
from fp8cli.kernels.layouts import padded
from fp8cli.planner.planner import PlanRequest
from fp8cli.plans.plan import Plan
from fp8cli.training.batching.batches import Batch, Batcher, make_batch, make_padded_batch
from fp8cli.training.batching.masking import Masker
from fp8cli.training.config import TrainConfig
from fp8cli.training.step.planning import is_compiled, plan_for_training, sequence_length
from fp8cli.training.task import choose_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A run that is planned, and whose data is read and tokenized."""

    config: TrainConfig  # Its task, seq_len and compile are resolved.
    started: datetime.datetime
    request: PlanRequest
    plan: Plan
    model_config: PreTrainedConfig
    auto_class: str | None  # This is set if the head may differ from the checkpoint's.
    meta_model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    is_pad_token_new: bool  # A classifier needs one, and takes the end token if the tokenizer has none.
    corpus: Corpus
    held_out: Corpus | None
    classes: Sequence[str]
    finish: Callable[[Sample, Sequence[int]], Sample]  # See `Batcher.finish`.
    resources: contextlib.ExitStack

    def batcher(self, corpus: Corpus, can_pack: bool, fixed_shape: bool, rank: int = 0, ranks: int = 1) -> Batcher:
        """Return the corpus's batcher. `fixed_shape` pads all batches alike, so that one compiled graph serves them."""
        config, store = self.config, corpus.store
        assert config.seq_len
        rows = self.resources.enter_context(contextlib.closing(Rows(store, config.seq_len if can_pack else None)))
        width = config.seq_len if can_pack else min(padded(store.longest), config.seq_len)
        collate: Callable[[Sequence[Row]], Batch]
        if config.task == "causal":
            shape = (config.batch_size, width) if fixed_shape else None
            collate = functools.partial(make_batch, packed=rows.is_packed, shape=shape)
        else:
            labels = {"mlm": width, "classification": 1}.get(config.task, store.longest_labels)
            sizes = (config.batch_size, width, labels) if fixed_shape else None
            collate = functools.partial(make_padded_batch, pad_token=self.tokenizer.pad_token_id or 0, shape=sizes)
        return Batcher(rows, config.batch_size, collate, self.finish, rank, ranks)

    def steps(self, batcher: Batcher) -> int:
        config = self.config
        return config.steps or math.ceil((config.epochs or 1) * batcher.steps_per_epoch(config.all_micro_batches))


def prepare(
    config: TrainConfig,
    request: PlanRequest,
    started: datetime.datetime,
    resources: contextlib.ExitStack,
    token_limit: float = math.inf,
) -> Job:
    """Build the job, with the quickest checks first. The token store's files stay open as long as `resources`."""
    read_columns(config.column)
    for tracker in config.tracker:
        require_extra(tracker, tracker, f"--tracker {tracker}")
    if config.lora:
        require_extra("peft", "lora", "--lora")
    trusted = config.trust_remote_code
    held_out_source = DataSource(config.eval_data, is_held_out=True) if config.eval_data else None
    source = DataSource(config.data, held_out_source)
    model_config = load_config(config.model, trusted)
    refuse_quantized(config.model, model_config)

    meta_model = build_model(model_config, "meta", torch.bfloat16, trusted)
    task, head_task = choose_task(meta_model, config, source), own_task(meta_model)
    auto_class = AUTO_CLASSES[task] if task != head_task or task == "classification" else None
    if task != head_task:
        meta_model = build_model(model_config, "meta", torch.bfloat16, trusted, auto_class)
    seq_len = sequence_length(meta_model, config)
    plan = plan_for_training(meta_model, request, config) if task == "causal" else None
    tokenizer = _tokenizer(config)
    own_pad_token = tokenizer.pad_token
    if task != "causal" and not config.seq_len:
        seq_len = int(min(seq_len, tokenizer.model_max_length))
    vocabulary = getattr(meta_model.get_input_embeddings(), "num_embeddings", math.inf)
    encoder = Encoder(task, tokenizer, seq_len, started)
    finish: Callable[[Sample, Sequence[int]], Sample] = Masker(tokenizer, vocabulary) if task == "mlm" else _unchanged

    def read(source: DataSource) -> Corpus:
        layouts = LayoutDetector(task, config.layout, config.column, has_template=bool(tokenizer.chat_template))
        store = resources.enter_context(contextlib.closing(SampleStore(_scratch_folder(config.output))))
        return read_corpus(source, layouts, encoder, store, vocabulary, token_limit)

    corpus = read(source)
    if task == "classification":
        _set_classes(encoder.classes, source.name, model_config, tokenizer, is_classifier=head_task == task)
        meta_model = build_model(model_config, "meta", torch.bfloat16, trusted, auto_class)
        finish = functools.partial(_with_models_class, encoder.classes)
    held_out = read(held_out_source) if held_out_source else None
    # Rows that are not packed are only as wide as the data makes them.
    plan = plan or plan_for_training(meta_model, request, config, corpus.store.longest)
    if plan.prediction.footprint.parallel_config.is_sharded:
        require_shardable(meta_model)
    resolved: dict[str, Any] = {"task": task, "seq_len": seq_len, "compile": is_compiled(config, request.target)}
    return Job(
        config=replace(config, **resolved),
        started=started,
        request=request,
        plan=plan,
        model_config=model_config,
        auto_class=auto_class,
        meta_model=meta_model,
        tokenizer=tokenizer,
        is_pad_token_new=tokenizer.pad_token != own_pad_token,
        corpus=corpus,
        held_out=held_out,
        classes=encoder.classes.names,
        finish=finish,
        resources=resources,
    )


def _tokenizer(config: TrainConfig) -> PreTrainedTokenizerBase:
    tokenizer = load_tokenizer(config.model, config.trust_remote_code)
    if config.chat_template:
        tokenizer.chat_template = read_document(config.chat_template)
    return tokenizer


def _scratch_folder(output: Path | None) -> Path | None:
    """Return a folder for the token store on the run's own disk. The system's may be small, or held in memory."""
    path = (output or Path("runs")).absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.is_dir())
    return nearest if os.access(nearest, os.W_OK) else None


def _set_classes(
    classes: Classes, source: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, is_classifier: bool
) -> None:
    own = [str(name) for _, name in sorted((config.id2label or {}).items())] if is_classifier else []
    classes.settle(source, own)
    if own and not classes.are_the_models:
        log.warning("The labels are not among the model's classes (%s), so they replace them.", ", ".join(own[:5]))
    if tokenizer.pad_token_id is None:
        if tokenizer.eos_token is None:
            raise Fp8Error("This tokenizer has no padding token, which a classifier needs. Add one to it.")
        tokenizer.pad_token = tokenizer.eos_token
    name_classes(config, classes.names, tokenizer.pad_token_id)


def _unchanged(sample: Sample, _seed: Sequence[int]) -> Sample:
    return sample


def _with_models_class(classes: Classes, sample: Sample, _seed: Sequence[int]) -> Sample:
    assert sample.labels is not None
    return sample._replace(labels=np.array([classes.outputs[sample.labels[0]]]))
