import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fp8cli import Fp8Error, limits
from fp8cli.data.readers import arrow_tables, csv_rows, json_files, text_files
from tests.support import chat, write_records

DEEP = "[" * 5000 + "]" * 5000


def gigabytes(path, start, unit):
    """Write a gzip file that inflates to 2 GB. It repeats one gzip member, so only a megabyte is compressed."""
    path.write_bytes(gzip.compress(start) + gzip.compress(unit * (10**6 // len(unit))) * 2000)
    return path


@pytest.mark.parametrize("unit", [b" ", b"\n", b"\r\n\t"])
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz", "a.txt.gz"])
def test_gigabytes_of_blanks_are_refused(read, tmp_path, name, unit):
    with pytest.raises(Fp8Error, match=f"{name} expands to a run of spaces or blank lines past the limit of 16 MB"):
        read(gigabytes(tmp_path / name, b"", unit))


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("a.json.gz", b"[", b'{"text": "a"},'),
        ("a.jsonl.gz", b'{"text": "a", "x": [', b"[],"),
        ("a.jsonl.gz", b'{"text": "', b"a"),
        ("a.tsv.gz", b"text\tid\n", b"a\t"),
        ("a.csv.gz", b"text,id\n", b",\n"),
        ("a.txt.gz", b"", b"a"),
    ],
)
def test_endless_repetition_is_refused(read, tmp_path, monkeypatch, name, start, unit):
    monkeypatch.setattr(limits, "EXPANSION_ALWAYS_ALLOWED", 5 * limits.MB)
    with pytest.raises(Fp8Error, match=f"{name} expands past the limit"):
        read(gigabytes(tmp_path / name, start, unit))


def test_records_that_share_a_long_prompt_are_no_endless_repetition(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_ALWAYS_ALLOWED", 0)
    prompt = " ".join(str(number**3) for number in range(1000))
    records = [{"prompt": prompt, "completion": str(number)} for number in range(500)]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(write_records(tmp_path / "a.jsonl", records).read_bytes()))
    assert [record.fields for record in json_files.read_json(tmp_path / "a.jsonl.gz")] == records


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f'{{"text": "a", "x": {DEEP}}}'),
        ("a.jsonl", f'{{"text": "a", "x": {DEEP[4900:-4900]}}}'),
        ("a.csv", f"messages\n{DEEP}"),
        ("a.csv", f"messages\n{DEEP[4850:5000]}'\"'{DEEP[5000:5150]}"),
        ("a.jsonl", json.dumps({"messages": chat("q", "a"), "tools": DEEP})),
        ("a.jsonl", json.dumps({"messages": [{"role": "gpt", "tool_calls": [{"name": "f", "arguments": DEEP}]}]})),
    ],
    ids=["row", "row-just-past", "cell", "repr", "tools", "arguments"],
)
def test_deep_json_is_refused(read, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(Fp8Error, match=rf"{name}, line \d.*nested deeper than the limit of 100 levels"):
        read(tmp_path / name)


def test_a_record_of_too_many_values_is_refused(read, tmp_path, monkeypatch):
    for module in (limits, json_files, csv_rows, arrow_tables):
        monkeypatch.setattr(module, "MOST_VALUES", 1000)
    write_records(tmp_path / "a.jsonl", [{"text": "a", "x": [[]] * 1000}])
    (tmp_path / "a.csv").write_text("text,id\n" + "," * 1001)
    pq.write_table(pa.table({"messages": [[0] * 1001]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"messages": [[0] * 1001, []]}), tmp_path / "b.parquet")
    for name in ("a.jsonl", "a.csv", "a.parquet", "b.parquet"):
        with pytest.raises(Fp8Error, match=f"{name}.*holds more than the limit of"):
            read(tmp_path / name)


def test_a_huge_python_repr_is_refused_before_it_is_parsed(rendered):
    with pytest.raises(Fp8Error, match="not JSON and is past the limit of 200,000 commas"):
        rendered({"messages": repr(["a"] * limits.MOST_REPR_VALUES * 2)})


def test_brackets_and_commas_in_text_count_for_nothing(texts, tmp_path):
    text = '[{,"\\' * 101
    assert texts(write_records(tmp_path / "a.jsonl", [{"text": text}])) == [f"{text}<eos>"]


def test_parquet_is_judged_by_its_footer(read, tmp_path, monkeypatch):
    path, cells = tmp_path / "a.parquet", pa.DictionaryArray.from_arrays([0] * 64, ["a" * 5 * limits.MB])
    pq.write_table(pa.table({"text": cells}), path, compression="zstd", store_schema=False)
    assert arrow_tables._rows_at_once(path, pq.read_metadata(path), ["text"]) == 1
    monkeypatch.setattr(limits, "EXPANSION_ALWAYS_ALLOWED", limits.MB)
    with pytest.raises(Fp8Error, match=r"a\.parquet, column 'text' expands past the limit"):
        read(path)


def test_a_chat_template_past_a_limit_is_refused(fails, llama_folder, data, tmp_path):
    def error(template):
        return fails("train", llama_folder, "--data", data, "--dry-run", "--chat-template", template)

    assert "a.gz expands to a run of spaces" in error(gigabytes(tmp_path / "a.gz", b"", b" "))
    for text, message in (
        ("a" * (limits.LONGEST_TEMPLATE + text_files.PIECE), "a.jinja is longer than the limit of 1,000,000"),
        (f"{{{{ {DEEP} }}}}", "template is nested deeper than the limit"),
        ("{%- if x %}" * 5000 + "{% endif %}" * 5000, "template is nested deeper than the limit"),
    ):
        (tmp_path / "a.jinja").write_text(text)
        assert message in error("a.jinja")
