"""--eval-fraction splits by record."""

import contextlib
import tempfile

import numpy as np
import pytest

from fp8cli.data import store
from fp8cli.data.corpus import Corpus, TokenizedSource
from fp8cli.data.examples import Sample
from fp8cli.data.report import DataReport
from fp8cli.data.sources import DataSource
from fp8cli.data.splitting import split_corpus
from fp8cli.errors import Fp8Error


@pytest.fixture
def corpus_of(data, monkeypatch):
    """Makes a corpus whose records have these numbers of samples. Each sample starts with its record's number."""
    monkeypatch.setattr(store, "_READ_AT_ONCE", 7)
    with contextlib.ExitStack() as stack:

        def make(counts, weight=1.0):
            files = [stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in store.FILES]
            samples = [Sample(f"line {at}", np.full(1 + own, at)) for at, n in enumerate(counts) for own in range(n)]
            writer = store.SampleWriter(files)
            writer.append(store.SampleBlock.of(samples))
            stored = store.SampleStore(files, writer.totals())
            return Corpus([TokenizedSource(DataSource(data, weight), stored, DataReport(len(counts)))])

        yield make


def records_in(corpus):
    pairs = [pair for window in corpus.epoch(5) for pair in zip(*window, strict=True)]
    assert all(len(corpus[index].tokens) == length for index, length in pairs)
    return [int(corpus[index].tokens[0]) for index, _ in pairs]


@pytest.mark.parametrize("fraction", [0.001, 0.2, 0.5, 0.999])
def test_each_record_is_whole_on_one_side_and_the_seed_says_which(corpus_of, fraction):
    counts = np.random.default_rng(0).integers(1, 4, 50).tolist()
    corpus = corpus_of(counts, weight=2)
    training, held_out = map(records_in, split_corpus(corpus, fraction, 0))
    assert len(set(held_out)) == min(max(round(50 * fraction), 1), 49) and not set(training) & set(held_out)
    assert sorted(training + 2 * held_out) == sorted(records_in(corpus))
    again, other = (records_in(split_corpus(corpus, fraction, seed)[1]) for seed in (0, 1))
    assert again == held_out != other


def test_one_long_text_is_split_by_sample_and_one_sample_not_at_all(corpus_of):
    assert [len(records_in(part)) for part in split_corpus(corpus_of([10]), 0.2, 0)] == [8, 2]
    with pytest.raises(Fp8Error, match="too little to split"):
        split_corpus(corpus_of([1]), 0.5, 0)
