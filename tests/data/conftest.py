import contextlib
import datetime
import math

import pytest

from fp8cli.data.cache import TokenCache
from fp8cli.data.layouts.detector import LayoutDetector
from fp8cli.data.loading import CorpusLoader
from fp8cli.data.sources import DataSource
from fp8cli.data.tokenizing.encoder import Encoder
from tests.support import TEMPLATE, byte_tokenizer, marked_text, write_records


@pytest.fixture
def resources():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def read(resources):
    """Return a function that reads a corpus, with the byte tokenizer unless another is given."""

    def run(path, task="causal", seq_len=512, template=TEMPLATE, tokenizer=None, day=1, stops=(), cache=None, **flags):
        tokenizer = tokenizer or byte_tokenizer(chat_template=template)
        encoder = Encoder(task, tokenizer, seq_len, datetime.datetime(2026, 3, day), math.inf, stops)
        layouts = LayoutDetector(task, has_template=bool(tokenizer.chat_template), **flags)
        sources = path if isinstance(path, list) else [DataSource(path)]
        return CorpusLoader(layouts, encoder, TokenCache(resources, cache)).load(sources)

    return run


@pytest.fixture
def texts(read):
    """Return a function that decodes each sample of a corpus. If the loss covers only answers, they are put in «»."""

    def run(path, **settings):
        corpus, tokenizer = read(path, **settings), settings.get("tokenizer") or byte_tokenizer()
        return [marked_text(corpus[index], tokenizer) for index in range(corpus.starts[-1])]

    return run


@pytest.fixture
def rendered(texts, tmp_path):
    return lambda *records, **settings: texts(write_records(tmp_path / "a.jsonl", records), **settings)
