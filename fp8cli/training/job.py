"""Prepares everything of a run that needs no weights: the task, the plan and the data. `--dry-run` stops here."""

import contextlib
import datetime
import functools
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8cli.attention.support import depends_on_longest_row
from fp8cli.data.cache import TokenCache, cache_folder
from fp8cli.data.corpus import DATA_FORMAT, Corpus
from fp8cli.data.examples import Sample
from fp8cli.data.labels import Classes, label_of_array
from fp8cli.data.layouts.forms import read_columns
from fp8cli.data.rows import RowOrder, Rows
from fp8cli.distributed.sharded import require_shardable
from fp8cli.errors import require_extra
from fp8cli.kernels.layouts import padded
from fp8cli.planner.planner import PlanRequest
from fp8cli.plans.plan import Plan
from fp8cli.training.adapters.loading import require_fitting
from fp8cli.training.adapters.settings import lora_settings
from fp8cli.training.batching.batches import Batcher, Collator
from fp8cli.training.batching.masking import Masker
from fp8cli.training.config import TrainConfig
from fp8cli.training.corpora import find_sources, read_corpora
from fp8cli.training.evaluation.prompts import Prompt, read_prompts
from fp8cli.training.model_spec import ModelSpec
from fp8cli.training.step.planning import is_compiled, plan_for_training, sequence_length, warn_of_slow_adapters
from fp8cli.training.task import choose_task

log = logging.getLogger(__name__)

# A compiled model's unpacked batches are padded to one of these fractions of the longest sample.
_WIDTH_DIVISORS = (8, 4, 2, 1)


class Earlier(NamedTuple):
    """What a resumed run has settled, beyond its options."""

    data_format: int = DATA_FORMAT
    lora_settings: Mapping[str, Any] | None = None
    base: str | None = None  # the run's own folder, if it is extended from the model there


@dataclass(frozen=True)
class Job:
    """A run that is planned, and whose data is read and tokenized."""

    config: TrainConfig  # Its task, seq_len and compile are resolved.
    started: datetime.datetime
    request: PlanRequest
    plan: Plan
    model: ModelSpec
    data_format: int
    corpus: Corpus
    held_out: Corpus | None
    prompts: Sequence[Prompt]
    finish: Callable[[Sample, Sequence[int]], Sample]  # See `Batcher.finish`.
    cache: TokenCache
    resources: contextlib.ExitStack

    def batcher(self, corpus: Corpus, can_pack: bool) -> Batcher:
        """Return a batcher for one process, whose batches are as large as their rows make them."""
        config = self.config
        rows = Rows(corpus, self.cache, config.seq_len if can_pack else None)
        collate = Collator(config.task, rows.is_packed, config.batch_size, (), self.model.tokenizer.pad_token_id or 0)
        order = RowOrder(rows, None if can_pack or self.data_format == 1 else config.rows_per_step)
        return Batcher(
            rows, config.batch_size, replace(collate, longest_labels=corpus.longest_labels), self.finish, order
        )

    def training_batcher(self, can_pack: bool, is_compiled: bool) -> Batcher:
        """Return the training data's batcher. For a compiled model, its batches have one shape or a few."""
        batcher, seq_len = self.batcher(self.corpus, can_pack), self.config.seq_len
        assert seq_len and isinstance(batcher.collate, Collator)
        # Padding every row to the longest sample would give all of them its rotary frequencies.
        if not can_pack and depends_on_longest_row(self.model.meta_model, seq_len):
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
    earlier: Earlier | None = None,
) -> Job:
    """Build the job, with the quickest checks first. The token store's files stay open as long as `resources`."""
    earlier = earlier or Earlier()
    read_columns(config.column)
    for tracker in config.tracker:
        require_extra(tracker, tracker, f"--tracker {tracker}")
    if config.lora:
        require_extra("peft", "lora", "--lora")
    sources, settings = find_sources(config), earlier.lora_settings
    settings = lora_settings(config.model, config.lora_config) if settings is None else settings
    if settings.get("use_dora"):  # DoRA reads the gathered weights itself.
        config = replace(config, float8_all_gather=False)
    model = ModelSpec(config, lambda meta: choose_task(meta, config, sources.training[0]), settings, earlier.base)
    task, seq_len = model.task, sequence_length(model.meta_model, config)
    model.read_tokenizer()
    plan = _plan(model, request, config) if task == "causal" else None
    if task != "causal" and not config.seq_len:
        seq_len = int(min(seq_len, model.tokenizer.model_max_length))
    finish: Callable[[Sample, Sequence[int]], Sample]
    finish = Masker(model.tokenizer, model.vocabulary) if task == "mlm" else _unchanged
    resolved = replace(config, task=task, seq_len=seq_len, compile=is_compiled(config, request.target))  # type: ignore[arg-type]

    cache = TokenCache(resources, cache_folder() if token_limit == math.inf else None, _scratch_folder(config.output))
    corpus, held_out, classes = read_corpora(resolved, sources, model, started, cache, earlier.data_format, token_limit)
    model.stop_tokens = corpus.report.stop_tokens
    if classes:
        if model.own_classes and not classes.are_the_models:
            own = ", ".join(model.own_classes[:5])
            log.warning("The labels are not among the model's classes (%s), so they replace them.", own)
        model.set_classes(classes.names)
        finish = functools.partial(_with_models_class, classes)
    # Rows that are not packed are only as wide as the data makes them.
    plan = plan or _plan(model, request, config, corpus.longest)
    if plan.prediction.footprint.parallel_config.is_sharded:
        require_shardable(model.meta_model)
    prompts = _prompts(resolved, model, corpus, started)
    return Job(
        resolved,
        started,
        request,
        plan,
        model,
        earlier.data_format,
        corpus,
        held_out,
        prompts,
        finish,
        cache,
        resources,
    )


def _plan(model: ModelSpec, request: PlanRequest, config: TrainConfig, width: int | None = None) -> Plan:
    if model.adapter:
        require_fitting(model.adapter, model.adapted, model.meta_model)
    if request.saved and "vocab_size" in model.config_changes:
        request = replace(request, saved=request.saved.for_any_vocabulary())
    plan = plan_for_training(model.meta_model, request, config, width, model.adapted)
    warn_of_slow_adapters(model.meta_model, request, config, width, model.adapted)
    return plan


def _prompts(config: TrainConfig, model: ModelSpec, corpus: Corpus, now: datetime.datetime) -> list[Prompt]:
    """A prompt goes through the chat template if the data did."""
    if not config.sample_prompts:
        return []
    assert config.seq_len
    is_templated = config.layout == "chat" or any(x.startswith(("chat", "alpaca")) for x in corpus.report.layouts)
    as_chats = is_templated and bool(model.tokenizer.chat_template)
    return read_prompts(config.sample_prompts, model.tokenizer, config.task, as_chats, now, config.seq_len)


def _scratch_folder(output: Path | None) -> Path | None:
    """Return a folder on the run's own disk for uncached tokens. The system's may be small, or held in memory."""
    path = (output or Path("runs")).absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.is_dir())
    return nearest if os.access(nearest, os.W_OK) else None


def _unchanged(sample: Sample, _seed: Sequence[int]) -> Sample:
    return sample


def _with_models_class(classes: Classes, sample: Sample, _seed: Sequence[int]) -> Sample:
    assert sample.labels is not None
    return sample._replace(labels=np.array([classes.outputs[label_of_array(sample.labels)]]))
