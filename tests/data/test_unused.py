"""Everything in a record is used, named with its number of records, or refused."""

import logging
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fp8cli import Fp8Error
from fp8cli.data.report import MOST_NOTES
from tests.support import TEMPLATE, chat, write_records

QA = {"messages": chat("Q", "A")}
QUESTION, ANSWER = chat("Q", "A")
CALL = {"name": "sky", "arguments": {"at": "Oslo"}}


def without(role):
    return TEMPLATE.replace("m in messages", f"m in messages if m.role != '{role}'")


@pytest.mark.parametrize(
    ("extra", "settings", "named"),
    [
        ({"explanation": "Because."}, {}, "the column 'explanation' in 2 of 3 records"),
        ({"Messages": chat("Q", "B")}, {}, "the column 'Messages' in 2 of 3"),
        ({"label": "news", "weight": 2}, {}, "'label' in 2 of 3 records; the column 'weight' in 2 of 3"),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}, *QA["messages"]]}, {}, "'system', beside"),
        ({"messages": [QUESTION | {"name": "Q"}, ANSWER] * 2}, {}, "the message key 'name' in 2 of 3"),
        ({"messages": [QUESTION, ANSWER | {"value": "B"}]}, {}, "the message key 'value' in 2 of 3"),
        ({"messages": chat([{"text": "Q", "hint": "H"}], "A")}, {}, "the content key 'hint' in 2 of 3"),
        ({"messages": [QUESTION, ANSWER | {"tool_calls": [CALL | {"why": "W"}]}]}, {}, "the tool call key 'why'"),
        ({"chat_template_kwargs": {"effort": "high"}}, {}, "'effort' of chat_template_kwargs in 2 of 3"),
        ({"messages": chat("Q", "A", "And?")}, {}, "in 2 of 3 records, the messages after the last answer"),
        ({"messages": chat(None, "A")}, {}, "in 2 of 3 records, an answer is learnt after an empty prompt"),
        ({"system": "A"}, {"template": without("system")}, "in 2 of 3 records, .* a message from the system"),
        (
            {"messages": [QUESTION, ANSWER, {"role": "tool", "content": "A long and unique result."}, ANSWER]},
            {"template": without("tool")},
            "in 2 of 3 records, the chat template leaves out the text of a message from the tool",
        ),
        ({"tools": [{"name": "A"}]}, {"template": TEMPLATE.partition("{% endif %}")[2]}, "leaves out 'tools'"),
        (
            {"messages": chat("Q", "A longer answer.")},
            {"template": TEMPLATE.replace("m.content", "m.content | replace('longer', '')")},
            "leaves out a part of an answer",
        ),
        (
            {"messages": [QUESTION, ANSWER | {"tool_calls": [CALL]}]},
            {"template": TEMPLATE.replace("m.content", "m.content if not m.tool_calls")},
            "leaves out the words beside a tool call",
        ),
        (
            {"messages": [QUESTION, ANSWER | {"tool_calls": [CALL, CALL | {"arguments": {"at": "Rome"}}]}]},
            {"template": TEMPLATE.replace("m.tool_calls", "(m.tool_calls or [])[:1]")},
            "leaves out a tool call or its arguments",
        ),
    ],
)
def test_what_is_not_learnt_is_named_with_its_records(rendered, caplog, extra, settings, named):
    rendered(QA, QA | extra, QA | extra, **settings)
    (warning,) = caplog.messages
    assert re.search(named, warning) and warning.endswith("a.jsonl, line 2.")


def test_what_is_used_or_empty_raises_no_warning(rendered, caplog):
    template = "{{ effort }}" + TEMPLATE.replace("{{ m.content }}", "{{ m.name }}{{ m.content | tojson }}")
    messages = [QUESTION | {"name": "Ann", "content": 'a "b"\n\u00e9'}, ANSWER | {"refusal": None}]
    record = {"messages": messages, "system": "S", "note": "", "images": [], "chat_template_kwargs": {"effort": "low"}}
    (text,) = rendered(record, template=template)
    assert text.startswith('low[system]"S"<eos>\n[user]Ann"a') and not caplog.text


def test_bookkeeping_gets_one_short_line(rendered, caplog, tmp_path):
    caplog.set_level(logging.INFO, "fp8cli")
    rendered(QA | {"id": 0, "Source": "web"}, {"messages": [QUESTION | {"timestamp": 17}, ANSWER], "id": 1})
    line = f"{tmp_path}/a.jsonl: not needed: id (2), Source (1), timestamp (1)."
    assert [(x.levelname, x.message) for x in caplog.records] == [("INFO", line)]


def test_columns_are_counted_alike_in_every_format(read, tmp_path):
    records = [
        {"text": "a", "note": note, "scores": scores} for note, scores in (("n", [1.0]), ("", []), (None, [2.0]))
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("text,note,scores\na,n,[1.0]\na,,\na,,[2.0]\n")
    for path in (write_records(tmp_path / "a.jsonl", records), tmp_path / "a.parquet", tmp_path / "a.csv"):
        counts = {name: count.records for name, count in read(path).report.of_kind("unused").items()}
        assert counts == {"the column 'note'": 1, "the column 'scores'": 2}
    (tmp_path / "a.csv").write_text(",text,\n0,a,lost\n")
    assert list(read(tmp_path / "a.csv").report.of_kind("unused")) == ["the column 'Unnamed: 2'"]


def test_a_column_in_each_record_does_not_flood_the_report(read, tmp_path):
    corpus = read(write_records(tmp_path / "a.jsonl", [{"text": "a", f"key{at}": 1} for at in range(300)]))
    assert (len(corpus.report.notes), corpus.report.total("unused")) == (MOST_NOTES + 1, 300)


@pytest.mark.parametrize(
    ("record", "named", "method"),
    [
        ({"conversations": chat("Q"), "chosen": ANSWER, "rejected": ANSWER}, "'chosen' and 'rejected'", "dpo"),
        (QA | {"chosen": "A", "rejected": "B"}, "'chosen' and 'rejected'", "dpo"),
        ({"prompt": "Q", "Chosen": "A", "Rejected": "B"}, "preference pair", "dpo"),
        ({"prompt": "Q", "response": "A", "rejected_response": "B"}, "'rejected_response'", "dpo"),
        (QA | {"label": False}, "'label' marks answers as good or bad", "kto"),
        ({"prompt": "Q", "completion": "A", "label": "TRUE"}, "KTO", "kto"),
        ({"instruction": "Q", "output": "A", "kto_tag": 0}, "'kto_tag'", "kto"),
        (QA | {"images": ["a.png"]}, "'images'", "sft"),
        (QA | {"image_path": "a.png"}, "'image_path'", "sft"),
        ({"text": "A cat.", "image": {"path": "a.png"}}, "'image'", "sft"),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "a"}}], "A")}, "'image_url'", "sft"),
        ({"messages": [QUESTION | {"audio": "a.wav"}, ANSWER]}, "'audio'", "sft"),
    ],
)
def test_other_kinds_of_training_are_refused_by_name(rendered, record, named, method):
    for records in ([record], [QA, record]):
        with pytest.raises(Fp8Error, match=f"line {len(records)}.*{named}.*fp8 run -- trl {method} "):
            rendered(*records)


def test_the_chosen_answers_can_be_asked_for(rendered, caplog):
    record = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    assert rendered(record, columns=["completion=chosen"]) == ["Q«A<eos>»"] and "'rejected' in 1 of 1" in caplog.text
    record = {"chosen": chat("Q", "A"), "rejected": chat("Q", "B"), "messages": chat("Q", "C")}
    assert rendered(record, columns=["messages=chosen"]) == rendered(QA)
