import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fp8cli import Fp8Error
from tests.support import write_records


@pytest.fixture
def samples(read, tmp_path):
    def run(*records, task="causal", **settings):
        corpus = read(write_records(tmp_path / "a.jsonl", records), task, seq_len=4, **settings)
        return [[x if x is None else x.tolist() for x in corpus[at][1:3]] for at in range(corpus.starts[-1])]

    return run


@pytest.mark.parametrize(
    ("record", "task", "expected"),
    [
        ({"input_ids": [5, 6, 7]}, "causal", [[[5, 6, 7], None]]),
        ({"input_ids": [1, 2, 3, 4, 5, 6]}, "causal", [[[1, 2, 3, 4], None], [[5, 6], None]]),
        ({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, "causal", [[[5, 6, 7], [-100, -100, 7]]]),
        ({"input_ids": "[5, 6, 7]", "completion_mask": [0, 0, 1]}, "causal", [[[5, 6, 7], [-100, -100, 7]]]),
        ({"input_ids": [0, 5, 6], "labels": [0, 5, 6], "attention_mask": [0, 1, 1]}, "causal", [[[5, 6], [5, 6]]]),
        ({"input_ids": [5, 6], "labels": [7, 8, 9, -100]}, "seq2seq", [[[5, 6], [7, 8, 9]]]),
        ({"input_ids": [5, 6]}, "mlm", [[[5, 6], None]]),
        ({"input_ids": [5, 6], "label": 1}, "classification", [[[5, 6], [ord("1")]]]),
    ],
)
def test_tokens_are_taken_as_they_are(samples, caplog, record, task, expected):
    assert samples(record, task=task) == expected and not caplog.text


def test_tokens_win_over_the_text_that_they_were_made_from(samples, read, tmp_path, caplog):
    record = {"text": "ab", "input_ids": [5, 6]}
    assert samples(record) == [[[5, 6], None]] and "the column 'text' in 1 of 1" in caplog.text
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0].tokens.tolist() == [5, 6]
    assert samples(record, layout="text") == [[[64, 65, 256], None]]


def test_what_is_lost_is_counted(samples, caplog):
    labels = ([-100] * 6, [-100] * 5 + [6], [-100] * 3 + [4, 5, 6])
    records = [{"input_ids": [1, 2, 3, 4, 5, 6], "labels": own} for own in labels]
    assert samples(*records, {"input_ids": []}, {"input_ids": [1]}) == [[[1, 2, 3, 4], [-100, -100, -100, 4]]]
    assert caplog.text.count("dropped 1 of 5") == 4 and "truncated 1 of 5" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [[5, 6]], "id": 1}, "flat list of whole numbers"),
        ({"input_ids": [5, 6.5]}, "flat list of whole numbers"),
        ({"input_ids": [5, 2**40]}, "flat list of whole numbers"),
        ({"input_ids": [5, 6], "labels": [-1, 6]}, "'labels' must be a flat list of whole numbers from 0, or -100"),
        ({"input_ids": [5, 6], "labels": [6]}, "'labels' has 1 items, and 'input_ids' has 2"),
        ({"input_ids": [5, 6, 7], "labels": [-100, 7, 8]}, "shifted by one token"),
    ],
)
def test_bad_tokens_name_their_line(samples, record, message):
    with pytest.raises(Fp8Error, match=f"line 1: .*{message}"):
        samples(record)
