"""Prints a dry run: the plan, the data, and one sample as the model will see it."""

import itertools
from collections.abc import Sequence

from fp8cli.commands.output import show
from fp8cli.commands.views.plan import show_plan
from fp8cli.data.corpus import Corpus
from fp8cli.kernels.loss.cross_entropy import IGNORED
from fp8cli.training.job import Job

_LONGEST_PART = 1200  # characters


def show_job(job: Job, done: int) -> None:
    """Print the plan, the data and a sample. `done` is the number of steps that a resumed run has taken."""
    config = job.config
    show_plan(config.model, job.plan)
    classes = f", {len(job.classes)} classes: {', '.join(job.classes[:10])}" if job.classes else ""
    show(f"Task      {config.task}{classes}{', ...' if job.classes[10:] else ''}")
    _show_corpus("Data", job.corpus)
    if job.held_out:
        _show_corpus("Held out", job.held_out)
    # Whether a causal model keeps packed samples apart is known only once its weights are loaded.
    batcher = job.batcher(job.corpus, can_pack=config.task == "causal", fixed_shape=False)
    rows = f"{len(batcher.rows):,} rows of up to {config.seq_len} tokens{', if packed' * batcher.rows.is_packed}"
    step = f"{config.rows_per_step} rows each, from {rows}"
    show(f"Steps     {job.steps(batcher):,}, of {step}{f'; {done:,} are done' if done else ''}")
    _show_sample(job)


def _show_corpus(heading: str, corpus: Corpus) -> None:
    files = len(corpus.source.files)
    counts = "{records:,} records, {dropped:,} dropped, {truncated:,} truncated; {samples:,} samples, {tokens:,} tokens"
    show(f"{heading:<10}{corpus.source.name}{f' ({files:,} files)' * (files > 1)}: {', '.join(corpus.layouts)}")
    show(f"{'':<10}{counts.format(**corpus.facts())}")


def _show_sample(job: Job) -> None:
    sample, task = job.finish(job.corpus.store[0], (job.config.seed, 0, 0)), job.config.task
    tokens = sample.tokens.tolist()
    labels = tokens if sample.labels is None else sample.labels.tolist()

    def decoded(ids: Sequence[int]) -> str:
        return str(job.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    show()
    show(f"The first sample ({sample.location}). The model learns the parts marked 'loss':", "bold")
    if task != "causal":
        _show_part(decoded(tokens), has_loss=False)
        if task == "mlm":
            _show_part(", ".join(decoded([label]) for label in labels if label != IGNORED), has_loss=True)
        else:
            _show_part(decoded(labels) if task == "seq2seq" else job.classes[labels[0]], has_loss=True)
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
