import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8cli import Fp8Error
from fp8cli.training.batches import Batcher, make_batch, pack
from fp8cli.training.data import Sample, Text, read_texts, tokenize
from tests.support import byte_tokenizer

TEXTS = ["caf\u00e9\nau lait", "a line\u2028separator"]
LINES = "".join(
    json.dumps({"id": [index], "text": text}, ensure_ascii=False) + "\n" for index, text in enumerate(TEXTS)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    for name, content, expected in (("a.JSONL", f"\n{LINES} \n", TEXTS), ("a.txt", TEXTS[0], TEXTS[:1])):
        (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
        assert [entry.text for entry in read_texts(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"text": ""}\n', "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", b'{"messages": []}\n', 'line 1: no "text" field .the record has messages'),
        ("a.jsonl", b'["a"]\n', "line 1: .*is no object"),
        ("a.jsonl", b'{"text": null}\n', "line 1: .*must be a string"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1: .*valid Unicode"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.csv", b"text\na\n", "Give a .txt file"),
    ],
)
def test_bad_files_name_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Fp8Error, match=f"{name}.*{message}"):
        read_texts(tmp_path / name)


def test_empty_records_are_counted_aloud(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"text": " "}\n{"text": "b"}\n')
    assert read_texts(tmp_path / "a.jsonl") == [Text(2, "b")]
    assert "left out 1 of 2 records" in caplog.text


def test_a_long_text_is_cut_up_and_not_cut_short(tmp_path):
    tokenizer = byte_tokenizer()
    samples = tokenize(tmp_path, [Text(1, "abcdefghij")], tokenizer, seq_len=4)
    assert [tokenizer.decode(sample.tokens.tolist()) for sample in samples] == ["abcd", "efgh", "ij<eos>"]


def test_the_layout_of_a_packed_batch():
    first, second, third = Sample(1, np.array([5, 6])), Sample(2, np.array([7, 8, 9])), Sample(4, np.array([3, 4]))
    batch = make_batch([[first, second], [third]], packed=True, shape=(2, 6))
    assert batch.input_ids.tolist() == [[5, 6, 7, 8, 9, 0], [3, 4, 0, 0, 0, 0]]
    assert batch.labels.tolist() == [[-100, 6, -100, 8, 9, -100], [-100, 4, -100, -100, -100, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]
    assert (batch.boundaries.tolist(), batch.tokens, batch.labelled, batch.lines) == ([0, 2, 6, 12], 7, 4, (1, 2, 4))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 32), min_size=1, max_size=60), st.integers(1, 4), st.integers(1, 3))
def test_each_epoch_has_every_sample_once(lengths, batch_size, micro_batches):
    samples = [Sample(line, np.full(length, line)) for line, length in enumerate(lengths, start=1)]
    rows = pack(samples, 32)
    assert sum(sum(len(sample.tokens) for sample in row) <= 16 for row in rows) <= 1  # two such would be merged
    batcher = Batcher(rows, batch_size, fixed_width=32)
    stream = batcher.steps(micro_batches, seed=0)
    for _ in range(2):
        batches = [batch for _ in range(batcher.steps_per_epoch(micro_batches)) for batch in next(stream)]
        assert {batch.input_ids.shape for batch in batches} == {(batch_size, 32)}
        seen = np.concatenate([batch.input_ids.flatten().numpy() for batch in batches])
        assert np.bincount(seen)[1:].tolist() == lengths
