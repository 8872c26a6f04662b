import json

import pytest

from fp8cli import Fp8Error, limits


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_within_the_limits_is_read(tmp_path, encoding):
    content = {"brackets in text": '\\"' + "[{," * 500, "deep": json.loads(nested(99)), "caf\u00e9": [1.5, None]}
    (tmp_path / "a.json").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    assert limits.read_json(tmp_path / "a.json") == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nested(101), "is nested deeper than the limit of 100 levels"),
        ('{"a\\\\":' * 5000, "is nested deeper than the limit of 100 levels"),
        (json.dumps([0] * 1001), "holds more than the limit of [0-9,]+ values"),
    ],
    ids=["lists", "objects", "values"],
)
def test_json_past_a_limit_is_refused_by_name(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(limits, "MOST_VALUES", 1000)
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(Fp8Error, match=f"a.json {message}"):
        limits.read_json(tmp_path / "a.json")


def test_a_huge_json_file_is_refused_before_its_end(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(Fp8Error, match=r"a\.json is larger than the limit of 128 MB"):
        limits.read_json(tmp_path / "a.json")


def test_other_faults_of_a_json_file_are_left_to_the_caller(tmp_path):
    with pytest.raises(FileNotFoundError):
        limits.read_json(tmp_path / "a.json")
    for content in (b"", b'{"a": "' + b'\\"' * 100_000, b"\xff"):
        (tmp_path / "a.json").write_bytes(content)
        with pytest.raises(ValueError, match=r"Expecting value|Unterminated|can't decode"):
            limits.read_json(tmp_path / "a.json")


def test_only_the_value_at_the_start_is_measured():
    text = " " * 5000 + '{"a": ["]"]}' + nested(101)
    assert limits.json_excess(text) is None
    assert (
        limits.json_excess(text, text.index("}") + 1) == limits.json_excess(" " * 5000 + nested(101)) == limits.TOO_DEEP
    )


def test_strings_are_skipped_wherever_their_escapes_fall():
    for padding in range(300):
        strings = json.dumps(" " * padding + '\\"[\\\\' * 120 + "\\")
        assert limits.json_excess(f"[{strings}, {nested(99)}]") is None
        assert limits.json_excess(f"[{strings}, {nested(100)}]") == limits.TOO_DEEP
