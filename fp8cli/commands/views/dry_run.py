"""Prints a dry run: the plan, the data, and each source's first record as the model will see it."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fp8cli.commands.output import show
from fp8cli.commands.views.plan import show_plan
from fp8cli.data.corpus import Corpus
from fp8cli.data.examples import Sample
from fp8cli.data.store import SampleStore
from fp8cli.errors import Fp8Error
from fp8cli.hf.weights.reader import Weights
from fp8cli.kernels.loss.cross_entropy import IGNORED
from fp8cli.training.batching.packing import Packing
from fp8cli.training.batching.weightless import will_pack
from fp8cli.training.checkpoint.folder import Checkpoint
from fp8cli.training.job import Job
from fp8cli.training.new_tokens import tokens_to_train

_LONGEST_PART = 1200  # characters
_MOST_SAMPLES = 8  # of one record


def show_job(job: Job, record: Mapping[str, Any], latest: Checkpoint | None) -> None:
    """Print the plan, the data and some samples. A run that is to be resumed has a `record`, and maybe a checkpoint."""
    config = job.config
    show_plan(config.model, job.plan)
    classes = f", {len(job.model.classes)} classes: {', '.join(job.model.classes[:10])}" if job.model.classes else ""
    show(f"Task      {config.task}{classes}{', ...' if job.model.classes[10:] else ''}")
    _show_corpus("Data", job.corpus)
    if job.held_out:
        _show_corpus("Held out", job.held_out)
    _show_tokens(job, record)
    _show_steps(job, record, latest)
    for part in job.corpus.parts:
        _show_first_record(job, part.store)


def _show_corpus(heading: str, corpus: Corpus) -> None:
    counts = "{records:,} records, {dropped:,} dropped, {truncated:,} truncated; {samples:,} samples, {tokens:,} tokens"
    all_tokens = corpus.facts()["tokens"]
    for part in corpus.parts:
        source, files = part.source, len(part.source.files)
        show(f"{heading:<10}{source.name}{f' ({files:,} files)' * (files > 1)}: {', '.join(part.report.layouts)}")
        share = f" at weight {part.weight:g}, {part.facts['tokens'] / all_tokens:.0%} of all"
        show(f"{'':<10}{counts.format(**part.facts)}{share * (len(corpus.parts) > 1 or part.weight != 1)}")


def _show_tokens(job: Job, record: Mapping[str, Any]) -> None:
    """Print the tokens that end answers, and those whose rows LoRA trains."""
    if added := job.model.added_tokens:
        show(f"Added     {job.model.token_names(added)}; the model embeds {job.model.vocabulary:,} tokens")
    if stop_tokens := job.corpus.report.stop_tokens:
        gain = f"; the saved generation config gains {job.model.token_names(job.model.new_stop_tokens)}"
        show(f"Stops on  {job.model.token_names(stop_tokens)}{gain * bool(job.model.new_stop_tokens)}")
    if not job.config.lora or not (job.corpus.report.special_tokens or job.model.added_tokens):
        return
    weights = None
    if Path(job.model.base).is_dir():  # A dry run downloads no weights, and needs none.
        with contextlib.suppress(Fp8Error):
            weights = job.model.edited(Weights.of_model(job.model.base, job.model.config))
    if tokens := record.get("trained_tokens", ()) if record else tokens_to_train(job, weights):
        show(f"New       {job.model.token_names(tokens)}: their rows of the embedding and the head train too")
    elif not weights and not record:
        show("New       any special token that the weights show to be untrained gets its rows trained too")


def _show_steps(job: Job, record: Mapping[str, Any], latest: Checkpoint | None) -> None:
    config = job.config
    assert config.seq_len
    if latest:
        packs: bool | None = Packing(record["packing"]) is not Packing.NONE
    else:
        packs = config.task == "causal" and will_pack(job.model.meta_model, config.seq_len)
    batcher = job.batcher(job.corpus, can_pack=packs is not False)
    rows = f"{len(batcher.rows):,} rows of up to {config.seq_len} tokens"
    if packs is None:
        rows += f" if the model can pack samples, and else {job.steps(job.batcher(job.corpus, False)):,} steps"
    elif packs or job.data_format > 1:
        rows += ", packed" if packs else ", one sample each, grouped by length"
    done = f"; {latest.state['step']:,} are done" if latest else ""
    each = "one row" if config.rows_per_step == 1 else f"{config.rows_per_step} rows"
    show(f"Steps     {job.steps(batcher):,}, of {each} each, from {rows}{done}")


def _show_first_record(job: Job, store: SampleStore) -> None:
    first, *others = map(store.__getitem__, range(min(store.count, _MOST_SAMPLES)))
    show()
    show(f"The first sample ({first.location}). The model learns the parts marked 'loss':", "bold")
    _show_sample(job, first)
    # A chat may be several samples. So may a long text, whose first is enough.
    for sample in itertools.takewhile(lambda x: x.location == first.location and x.labels is not None, others):
        show(f"The next sample ({sample.location}):", "bold")
        _show_sample(job, sample)


def _show_sample(job: Job, stored: Sample) -> None:
    sample, task = job.finish(stored, (job.config.seed, 0, 0)), job.config.task
    tokens = sample.tokens.tolist()
    labels = tokens if sample.labels is None else sample.labels.tolist()

    def decoded(ids: Sequence[int]) -> str:
        return str(job.model.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    if task != "causal":
        _show_part(decoded(tokens), has_loss=False)
        if task == "mlm":
            _show_part(", ".join(decoded([label]) for label in labels if label != IGNORED), has_loss=True)
        else:
            _show_part(decoded(labels) if task == "seq2seq" else job.model.classes[labels[0]], has_loss=True)
        return
    marks = [sample.labels is None or (index > 0 and label != IGNORED) for index, label in enumerate(labels)]
    for has_loss, run in itertools.groupby(zip(tokens, marks, strict=True), key=lambda pair: pair[1]):
        _show_part(decoded([token for token, _ in run]), has_loss)


def _show_part(text: str, has_loss: bool) -> None:
    """Print a span of a sample. Line breaks are written as \\n, since their side of the loss mask matters."""
    if len(text) > _LONGEST_PART:
        half = _LONGEST_PART // 2
        text = f"{text[:half]} [{len(text) - 2 * half:,} characters not shown] {text[-half:]}"
    for line in filter(None, text.replace("\n", "\\n\n").split("\n")):
        show(f"{'loss' if has_loss else '':>6} | {line}", "green" if has_loss else "dim")
