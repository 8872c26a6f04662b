import contextlib
import functools
import itertools
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8cli.data import rows
from fp8cli.data.cache import TokenCache
from fp8cli.data.corpus import Corpus, TokenizedSource
from fp8cli.data.examples import Sample
from fp8cli.data.report import DataReport
from fp8cli.data.rows import RowOrder, Rows, shuffled
from fp8cli.data.sources import DataSource
from fp8cli.data.store import FILES, SampleBlock, SampleStore, SampleWriter
from fp8cli.data.tokenizing import plain
from fp8cli.training.batching.batches import Batcher, Position, make_batch, make_padded_batch
from tests.support import write_jsonl


def rows_of(lengths, resources, packed_to=None):
    """Rows of samples whose tokens are their own number, from 1."""

    def build(files):
        writer = SampleWriter(files)
        writer.append(SampleBlock.of([Sample(str(at), np.full(n, at)) for at, n in enumerate(lengths, start=1)]))
        return writer.totals()

    cache = TokenCache(resources, None)
    store = SampleStore(*cache.entry(None, FILES, build))
    return Rows(Corpus([TokenizedSource(DataSource(Path("owner/name")), store, DataReport())]), cache, packed_to)


def test_the_layout_of_a_packed_batch():
    first, third = Sample("a", np.array([5, 6])), Sample("c", np.array([3, 4]))
    second = Sample("b", np.array([7, 8, 9]), labels=np.array([7, -100, 9]))
    batch = make_batch([[first, second], [third]], packed=True, shape=(2, 6))
    assert batch.input_ids.tolist() == [[5, 6, 7, 8, 9, 0], [3, 4, 0, 0, 0, 0]]
    assert batch.labels.tolist() == [[-100, 6, -100, -100, 9, -100], [-100, 4, -100, -100, -100, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]
    assert batch.cu_seqlens.tolist() == [0, 2, 6, 12]
    assert (batch.tokens, batch.labelled, batch.locations) == (7, 3, ("a", "b", "c"))


def test_the_layout_of_a_padded_batch():
    first = Sample("a", np.array([5, 6]), np.array([1]), segments=np.array([0, 1]))
    batch = make_padded_batch([[first], [Sample("b", np.array([7]), np.array([2, 3]))]], pad_token=9, shape=(3, 3, 2))
    assert batch.input_ids.tolist() == [[5, 6, 9], [7, 9, 9], [5, 6, 9]]
    assert batch.attention_mask.tolist() == [[1, 1, 0], [1, 0, 0], [1, 1, 0]]
    assert batch.token_type_ids.tolist() == [[0, 1, 0], [0, 0, 0], [0, 1, 0]]
    assert (batch.labels.tolist(), batch.tokens, batch.labelled) == ([[1, -100], [2, 3], [-100, -100]], 3, 3)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 32), min_size=1, max_size=60), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_each_epoch_has_every_sample_once_however_a_step_is_split(lengths, batch_size, micro_batches, can_pack):
    with contextlib.ExitStack() as resources:
        packed = rows_of(lengths, resources, 32 if can_pack else None)
        sizes = [sum(len(sample.tokens) for sample in packed[index]) for index in range(len(packed))]
        assert sum(size <= 16 for size in sizes) <= 1 if can_pack else sizes == lengths  # Half-empty rows would merge.
        order = RowOrder(packed, None if can_pack else batch_size * micro_batches)

        def steps(size, count, start):
            collate = functools.partial(make_batch, packed=True, shape=(size, 32))
            for batches, position in Batcher(packed, size, collate, lambda sample, _: sample, order).steps(
                count, 0, start
            ):
                tokens = np.concatenate([batch.input_ids.flatten().numpy() for batch in batches])
                yield tokens[tokens > 0].tolist(), position

        per_epoch = -(-len(packed) // (batch_size * micro_batches))
        taken = list(itertools.islice(steps(batch_size, micro_batches, Position()), 2 * per_epoch))
        for epoch in (taken[:per_epoch], taken[per_epoch:]):
            assert np.bincount([token for tokens, _ in epoch for token in tokens])[1:].tolist() == lengths
        resumed = steps(1, batch_size * micro_batches, start=taken[0][1])
        assert list(itertools.islice(resumed, len(taken) - 1)) == taken[1:]


def test_rows_that_are_grouped_by_length_need_little_padding_and_come_in_no_order_of_length(resources):
    lengths = np.random.default_rng(0).integers(2, 500, 1603).tolist()
    unpacked = rows_of(lengths, resources)

    def steps(order, epoch=0):
        return np.array([lengths[order(at, 0, epoch)] for at in range(1600)]).reshape(-1, 8)

    drawn, grouped = steps(RowOrder(unpacked)), steps(RowOrder(unpacked, 8))
    assert drawn.mean() / drawn.max(1).mean() < 0.6 and grouped.mean() / grouped.max(1).mean() > 0.95
    assert abs(np.corrcoef(np.arange(200) % 64, grouped.max(1))[0, 1]) < 0.2
    assert not np.array_equal(grouped, steps(RowOrder(unpacked, 8), epoch=1))


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(position, count, "0 0") for position in range(count)) == list(range(count))


def test_the_shuffle_mixes_and_depends_on_its_key():
    first, second = ([shuffled(position, 1000, key) for position in range(1000)] for key in ("0 0", "0 1"))
    assert np.abs(np.corrcoef([range(1000), first, second]) - np.eye(3)).max() < 0.1


@pytest.mark.slow
def test_memory_does_not_grow_with_the_corpus(read, resources, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "WINDOW", 64)
    monkeypatch.setattr("fp8cli.data.corpus._READ_AT_ONCE", 64)
    monkeypatch.setattr(plain, "GROUP_ITEMS", 64)
    peaks = []
    for count in (500, 6_000, 16_000):  # The first run fills caches, and the second the read buffers.
        path = write_jsonl(tmp_path / "a.jsonl", (f"{'word ' * (index % 9)}{index}" for index in range(count)))
        tracemalloc.start()
        packed = Rows(read(path), TokenCache(resources, None), 512)
        assert sum(len(packed[index]) for index in range(len(packed))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 8 * 10_000  # Each further sample costs less than one int64.
