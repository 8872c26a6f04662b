import importlib.util
import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from fp8cli import Fp8Error
from fp8cli.data.examples import Classes
from tests.support import TEMPLATE, byte_tokenizer, chat, write_jsonl, write_records

RENDERED = "[user]Q<eos>\n[assistant]«A<eos>»\n"
CALL = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": '{"at": "Oslo"}'}}
TOOLS = [{"name": "sky"}]
WITH_TOOLS = [
    *chat("Q"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "wet"},
]
WITH_TOOLS += chat("", "A")[1:]


@pytest.fixture
def rendered(texts, tmp_path):
    return lambda *records, **settings: texts(write_records(tmp_path / "a.jsonl", records), **settings)


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"prompt": "2+2=", "completion": 4}, {}, "2+2=«4<eos>»"),
        ({"prompt": "", "completion": "AB"}, {}, "«AB<eos>»"),
        ({"input": "Q", "output": "A<eos>"}, {}, "Q«A<eos>»"),
        ({"prompt": "Q", "response": "A"}, {"layout": "chat"}, RENDERED),
        ({"prompt": chat("Q"), "completion": chat("", "A")[1:]}, {}, RENDERED),
        ({"question": "Q", "answer": "A"}, {}, RENDERED),
        ({"instruction": "Q", "input": "", "output": "A"}, {}, RENDERED),
        ({"instruction": "Q", "input": "I", "output": "A"}, {}, RENDERED.replace("Q", "Q\n\nI")),
        (
            {"instruction": "Q", "input": "I", "output": "A"},
            {"template": None},
            "### Instruction:\nQ\n\n### Input:\nI\n\n### Response:\n«A<eos>»",
        ),
        (
            {"instruction": "Q", "output": "A", "history": [["q", "a"]]},
            {},
            f"[user]q<eos>\n[assistant]a<eos>\n{RENDERED}",
        ),
        ({"messages": chat("Q", "A"), "prompt": "Q", "system": "S"}, {}, f"[system]S<eos>\n{RENDERED}"),
        ({"messages": json.dumps(chat("Q", "A"))}, {}, RENDERED),
        ({"messages": chat([{"type": "text", "text": "Q"}], "A")}, {}, RENDERED),
        ({"messages": chat("Q", "A", "Q", "A")}, {}, RENDERED * 2),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "content": "no", "weight": 0}, *chat("Q", "A")]},
            {},
            f"[user]Q<eos>\n[assistant]no<eos>\n{RENDERED}",
        ),
        ({"Body": "B", "text": "T"}, {"columns": ["text=body"]}, "B<eos>"),
        ({"de": "D", "en": "E", "text": "T"}, {"columns": ["prompt=de", "completion=en"]}, "D«E<eos>»"),
        ({"instruction": "Q", "output": "A", "text": "T"}, {"layout": "alpaca"}, RENDERED),
        ({"messages": chat("Q", "A"), "prompt": "x", "completion": "y"}, {"layout": "chat"}, RENDERED),
    ],
)
def test_the_loss_is_on_the_answers_alone(rendered, record, settings, expected):
    assert rendered(record, **settings) == [expected]


def test_messages_and_conversations_read_alike_whatever_else_the_rows_hold(rendered):
    records = [
        {"messages": chat("Q", "A"), "id": 1, "meta": None},
        {"conversations": sharegpt(("human", "Q"), ("gpt", "A")), "id": "two", "meta": {"a": [1]}},
        {"conversations": chat("Q", "A"), "id": [3.5], "source": True},
    ]
    assert rendered(*records) == [RENDERED] * 3


def test_a_blank_cell_does_not_change_which_columns_are_read(rendered):
    alpaca = [{"instruction": "", "input": "Q", "output": "A"}, {"instruction": "Q", "input": "", "output": "A"}]
    assert rendered(*alpaca) == [RENDERED] * 2
    pairs = [{"prompt": "Q", "completion": answer, "response": "unused"} for answer in ("", "A")]
    assert rendered(*pairs) == ["Q«A<eos>»"]


def test_text_beside_another_layout_is_trained_whole_and_says_so(rendered, caplog):
    assert rendered({"instruction": "Q", "output": "A", "text": "T"}) == ["T<eos>"]
    assert "--layout alpaca" in caplog.text


def test_tool_calls_are_learnt_and_their_results_are_not(rendered):
    call = json.dumps({"name": "sky", "arguments": {"at": "Oslo"}})
    turns = sharegpt(("human", "Q"), ("function_call", call), ("observation", "wet"), ("gpt", "A"))
    expected = (
        '[tools][{"name": "sky"}][user]Q<eos>\n[assistant]«sky{"at": "Oslo"}<eos>»\n[tool]wet<eos>\n'
        "[assistant]«A<eos>»\n"
    )
    records = [{"messages": WITH_TOOLS, "tools": TOOLS}, {"conversations": turns, "tools": json.dumps(TOOLS)}]
    assert rendered(*records) == [expected] * 2


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # Only the last answer gets a reasoning block.
            TEMPLATE.replace(
                "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}(){% endif %}{{ m.content }}"
            ),
            "[user]A<eos>\n[assistant]«A<eos>»\n[user]Q<eos>\n[assistant]«()B<eos>»\n",
        ),
        (  # The generation prompt opens a block that a finished answer lacks.
            TEMPLATE.replace("%}[assistant]{%", "%}[assistant]<think>{%"),
            "[user]A<eos>\n[assistant]«A<eos>»\n[user]Q<eos>\n[assistant]«B<eos>»\n",
        ),
        (  # A prefix moves to the last question.
            "{% for m in messages %}{% if m.role == 'user' %}{% if loop.revindex < 3 %}S:{% endif %}[{{ m.content }}]"
            "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}",
            "[A]«A<eos>»S:[Q]«B<eos>»",
        ),
        (  # No token ends a turn.
            "{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}"
            "{% if add_generation_prompt %}|assistant:{% endif %}",
            "|user:A|assistant:«A»|user:Q|assistant:«B<eos>»",
        ),
    ],
)
def test_answers_are_found_in_awkward_templates(rendered, template, expected):
    assert rendered({"messages": chat("A", "A", "Q", "B")}, template=template) == [expected]


@pytest.mark.parametrize(
    ("family", "has_tools"),
    [
        *(
            (family, True)
            for family in ("qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "deepseekv3", "gemma4_v9")
        ),
        *((family, False) for family in ("gemma3", "phi3", "mistral", "idefics3", "llava_next")),
    ],
)
def test_real_models_templates(rendered, family, has_tools):
    """The templates come from TRL's collection."""
    trl = importlib.util.find_spec("trl") or pytest.skip("needs TRL")
    template = (Path(trl.origin).parent / "chat_templates" / f"{family}.jinja").read_text()
    tokenizer = byte_tokenizer(chat_template=template, bos_token="<s>")
    tokenizer.add_tokens(sorted(set(re.findall(r"<[^\w\s/<][^\s<>{}]+>|<end_of_\w+>|<\w+\|>|</s>", template))))
    call, result = WITH_TOOLS[1:3]
    turns = [*chat("Q1"), *[call, {**result, "tool_call_id": "1"}] * has_tools, *chat("", "A1", "Q2", "A2")[1:]]
    (text,) = rendered({"messages": turns}, tokenizer=tokenizer, seq_len=4096)
    *calls, first, second = re.findall("«(.*?)»", text, re.DOTALL)
    assert ["Oslo" in call for call in calls] == [True] * has_tools
    assert re.search(r"A1\s?<.+>$", first) and re.search(r"A2\s?<.+>$", second, re.DOTALL)
    assert all(part in re.sub("«.*?»", "", text, flags=re.DOTALL) for part in ["Q1", "Q2", *["wet"] * has_tools])


def test_a_template_gets_the_date_on_which_the_run_began(rendered):
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b') }}{% endif %}" + TEMPLATE
    assert rendered({"messages": chat("Q", "A")}, template=template, day=7) == [f"07 Mar{RENDERED}"]


def test_a_tokenizer_without_offsets(rendered):
    tokenizer = ByT5Tokenizer()
    assert not tokenizer.is_fast
    assert rendered({"prompt": "Q:", "completion": "A"}, tokenizer=tokenizer) == ["Q:«A</s>»"]


@pytest.mark.hub
def test_smollm2s_own_template_and_tokens(rendered, read, tmp_path):
    tokenizer, messages = (
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
        chat("Hi", "Yes", "So", "No"),
    )
    (text,) = rendered({"messages": messages}, tokenizer=tokenizer)
    assert text.endswith(
        "assistant\n«Yes<|im_end|>»\n<|im_start|>user\nSo<|im_end|>\n<|im_start|>assistant\n«No<|im_end|>»\n"
    )
    tokens = read(tmp_path / "a.jsonl", tokenizer=tokenizer).store[0].tokens
    assert tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]

    (tmp_path / "long.txt").write_text(book := "".join(f"Line {at} of  a book,\n\n  and on. " for at in range(9000)))
    store = read(tmp_path / "long.txt", tokenizer=tokenizer, seq_len=1000).store
    pieces = [token for index in range(store.count) for token in store[index].tokens.tolist()]
    assert pieces == [*tokenizer(book).input_ids, tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"messages": [{"role": "robot", "content": "A"}]}, {}, "line 2, message 1: 'robot' is no role"),
        ({"messages": [*chat("Q"), {"role": "assistant"}]}, {}, "line 2, message 2: a message needs"),
        ({"messages": "Q"}, {}, "line 2: the messages must be JSON"),
        ({"messages": chat([{"type": "image"}], "A")}, {}, "line 2, message 1: .*not text"),
        ({"messages": WITH_TOOLS}, {"template": TEMPLATE.replace("m.tool_calls", "[]")}, "line 2: .*leaves tool calls"),
        (
            {"messages": chat("Q", "A", "Q", "A")},
            {"template": "{% if messages[2:] %}{{ raise_exception('Too long') }}{% endif %}" + TEMPLATE},
            r"line 2: the chat template refuses this chat \(Too long",
        ),
        ({"text": "T"}, {}, "line 2: this record has 'text', where the file's first one is chat"),
        ({"messages": chat("Q", "A")}, {"template": None}, "line 1 is a chat.*--chat-template"),
        ({"messages": chat("Q", "A")}, {"template": "{{ messages[0].content }}"}, "line 1: .*leaves an answer out"),
    ],
)
def test_bad_chats_name_file_and_line(rendered, record, settings, message):
    with pytest.raises(Fp8Error, match=f"a.jsonl, {message}"):
        rendered({"messages": chat("Q", "A")}, record, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "line 1: this record has messages as well as prompt and completion.*--layout"),
        ({"columns": ["text"]}, "ROLE=NAME"),
        ({"columns": ["promt=a"]}, "Did you mean 'prompt'"),
        ({"columns": ["text=absent"]}, r"needs absent \(from --column\)"),
        ({"layout": "labelled"}, "does not suit the task causal"),
    ],
)
def test_what_is_ambiguous_or_wrongly_named(rendered, settings, message):
    with pytest.raises(Fp8Error, match=message):
        rendered({"messages": chat("Q", "A"), "prompt": "x", "completion": "y"}, **settings)


def test_dropped_and_truncated_records_are_counted_aloud(rendered, read, tmp_path, caplog):
    pairs = [("ab", "cd"), ("a" * 8, "lost"), ("abcde", "fghij"), ("a", " "), ("b" * 9999, "lost")]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    assert rendered(*records, seq_len=8) == ["ab«cd<eos>»", "abcde«fgh»"]
    assert "dropped 2 of 5 records, whose answer starts beyond --seq-len. The first: " in caplog.text
    assert "dropped 1 of 5 records, which have no answer" in caplog.text
    assert f"truncated 1 of 5 records to --seq-len. The first: {tmp_path}/a.jsonl, line 3" in caplog.text
    facts = read(tmp_path / "a.jsonl", seq_len=8).facts()
    assert facts.items() >= {"records": 5, "dropped": 3, "truncated": 1, "samples": 2, "tokens": 13}.items()
    with pytest.raises(Fp8Error, match=r"1 dropped, whose answer starts beyond --seq-len\). Raise --seq-len"):
        rendered(records[1], seq_len=8)


def test_an_endless_chat_is_rendered_only_as_far_as_it_is_kept(rendered, caplog):
    template = "{% if messages[99:] %}{{ raise_exception('Too far') }}{% endif %}" + TEMPLATE
    (text,) = rendered({"messages": chat(*["Q", "A"] * 5000)}, template=template, seq_len=46)
    assert text == RENDERED * 2 and "truncated 1 of 1" in caplog.text


def test_a_long_text_is_cut_up_and_not_cut_short(texts, tmp_path, caplog):
    assert texts(write_jsonl(tmp_path / "a.jsonl", [" ", "abcdefghij"]), seq_len=4) == ["abcd", "efgh", "ij<eos>"]
    assert "dropped 1 of 2 records, whose text is empty" in caplog.text
    (tmp_path / "a.txt").write_text(book := "word " * 40_000)
    samples = texts(tmp_path / "a.txt", seq_len=333)
    assert "".join(samples) == f"{book}<eos>" and {len(sample) for sample in samples[:-1]} == {333}


def test_a_first_token_is_added_once(rendered):
    tokenizer = byte_tokenizer(bos_token="<s>", add_bos_token=True, chat_template="<s>" + TEMPLATE)
    assert rendered({"text": "a"}, {"text": "<s>a"}, tokenizer=tokenizer) == ["<s>a<eos>"] * 2
    assert rendered({"prompt": "Q", "completion": "A"}, tokenizer=tokenizer) == ["<s>Q«A<eos>»"]
    assert rendered({"messages": chat("Q", "A")}, tokenizer=tokenizer) == [f"<s>{RENDERED}"]


def test_labels_are_the_same_classes_in_any_format(read, tmp_path):
    records = [{"text": "a", "label": label} for label in (1, 0.0, "1", True, None)]
    (tmp_path / "a.csv").write_text("Text,Label\na,1.0\na, 0\na,1\na,TRUE\na,\n")
    corpora = [
        read(path, "classification") for path in (write_records(tmp_path / "a.jsonl", records), tmp_path / "a.csv")
    ]
    assert [corpora[0].store[index].labels.tolist() for index in range(4)] == [[0], [1], [0], [2]]
    assert corpora[0].facts() == corpora[1].facts()
    with pytest.raises(Fp8Error, match=r"line 1: the label 0\.5 is no class"):
        read(write_records(tmp_path / "a.jsonl", [{"text": "a", "label": 0.5}]), "classification")


@pytest.mark.parametrize(
    ("labels", "model_classes", "names", "outputs"),
    [
        (["spam", "ham"], [], ["ham", "spam"], [1, 0]),
        (["10", "9", "-1"], [], ["-1", "9", "10"], [2, 1, 0]),
        (["positive"], ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"], [1]),
        (["1", "0"], ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"], [1, 0]),
        (["0", "1"], ["1", "2"], ["0", "1"], [0, 1]),
    ],
)
def test_a_trained_classifier_keeps_its_classes(labels, model_classes, names, outputs):
    classes = Classes()
    for label in labels:
        classes.number("a.csv", label)
    classes.settle("a.csv", model_classes)
    assert (classes.names, classes.outputs) == (names, outputs)
    with pytest.raises(Fp8Error, match="line 3: the label 'eggs' is not in the training data"):
        classes.number("eval.csv, line 3", "eggs")
