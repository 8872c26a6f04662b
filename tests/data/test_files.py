import csv
import gzip
import io
import json
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp8cli import Fp8Error
from fp8cli.data.readers import json_files, text_files
from fp8cli.data.sources import DataSource, is_on_the_hub
from fp8cli.limits import LARGEST_RECORD
from tests.support import chat, write_jsonl, write_records

PAIRS = [("Caf\u00e9, or tea; which?", 'Say "tea"\nand go'), ("a\u2028b\tc", " 007"), ("NA", "null")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
EXPECTED = [f"{prompt}«{completion}<eos>»" for prompt, completion in PAIRS]
LINES = "".join(json.dumps({"id": [at], **row}, ensure_ascii=False) + "\n" for at, row in enumerate(RECORDS))


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


FILES = {
    "clean.jsonl": LINES,
    "blank.JSONL": f"\n{LINES} \n",
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "objects.json": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "case.jsonl": LINES.replace('"prompt"', '"Prompt"'),
    "nan.json": json.dumps([{**record, "score": float("nan"), "id": 10**30, "x": "\ud800"} for record in RECORDS]),
    "trailing-comma.json": json.dumps(RECORDS)[:-1] + ",]",
    "joined.json": f"[]{json.dumps(RECORDS[:1])}\n{json.dumps(RECORDS[1:])}",
    "joined.jsonl": LINES.replace("\n{", "\n\ufeff{"),
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "case.csv": table(header=("PROMPT ", "Completion")),
    "blank.csv": table([(), PAIRS[0], ("", ""), (" ",), *PAIRS[1:], ("", "")]),
    "title.csv": "Prompts, exported on Monday\n\n" + table(),
    "title-that-is-a-column.csv": "Text;\n" + table(delimiter=";"),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "wider.csv": table([(7, b, a, "") for a, b in PAIRS], ("", "completion", "prompt", "")),
    "joined.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "swapped.csv": table(PAIRS[:1]) + table([(b, a) for a, b in PAIRS[1:]], ("Completion", "prompt")),
    "joined-wider.csv": table(PAIRS[:1]) + table([(7, b, a) for a, b in PAIRS[1:]], ("n", "completion", "prompt")),
    "title-of-two-cells.csv": "Exported,Monday\n" + table(),
    "pandas.csv": pd.DataFrame(RECORDS).to_csv(),
    "wrapped.json": json.dumps({"version": 2, "tags": [{"a": 1}], "data": RECORDS}),
    "lists.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "named-rows.json": pd.DataFrame(RECORDS, index=list("abc")).to_json(),
    **{f"{x}.json": pd.DataFrame(RECORDS).to_json(orient=x) for x in ("columns", "index", "split", "table")},
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_samples(texts, tmp_path, name):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")):
        (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
        assert texts(tmp_path / name) == EXPECTED
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / name).read_bytes()))
        assert texts(tmp_path / f"{name}.gz") == EXPECTED


def test_gzip_is_recognised_by_content_and_not_by_name(texts, tmp_path):
    (tmp_path / "packed.jsonl").write_bytes(gzip.compress(LINES.encode()))
    (tmp_path / "unpacked.jsonl.gz").write_bytes(LINES.encode())
    assert texts(tmp_path / "packed.jsonl") == texts(tmp_path / "unpacked.jsonl.gz") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "caf\u00e9\r\n\r\nau lait", ["caf\u00e9\n\nau lait<eos>"]),
        (
            "one-column.csv",
            'text\nred, green; blue\n"a ""b"""\ntext\n',
            ["red, green; blue<eos>", 'a "b"<eos>', "text<eos>"],
        ),
        ("never-quoted.tsv", 'id\ttext\n1\t"Hi" he said\n2\t"open\n', ['"Hi" he said<eos>', '"open<eos>']),
        ("stray.tsv", 'id\ttext\n1\t"open\n2\tnext\n3\t5"\n', ['"open<eos>', "next<eos>", '5"<eos>']),
        ("swapped.csv", "id,text\n1,one\ntext,url\ntwo,x\n", ["one<eos>", "two<eos>"]),
        ("kinds.csv", "text,kind\none,text\ntext,news\n", ["one<eos>", "text<eos>"]),
    ],
)
def test_text_keeps_its_characters(texts, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert texts(tmp_path / name) == expected


def test_one_record_among_many_with_no_answer_is_dropped_and_counted(texts, tmp_path, caplog):
    records = [{"prompt": "a", "completion": None}, {"prompt": "a", "completion": float("nan")}, *RECORDS]
    assert texts(write_records(tmp_path / "a.jsonl", records)) == EXPECTED
    assert "dropped 2 of 5 records, which have no answer" in caplog.text


def test_chats_that_pandas_wrote(texts, tmp_path):
    messages = chat('It\'s "Q"\n', "A")
    messages[1] |= {"weight": True, "name": None}
    expected = texts(write_records(tmp_path / "a.jsonl", [{"messages": messages}] * 2))
    frame = pd.DataFrame({"messages": [messages, np.array(messages)]})  # From Arrow, a cell is an array.
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.json")
    assert texts(tmp_path / "a.csv") == texts(tmp_path / "a.json") == expected


def test_a_single_record_is_not_taken_for_a_table(rendered):
    question, answer = chat("Q", "A")
    expected = rendered({"messages": [question, answer]})
    assert rendered({"prompt": question, "completion": answer}) == expected
    assert rendered({"prompt": [question], "completion": [answer]}) == expected
    assert rendered({"text": "T", "items": [{"text": "other"}]}) == ["T<eos>"]


def test_parquet_with_nulls_and_structs_of_different_fields(texts, read, tmp_path):
    pq.write_table(pa.Table.from_pylist([{"prompt": "a", "completion": None}, *RECORDS]), tmp_path / "a.parquet", 2)
    assert texts(tmp_path / "a.parquet") == EXPECTED
    assert read(tmp_path / "a.parquet").facts().items() >= {"records": 4, "dropped": 1}.items()
    calls = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]} for key in "xy"]
    records = [{"messages": [*chat("q"), call]} for call in calls]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "b.parquet")
    assert texts(tmp_path / "b.parquet") == texts(write_records(tmp_path / "b.jsonl", records))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"text": ""}\n', "holds no text"),
        ("a.csv", b"text\n", "holds no text"),
        ("a.csv", b"", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "line 3: not JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 4: not JSON"),
        ("a.json", b'[{"text": "a"},\n', "line 2: not JSON"),
        ("a.json", b'[{"text": "a"}', "line 1: not JSON"),
        ("a.jsonl", b'{"text": "a", "x": ' + b"[" * 100_000, "line 1: cannot be read"),
        ("a.jsonl", b'{"body": "a"}\n', "line 1: this record has 'body'.*--column text=body"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}\n', "line 2: this record has 'txt'"),
        ("a.jsonl", b'["a"]\n', "line 1: .*is no object"),
        ("a.jsonl", b'{"text": null}\n', "1 dropped, whose text is empty"),
        ("a.jsonl", b'{"text": ["a"]}\n' * 2, "line 1: 'text' must be text, not a list"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists .*'train', 'test'"),
        ("a.json", b'{"data": [{"body": "a"}]}', "row 1: this record has 'body'"),
        ("a.csv", "text\ncaf\u00e9\n".encode("cp1252"), "line 2: .*'CSV UTF-8'.*Windows-1252.*iconv -f cp1252"),
        ("a.csv", b"body,kind\nThe first article.,text\nAnother.,news\n", "line 1 .*or line 2 .*--column text=body"),
        ("a.csv", b"body,kind\n\nHello,text\n", "line 1 .*or line 3 is the header"),
        ("a.csv", b"prompt,completion\na,b\nanswer,question\nc,d\n", "line 4: this record has 'answer', 'question'"),
        ("a.tsv", b'text\n"one\ntwo"\nthree\n', "line 2: a quote joins 2 lines"),
        ("a.tsv", b'id\ttext\n1\t"a\nb"\n2\t"one\n3\ttwo"\n', "line 4: a quote joins 2 lines"),
        ("a.csv", b"messages\n[__import__('os')]\n", "line 2: the messages must be JSON"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1: .*valid Unicode"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.txt", "fine".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.txt", "fine".encode("utf-16")[:-1], "starts as UTF-16 but is not"),
        ("a.csv", b"text\nfine\ncaf\xe9\n", "line 3: this is not UTF-8"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: this row has 3 cells"),
        ("a.csv", b"prompt,completion\na,b\nTotal: 1\n", "line 3: this row has 1 cells"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: a quote is left open"),
        ("a.csv", b"text,Text\na,b\n", "line 1: 2 columns are called 'text'"),
        ("a.csv", b"Export\nname;body\na;b\n", "line 3: this record has 'name', 'body'"),
        ("a.jsonl.gz", gzip.compress(LINES.encode() * 9)[:-20], "damaged gzip"),
        ("a.parquet", b"text\na\n", "as Parquet"),
        ("a.xlsx", b"PK", "ends in .jsonl"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_files_name_the_location(read, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Fp8Error, match=f"{name}.*{message}"):
        read(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '{"text": "a"}\n{"text": "', "x"), ("a.csv", "text\n", "x"), ("a.csv", 'text\n"', "x" * 999 + "\n")],
    ids=["json", "csv-line", "csv-quote"],
)
def test_a_huge_record_is_refused_before_it_is_read_to_its_end(read, tmp_path, name, start, filler):
    with (tmp_path / name).open("wb") as file:
        file.write((start + filler * (LARGEST_RECORD // len(filler) + 2000)).encode())
        file.write(b"\xff")  # A reader that got this far would raise another error.
    with pytest.raises(Fp8Error, match=f"{name}, line 2: this record is longer than 64,000,000 characters"):
        read(tmp_path / name)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(VALUES, max_size=5), st.integers(1, 9), st.sampled_from([None, 2]))
def test_json_reads_alike_wherever_the_buffer_ends(tmp_path, monkeypatch, values, piece, indent):
    monkeypatch.setattr(json_files, "PIECE", piece)
    records, path = [{"value": value} for value in values], tmp_path / "a.json"
    path.write_text(json.dumps(records, indent=indent))
    assert [record.fields for record in json_files.read_json(path)] == records
    write_records(path, records)
    assert [x[:2] for x in json_files.read_json(path)] == [
        (f"{path}, line {at + 1}", x) for at, x in enumerate(records)
    ]


@pytest.mark.parametrize("unit", ["some words ", "line\n", "x"])
def test_a_long_text_comes_in_bounded_pieces(tmp_path, unit):
    text = unit * (5 * text_files.PIECE // len(unit))
    (tmp_path / "a.txt").write_text(text)
    for pieces in (list(text_files.stream_document(tmp_path / "a.txt")), list(text_files.in_pieces(text))):
        assert "".join(pieces) == text
        assert max(map(len, pieces)) <= 2 * text_files.PIECE
        assert " " not in unit or all(piece.startswith(" ") for piece in pieces[1:])


def test_folders_and_globs(texts, tmp_path, caplog):
    folder = tmp_path / "data [old]"
    for name in ("sub", ".cache"):
        (folder / name).mkdir(parents=True)
    write_jsonl(folder / "sub" / "c.jsonl", ["three"])
    write_jsonl(folder / "a.jsonl", ["one"])
    write_jsonl(folder / ".cache" / "x.jsonl", ["hidden"])
    for name, content in (("b.txt", "two"), ("README.md", "About"), ("photo.png", "")):
        (folder / name).write_text(content)
    assert texts(folder) == ["one<eos>", "two<eos>", "three<eos>"]
    assert "2 of 5 files are not read as data" in caplog.text
    assert texts(tmp_path / "data*" / "**" / "*.jsonl") == ["one<eos>", "three<eos>"]
    assert [path.name for path in DataSource(folder, held_out=[DataSource(folder / "sub")]).files] == [
        "a.jsonl",
        "b.txt",
    ]
    with pytest.raises(Fp8Error, match="has no data files"):
        texts(tmp_path / "*.csv")


def test_a_mistyped_path_is_not_taken_for_a_hub_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ("owner/name", "owner/name:subset:test", "data/trian", "dat/train.jsonl", "train")
    assert [is_on_the_hub(type(tmp_path)(name)) for name in names] == [True, True, False, False, False]


def test_a_missing_extra_is_named(read, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "a.parquet").touch()
    with pytest.raises(Fp8Error, match=r"fp8cli\[datasets\].*pip install pyarrow"):
        read(tmp_path / "a.parquet")
