import datetime
import itertools
import math

import pytest

from fp8cli.data.corpus import read_corpus
from fp8cli.data.layouts import LayoutDetector
from fp8cli.data.sources import DataSource
from fp8cli.data.store import SampleStore
from fp8cli.data.tokenizing import Encoder
from tests.support import TEMPLATE, byte_tokenizer


@pytest.fixture
def read(request):
    """Return a function that reads a corpus, with the byte tokenizer unless another is given."""

    def run(path, task="causal", seq_len=512, template=TEMPLATE, tokenizer=None, day=1, **flags):
        tokenizer = tokenizer or byte_tokenizer(chat_template=template)
        encoder, store = Encoder(task, tokenizer, seq_len, datetime.datetime(2026, 3, day)), SampleStore()
        request.addfinalizer(store.close)
        layouts = LayoutDetector(task, has_template=bool(tokenizer.chat_template), **flags)
        return read_corpus(DataSource(path), layouts, encoder, store, math.inf)

    return run


@pytest.fixture
def texts(read):
    """Return a function that decodes each sample of a corpus. If the loss covers only answers, they are put in «»."""

    def run(path, **settings):
        store, tokenizer, found = read(path, **settings).store, settings.get("tokenizer") or byte_tokenizer(), []
        for sample in map(store.__getitem__, range(store.count)):
            marks = [False] * len(sample.tokens) if sample.labels is None else sample.labels == sample.tokens
            runs = itertools.groupby(zip(sample.tokens.tolist(), marks, strict=True), key=lambda pair: pair[1])
            parts = [(learnt, tokenizer.decode([token for token, _ in run])) for learnt, run in runs]
            found.append("".join(f"«{text}»" if learnt else text for learnt, text in parts))
        return found

    return run
