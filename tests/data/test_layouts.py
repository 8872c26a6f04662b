import json

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from fp8cli import Fp8Error
from tests.support import TEMPLATE, byte_tokenizer, chat, write_jsonl

RENDERED = "[user]Q<eos>\n[assistant]«A<eos>»\n"
CALL = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": '{"at": "Oslo"}'}}
TOOLS = [{"name": "sky"}]
WITH_TOOLS = [
    *chat("Q"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "wet"},
]
WITH_TOOLS += chat("", "A")[1:]


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"prompt": "2+2=", "completion": 4}, {}, "2+2=«4<eos>»"),
        ({"prompt": "1/2=", "answer": 0.5}, {}, "1/2=«0.5<eos>»"),
        ({"question": "Q", "answer": False}, {}, RENDERED.replace("A", "false")),
        ({"prompt": "Q", "completion": {"a": "\u00e9"}}, {}, 'Q«{"a": "\u00e9"}<eos>»'),
        ({"prompt": "Q", "context": "C", "response": "A"}, {}, "Q\n\nC«A<eos>»"),
        ({"prompt": "Q", "input": "I", "output": "A"}, {"layout": "chat"}, RENDERED.replace("Q", "Q\n\nI")),
        ({"question": "Q", "input": "I", "context": "C", "answer": "A"}, {}, RENDERED.replace("Q", "Q\n\nI\n\nC")),
        ({"prompt": repr(chat("Q")), "completion": json.dumps(chat("", "A")[1:])}, {}, RENDERED),
        ({"messages": chat([{"type": "text", "value": "Q"}], [{"type": "output_text", "text": "A"}])}, {}, RENDERED),
        ({"messages": chat(["Q"], [{"type": "text", "content": "A"}])}, {}, RENDERED),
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
        '[tools][{"type": "function", "function": {"name": "sky"}}]'
        '[user]Q<eos>\n[assistant]«sky{"at": "Oslo"}<eos>»\n[tool]wet<eos>\n'
        "[assistant]«A<eos>»\n"
    )
    records = [{"messages": WITH_TOOLS, "tools": TOOLS}, {"conversations": turns, "tools": json.dumps(TOOLS)}]
    assert rendered(*records) == [expected] * 2


def test_a_template_gets_the_date_on_which_the_run_began(rendered):
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b') }}{% endif %}" + TEMPLATE
    assert rendered({"messages": chat("Q", "A")}, template=template, day=7) == [f"07 Mar{RENDERED}"]


def test_a_tokenizer_without_offsets(rendered):
    tokenizer = ByT5Tokenizer()
    assert not tokenizer.is_fast
    assert rendered({"prompt": "Q:", "completion": "A"}, tokenizer=tokenizer) == ["Q:«A</s>»"]
    tokenizer.chat_template = TEMPLATE.replace("<eos>{{ '\\n' }}", "</s>")
    messages = chat("Q", [{"text": "no", "weight": 0}, {"text": "A"}])
    assert rendered({"messages": messages}, tokenizer=tokenizer) == ["[user]Q</s>[assistant]no«A</s>»"]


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
    tokens = read(tmp_path / "a.jsonl", tokenizer=tokenizer)[0].tokens
    assert tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]

    (tmp_path / "long.txt").write_text(book := "".join(f"Line {at} of  a book,\n\n  and on. " for at in range(9000)))
    store = read(tmp_path / "long.txt", tokenizer=tokenizer, seq_len=1000).parts[0].store
    pieces = [token for index in range(store.count) for token in store[index].tokens.tolist()]
    assert pieces == [*tokenizer(book).input_ids, tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"messages": [{"role": "robot", "content": "A"}]}, {}, "line 2, message 1: 'robot' is no role"),
        ({"messages": [*chat("Q"), {"role": "assistant"}]}, {}, "line 2, message 2: a message needs"),
        ({"messages": "Q"}, {}, "line 2: the messages must be JSON"),
        ({"messages": chat([{"type": "file"}], "A")}, {}, "line 2, message 1: .*not text"),
        ({"messages": chat([{"type": "text"}], "A")}, {}, "line 2, message 1: .*not text"),
        ({"messages": chat("Q", "A"), "chat_template_kwargs": {"chat_template": "x"}}, {}, "line 2: .*cannot set"),
        ({"messages": chat("Q", "A"), "chat_template_kwargs": [1]}, {}, "line 2: .*must be an object"),
        ({"messages": chat("Q", "A"), "tools": [1]}, {}, "line 2: each of 'tools' must be an object"),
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
    cut = "truncated 1 of 5 records to --seq-len, and an answer that is cut does not teach the model to stop"
    assert f"{cut}. The first: {tmp_path}/a.jsonl, line 3" in caplog.text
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
