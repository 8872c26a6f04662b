import pytest

from fp8cli import Fp8Error
from fp8cli.data.labels import Classes
from fp8cli.data.report import Count
from tests.support import write_records


@pytest.fixture
def labels(read, tmp_path):
    def run(*values):
        path = write_records(tmp_path / "a.jsonl", [{"text": "a", "label": value} for value in values])
        return read(path, "classification").report.labels

    return run


def test_labels_are_the_same_classes_in_any_format(read, labels, tmp_path):
    assert {name: x.records for name, x in labels(1, 0.0, "1", True, None).items()} == {"1": 2, "0": 1, "true": 1}
    (tmp_path / "a.csv").write_text("Text,Label\na,1.0\na, 0\na,1\na,TRUE\na,\n")
    assert len({read(tmp_path / name, "classification").fingerprint for name in ("a.jsonl", "a.csv")}) == 1
    with pytest.raises(Fp8Error, match=r"line 1: the label 0\.5 is no class"):
        labels(0.5)


def test_unlabelled_records_are_dropped_and_counted(labels, caplog):
    assert list(labels(0, 1, "NA", "NaN", float("nan"), -1, "-1.0", "none")) == ["0", "1", "none"]
    assert "dropped 2 of 8 records, whose label '-1' stands for no label" in caplog.text
    assert all(f"dropped 1 of 8 records, whose label {x}" in caplog.text for x in ("'NA'", "'NaN'", "is empty"))
    assert list(labels(0, 1, -1)) == ["0", "1"]


@pytest.mark.parametrize("values", [(-1, 1), (-2, -1, 0, 1, 2)])
def test_minus_one_is_a_class_among_numbers_that_need_it(labels, caplog, values):
    assert list(labels(*values)) == list(map(str, values)) and not caplog.text


def test_spellings_of_one_label_are_one_class_and_are_named(labels, caplog):
    classes = Classes("a.jsonl", labels("Positive", "positive", "negative", "positive"), [])
    assert (classes.names, list(classes.outputs.values())) == (["negative", "positive"], [1, 1, 0])
    assert "'Positive' (1) and 'positive' (2)" in caplog.text


@pytest.mark.parametrize(
    ("found", "model_classes", "names", "outputs"),
    [
        (["spam", "ham"], [], ["ham", "spam"], [1, 0]),
        (["10", "9", "-1"], [], ["-1", "9", "10"], [2, 1, 0]),
        (["positive"], ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"], [1]),
        (["1", "0"], ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"], [1, 0]),
        (["0", "1"], ["1", "2"], ["0", "1"], [0, 1]),
        (["a", "A"], ["A", "a"], ["A", "a"], [1, 0]),
    ],
)
def test_a_trained_classifier_keeps_its_classes(found, model_classes, names, outputs):
    classes = Classes("a.csv", dict.fromkeys(found, Count(1, "a.csv")), model_classes)
    assert (classes.names, list(classes.outputs.values())) == (names, outputs)
    with pytest.raises(Fp8Error, match="line 3: the label 'eggs' is not in the training data"):
        classes.admit({"eggs": Count(1, "eval.csv, line 3")})
