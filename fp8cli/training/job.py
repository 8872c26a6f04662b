"""Prepares everything of a run that needs no weights: the task, the plan and the data. `--dry-run` stops here."""

import contextlib
import datetime
import functools
import logging
import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from fp8cli.attention.support import depends_on_longest_row
from fp8cli.data.cache import TokenCache, cache_folder
from fp8cli.data.chat.templates import template_texts
from fp8cli.data.corpus import DATA_FORMAT, Corpus
from fp8cli.data.examples import Sample
from fp8cli.data.labels import Classes, label_of_array
from fp8cli.data.layouts.forms import read_columns
from fp8cli.data.rows import RowOrder, Rows
from fp8cli.distributed.sharded import require_shardable
from fp8cli.errors import Fp8Error, require_extra
from fp8cli.hf.configs import load_config
from fp8cli.hf.generation import stop_tokens_of
from fp8cli.hf.loading import build_model, load_tokenizer
from fp8cli.hf.quantization import refuse_quantized
from fp8cli.hf.tasks import AUTO_CLASSES, name_classes, own_task
from fp8cli.kernels.layouts import padded
from fp8cli.planner.planner import PlanRequest
from fp8cli.plans.plan import Plan
from fp8cli.training.batching.batches import Batcher, Collator
from fp8cli.training.batching.masking import Masker
from fp8cli.training.chat_template import replace_chat_template
from fp8cli.training.config import TrainConfig
from fp8cli.training.corpora import ModelTokens, find_sources, read_corpora
from fp8cli.training.step.planning import is_compiled, plan_for_training, sequence_length
from fp8cli.training.task import choose_task

log = logging.getLogger(__name__)

# A compiled model's unpacked batches are padded to one of these fractions of the longest sample.
_WIDTH_DIVISORS = (8, 4, 2, 1)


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
    own_template: str  # the model's chat template, before --chat-template replaced it
    model_stop_tokens: Sequence[int]  # those of the model's generation config
    data_format: int
    corpus: Corpus
    held_out: Corpus | None
    classes: Sequence[str]
    finish: Callable[[Sample, Sequence[int]], Sample]  # See `Batcher.finish`.
    cache: TokenCache
    resources: contextlib.ExitStack

    @property
    def new_stop_tokens(self) -> list[int]:
        """The tokens that end a learnt answer, and that the model's generation config does not yet stop on."""
        return sorted(self.corpus.report.stop_tokens - set(self.model_stop_tokens))

    def token_names(self, tokens: Collection[int]) -> str:
        return ", ".join(self.tokenizer.convert_ids_to_tokens(sorted(tokens)))

    def batcher(self, corpus: Corpus, can_pack: bool) -> Batcher:
        """Return a batcher for one process, whose batches are as large as their rows make them."""
        config = self.config
        rows = Rows(corpus, self.cache, config.seq_len if can_pack else None)
        collate = Collator(config.task, rows.is_packed, config.batch_size, (), self.tokenizer.pad_token_id or 0)
        order = RowOrder(rows, None if can_pack or self.data_format == 1 else config.rows_per_step)
        return Batcher(
            rows, config.batch_size, replace(collate, longest_labels=corpus.longest_labels), self.finish, order
        )

    def training_batcher(self, can_pack: bool, is_compiled: bool) -> Batcher:
        """Return the training data's batcher. For a compiled model, its batches have one shape or a few."""
        batcher, seq_len = self.batcher(self.corpus, can_pack), self.config.seq_len
        assert seq_len and isinstance(batcher.collate, Collator)
        # Padding every row to the longest sample would give all of them its rotary frequencies.
        if not can_pack and depends_on_longest_row(self.meta_model, seq_len):
            return batcher
        width = seq_len if can_pack else min(padded(self.corpus.longest), seq_len)
        widest = replace(batcher.collate, widths=[width])
        if can_pack or self.data_format == 1 or (is_compiled and self.plan.prediction.uses_cuda_graph):
            return replace(batcher, collate=widest) if is_compiled else batcher
        widths = [min(padded(-(-width // divisor)), width) for divisor in _WIDTH_DIVISORS] if is_compiled else []
        first = widest if self.request.target.gpu else None
        return replace(batcher, collate=replace(widest, widths=widths), collate_first=first)

    def steps(self, batcher: Batcher) -> int:
        config = self.config
        return config.steps or math.ceil((config.epochs or 1) * batcher.steps_per_epoch(config.all_micro_batches))


def prepare(
    config: TrainConfig,
    request: PlanRequest,
    started: datetime.datetime,
    resources: contextlib.ExitStack,
    token_limit: float = math.inf,
    data_format: int = DATA_FORMAT,
) -> Job:
    """Build the job, with the quickest checks first. The token store's files stay open as long as `resources`."""
    read_columns(config.column)
    for tracker in config.tracker:
        require_extra(tracker, tracker, f"--tracker {tracker}")
    if config.lora:
        require_extra("peft", "lora", "--lora")
    trusted = config.trust_remote_code
    sources = find_sources(config)
    model_config = load_config(config.model, trusted)
    refuse_quantized(config.model, model_config)

    meta_model = build_model(model_config, "meta", torch.bfloat16, trusted)
    task, head_task = choose_task(meta_model, config, sources.training[0]), own_task(meta_model)
    auto_class = AUTO_CLASSES[task] if task != head_task or task == "classification" else None
    if task != head_task:
        meta_model = build_model(model_config, "meta", torch.bfloat16, trusted, auto_class)
    seq_len = sequence_length(meta_model, config)
    plan = plan_for_training(meta_model, request, config) if task == "causal" else None
    tokenizer = load_tokenizer(config.model, trusted)
    own_pad_token, own_template = tokenizer.pad_token, "".join(template_texts(tokenizer))
    if config.chat_template:
        replace_chat_template(tokenizer, config.chat_template, trusted)
    if task != "causal" and not config.seq_len:
        seq_len = int(min(seq_len, tokenizer.model_max_length))
    vocabulary = getattr(meta_model.get_input_embeddings(), "num_embeddings", math.inf)
    finish: Callable[[Sample, Sequence[int]], Sample] = Masker(tokenizer, vocabulary) if task == "mlm" else _unchanged
    resolved: dict[str, Any] = {"task": task, "seq_len": seq_len, "compile": is_compiled(config, request.target)}

    labels = sorted((model_config.id2label or {}).items()) if head_task == "classification" else []
    stop_tokens = stop_tokens_of(config.model, model_config) if task == "causal" else []
    model = ModelTokens(tokenizer, vocabulary, stop_tokens, [str(name) for _, name in labels])
    cache = TokenCache(resources, cache_folder() if token_limit == math.inf else None, _scratch_folder(config.output))
    corpus, held_out, classes = read_corpora(
        replace(config, **resolved), sources, model, started, cache, data_format, token_limit
    )
    if classes:
        _set_classes(classes, model, model_config)
        meta_model = build_model(model_config, "meta", torch.bfloat16, trusted, auto_class)
        finish = functools.partial(_with_models_class, classes)
    # Rows that are not packed are only as wide as the data makes them.
    plan = plan or plan_for_training(meta_model, request, config, corpus.longest)
    if plan.prediction.footprint.parallel_config.is_sharded:
        require_shardable(meta_model)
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
        own_template=own_template,
        model_stop_tokens=stop_tokens,
        data_format=data_format,
        corpus=corpus,
        held_out=held_out,
        classes=classes.names if classes else (),
        finish=finish,
        cache=cache,
        resources=resources,
    )


def _scratch_folder(output: Path | None) -> Path | None:
    """Return a folder on the run's own disk for uncached tokens. The system's may be small, or held in memory."""
    path = (output or Path("runs")).absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.is_dir())
    return nearest if os.access(nearest, os.W_OK) else None


def _set_classes(classes: Classes, model: ModelTokens, config: PreTrainedConfig) -> None:
    tokenizer, own = model.tokenizer, model.classes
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
    return sample._replace(labels=np.array([classes.outputs[label_of_array(sample.labels)]]))
