"""Reads a run's training and held-out data, in the data format that the run began with."""

import datetime
import logging
from typing import NamedTuple

from fp8cli.data.cache import TokenCache
from fp8cli.data.corpus import Corpus
from fp8cli.data.labels import UNLABELLED, Classes, require_few_labels
from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.loading import CorpusLoader, warn_of_overlap
from fp8cli.data.sources import DataSource
from fp8cli.data.splitting import split_corpus
from fp8cli.data.tokenizing.encoder import Encoder
from fp8cli.data.v1.encoder import V1Encoder
from fp8cli.data.v1.layouts import V1LayoutDetector
from fp8cli.data.v1.loading import V1CorpusLoader
from fp8cli.training.config import TrainConfig
from fp8cli.training.model_spec import ModelSpec

log = logging.getLogger(__name__)


class Sources(NamedTuple):
    training: list[DataSource]
    held_out: list[DataSource]


class Corpora(NamedTuple):
    training: Corpus
    held_out: Corpus | None
    classes: Classes | None


def find_sources(config: TrainConfig) -> Sources:
    held_out = [DataSource(*each, is_held_out=True) for each in config.eval_data or ()]
    return Sources([DataSource(*each, held_out=held_out) for each in config.data], held_out)


def read_corpora(
    config: TrainConfig,
    sources: Sources,
    model: ModelSpec,
    started: datetime.datetime,
    cache: TokenCache,
    data_format: int,
    token_limit: float,
) -> Corpora:
    """Tokenize the sources. The config's task and seq_len must be resolved."""
    assert config.seq_len
    reading = config.task, config.layout, config.column, bool(model.tokenizer.chat_template)
    encoding = config.task, model.tokenizer, config.seq_len, started, model.vocabulary, model.own_stop_tokens
    loader: CorpusLoader | V1CorpusLoader
    if data_format == 1:
        log.info("This run began under an earlier release, and so goes on with the tokens that it made of the data.")
        loader = V1CorpusLoader(V1LayoutDetector(*reading), V1Encoder(*encoding), cache)
    else:
        unlabelled = UNLABELLED - {name.casefold() for name in model.own_classes}
        loader = CorpusLoader(LayoutDetector(*reading, unlabelled), Encoder(*encoding), cache, token_limit)
    corpus, classes = loader.load(sources.training), None
    held_out = loader.load(sources.held_out) if sources.held_out else None
    warn_of_overlap(corpus, held_out)
    if config.task == "classification":
        require_few_labels(corpus.report.labels)
        classes = Classes(corpus.name, corpus.report.labels, model.own_classes, merges_spellings=data_format > 1)
        classes.admit(held_out.report.labels if held_out else {})
    needs_end_token = config.task in ("causal", "seq2seq") and corpus.report.layouts != ["tokens"]
    if needs_end_token and model.tokenizer.eos_token_id is None and not corpus.report.stop_tokens:
        log.warning("The tokenizer has no end token, so the model cannot learn to stop. Set its eos_token.")
    if config.eval_fraction:
        corpus, held_out = split_corpus(corpus, config.eval_fraction, config.seed)
    return Corpora(corpus, held_out, classes)
