"""What precedes a learnt answer is the text that a server builds, and the answer ends in a token that stops it."""

import importlib.util
import itertools
import random
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.data.families import FAMILIES, tokenizer_for
from tests.support import TEMPLATE, byte_tokenizer, chat, marked_text, write_records

TOOL = {"name": "sky", "description": "The weather.", "parameters": {"type": "object", "properties": {}}}
WRAPPED = [{"type": "function", "function": TOOL}]
FIELDS = ("reasoning_content", "reasoning", "thinking")


def call(place):
    return {"id": "abcdefghi", "type": "function", "function": {"name": "sky", "arguments": {"at": place}}}


def answer(content, *places, **others):
    return {"role": "assistant", "content": content, **others} | (
        {"tool_calls": [*map(call, places)]} if places else {}
    )


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "abcdefghi"}


def learnt(texts):
    return [part for text in texts for part in re.findall("«(.*?)»", text, re.DOTALL)]


def random_chat(rng, has_tools):
    """Return a record as a user writes it, and its messages as a server passes them on. Each text is unique."""
    numbers, written, served = itertools.count(10), [], []

    def add(message):
        written.append(message)
        served.append(message)

    def add_answer(words, places):
        message = answer(words, *places) | ({"weight": 0} if rng.random() < 0.15 else {})
        thought, key = f"R{next(numbers)}", rng.choice([None, None, *FIELDS])
        written.append(message | ({key: thought} if key else {}))
        served.append(message | (dict.fromkeys(FIELDS, thought) if key else {}))

    if rng.random() < 0.5:
        add({"role": "system", "content": f"S{next(numbers)}"})
    for _ in range(rng.randint(1, 3)):
        add({"role": "user", "content": f"Q{next(numbers)}"})
        for _ in range(rng.randint(0, 2) * has_tools):
            places = [f"P{next(numbers)}" for _ in range(rng.randint(1, 2))]
            add_answer("", places)
            for _ in places:
                add(result(f"T{next(numbers)}"))
        add_answer(f"A{next(numbers)}", [])
    options = rng.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}, {"reasoning_effort": "high"}])
    return {"messages": written, "tools": [TOOL] * has_tools, "chat_template_kwargs": options}, served


@pytest.mark.parametrize("name", FAMILIES)
def test_each_answer_is_learnt_once_after_its_generation_prompt_and_up_to_a_stop(read, tmp_path, name):
    family, rng = FAMILIES[name], random.Random(name)
    tokenizer, chats = tokenizer_for(family.template), [random_chat(rng, bool(family.call_stop)) for _ in range(25)]
    corpus = read(write_records(tmp_path / "a.jsonl", [x for x, _ in chats]), tokenizer=tokenizer, seq_len=4096)
    assert set(tokenizer.convert_ids_to_tokens([*corpus.report.stop_tokens])) == {*family[1:]} - {None}
    samples, lost_reasoning = [corpus[index] for index in range(corpus.starts[-1])], 0
    for line, (record, served) in enumerate(chats, start=1):
        texts = [marked_text(x, tokenizer) for x in samples if x.location.endswith(f", line {line}")]
        found = [
            (re.sub("[«»]", "", x.string[: x.start()]), x[1]) for y in texts for x in re.finditer("(?s)«(.*?)»", y)
        ]
        answers = [at for at, x in enumerate(served) if x["role"] == "assistant" and "weight" not in x]
        if name == "deepseek-r1":  # Servers pass arguments on as text to a template that needs that.
            served = [with_arguments_as_text(message) for message in served]
        is_lost = False
        for at, (before, text) in zip(answers, found, strict=True):
            options = record["chat_template_kwargs"] | {"tools": WRAPPED if record["tools"] else None}
            assert before == tokenizer.apply_chat_template(
                served[:at], **options, add_generation_prompt=True, tokenize=False
            )
            stop = family.call_stop if "tool_calls" in served[at] else family.stop
            assert text.endswith(stop) and not any(x in text.removesuffix(stop) for x in family[1:] if x)
            own = re.findall(r"[RAP]\d\d", str([served[at].get(key) for key in ("thinking", "content", "tool_calls")]))
            is_lost |= (said := re.findall(r"[A-Z]\d\d", text)) != own
            assert said in (own, [x for x in own if x[0] != "R"])
            turn = before[before.rindex(re.findall(r"[QT]\d\d", before)[-1]) :] + text
            assert turn.count("<think>") == turn.count("</think>") <= 1
            assert turn.count("<|channel>") == turn.count("<channel|>") <= 1
        lost_reasoning += is_lost
    warned = [count.records for text, count in corpus.report.of_kind("warning").items() if "To learn it" in text]
    assert sum(warned) == lost_reasoning and (lost_reasoning == 0) == (name in ("gpt-oss", "deepseek-r1"))


def with_arguments_as_text(message):
    calls = [{"function": {"name": "sky", "arguments": str(x["function"]["arguments"]).replace("'", '"')}}
             for x in message.get("tool_calls", ())]  # fmt: skip
    return message | {"tool_calls": calls}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("qwen3", {}, "<think>\nR\n</think>\n\nFour.<|im_end|>"),
        ("qwen3.5", {}, "R\n</think>\n\nFour.<|im_end|>"),
        ("gemma4", {"enable_thinking": True}, "<|channel>thought\nR\n<channel|>Four.<turn|>"),
        ("glm", {}, "\n<think>R</think>Four.<|user|>"),
        (
            "gpt-oss",
            {},
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>",
        ),
        ("deepseek-r1", {}, "R\n</think>\n\nFour.<eos>"),
    ],
)
def test_reasoning_is_learnt_in_the_templates_form_however_it_is_written(rendered, caplog, name, options, expected):
    answers = [answer("Four.", **{key: "R"}) for key in FIELDS]
    answers += [answer("<think>R</think>Four."), answer("<thinking>\nR\n</thinking>\n\nFour.")]
    answers += [answer([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "Four."}])]
    records = [{"messages": [*chat("Q"), x, *chat("Q"), x], "chat_template_kwargs": options} for x in answers]
    texts = rendered(*records, tokenizer=tokenizer_for(FAMILIES[name].template))
    assert learnt(texts) == [expected] * 12 and "WARNING" not in caplog.text
    assert [text.count("R") for text in texts] == [1] * 12  # The second sample's history has lost its reasoning.


def test_a_template_without_reasoning_learns_inline_tags_and_names_a_field(rendered, caplog):
    texts = rendered(
        {"messages": chat("Q", "<think>R</think>A")}, {"messages": [*chat("Q"), answer("A", thinking="R")]}
    )
    assert learnt(texts) == ["<think>R</think>A<eos>", "A<eos>"]
    assert "in 1 of 2 records, the chat template leaves a reasoning field out" in caplog.text


def test_words_that_follow_a_result_inside_the_turn_are_learnt_and_its_header_is_not(rendered):
    record = {"messages": [*chat("Q"), answer("Wet.", "Oslo"), result("rain")]}
    record["chat_template_kwargs"] = {"enable_thinking": True}
    assert rendered(record, tokenizer=tokenizer_for(FAMILIES["gemma4"].template)) == [
        "<s><|think|><|turn>user\nQ<turn|>\n<|turn>assistant\n"
        '«<|tool_call>sky{"at": "Oslo"}<tool_call|><|tool_response>»'
        "response:rain<tool_response|>«Wet.<turn|>»\n"
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # Only the last answer gets a reasoning block.
            TEMPLATE.replace("{{ m.content }}", "{{ '()' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
            [
                "[user]A<eos>\n[assistant]«()A<eos>»\n",
                "[user]A<eos>\n[assistant]A<eos>\n[user]Q<eos>\n[assistant]«()B<eos>»\n",
            ],
        ),
        (  # The generation prompt opens a block that a finished answer lacks.
            TEMPLATE.replace("%}[assistant]{%", "%}[assistant]<think>{%"),
            [
                "[user]A<eos>\n[assistant]<think>«\n</think>\n\nA<eos>»\n",
                "[user]A<eos>\n[assistant]A<eos>\n[user]Q<eos>\n[assistant]<think>«\n</think>\n\nB<eos>»\n",
            ],
        ),
        (  # A prefix moves to the last question.
            "{% for m in messages %}{% if m.role == 'user' %}{% if loop.revindex < 3 %}S:{% endif %}[{{ m.content }}]"
            "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}",
            ["S:[A]«A<eos>»", "[A]A<eos>S:[Q]«B<eos>»"],
        ),
        (  # No token ends a turn.
            "{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}"
            "{% if add_generation_prompt %}|assistant:{% endif %}",
            ["|user:A|assistant:«A<eos>»", "|user:A|assistant:A|user:Q|assistant:«B<eos>»"],
        ),
        (  # The next answer is opened, whether asked for or not.
            "{% for m in messages %}<|h|>{{ m.role }}{{ m.content }}<|e|>{% endfor %}<|h|>assistant",
            ["<|h|>userA<|e|><|h|>assistant«A<|e|>»<|h|>userQ<|e|><|h|>assistant«B<|e|>»"],
        ),
        (  # The whole chat ends in a second token, which generation never reaches.
            "{% for m in messages %}{{ m.content }}<|e|>{% endfor %}{{ '<eos>' if not add_generation_prompt }}",
            ["A<|e|>«A<|e|>»Q<|e|>«B<|e|>»"],
        ),
    ],
)
def test_answers_are_found_in_awkward_templates(rendered, template, expected):
    assert rendered({"messages": chat("A", "A", "Q", "B")}, tokenizer=tokenizer_for(template)) == expected


def test_a_token_that_closes_each_of_several_calls_is_not_the_stop(rendered):
    template = TEMPLATE.replace(
        "{% endfor %}<eos>{{ '\\n' }}", "<|c|>{% endfor %}{{ '' if m.tool_calls else '<eos>' }}"
    )
    record = {"messages": [*chat("Q"), answer("", "a", "b")]}
    assert learnt(rendered(record, tokenizer=tokenizer_for(template))) == [
        'sky{"at": "a"}<|c|>sky{"at": "b"}<|c|><eos>'
    ]


def test_an_opening_greeting_is_learnt_if_the_template_can_prompt_for_it(rendered, caplog):
    record = {"messages": [answer("Hello."), *chat("Q", "A")]}
    assert learnt(rendered(record)) == ["Hello.<eos>", "A<eos>"]
    assert learnt(rendered(record, template="{{ messages[0].role[:0] }}" + TEMPLATE)) == ["A<eos>"]
    assert "has no generation prompt for an answer" in caplog.text


@pytest.mark.parametrize("reads", ["tool.function.name", "tool.name"])
def test_tools_work_with_and_without_their_wrapper(rendered, reads):
    template = "{% for tool in tools or [] %}{{ " + reads + " }}{% endfor %}" + TEMPLATE.partition("{% endif %}")[2]
    records = [{"messages": chat("Q", "A"), "tools": tools} for tools in ([TOOL], WRAPPED, TOOL)]
    assert rendered(*records, template=template) == ["sky[user]Q<eos>\n[assistant]«A<eos>»\n"] * 3


@pytest.mark.parametrize("prepends_a_space", [False, True])
def test_no_token_straddles_the_end_of_a_prompt(read, tmp_path, prepends_a_space):
    pieces = ["\u2581", *"QAB:", "\u2581A", "\u2581B"]
    backend = Tokenizer(models.BPE({x: at for at, x in enumerate(pieces)}, [("\u2581", "A"), ("\u2581", "B")]))
    scheme = {"prepend_scheme": "first" if prepends_a_space else "never"}
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(**scheme), decoders.Metaspace(**scheme)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{{ ': ' if m.role == 'user' else '<eos>' }}{% endfor %}"
    )
    messages = chat("Q", "A", "Q", "B")
    corpus = read(write_records(tmp_path / "a.jsonl", [{"messages": messages}]), tokenizer=tokenizer)
    assert corpus.starts[-1] == 2
    for sample, at in ((corpus[0], 1), (corpus[1], 3)):
        prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
        own = tokenizer.convert_tokens_to_ids([messages[at]["content"], "<eos>"])
        assert (sample.tokens.tolist(), sample.labels.tolist()) == (prompt + own, [-100] * len(prompt) + own)


def test_a_stop_token_inside_an_answer_is_named(rendered, caplog):
    assert learnt(rendered({"messages": chat("Q", "A<eos>")})) == ["A<eos>"] and not caplog.text
    rendered({"messages": chat("Q", "A<eos>B")}, tokenizer=byte_tokenizer(chat_template=TEMPLATE))
    assert "a stop token inside it" in caplog.text


@pytest.mark.parametrize(
    ("family", "stops"),
    [
        *((family, ["<|im_end|>"] * 3) for family in ("qwen2_5", "qwen3", "qwen3_5_think")),
        ("llama3_1", ["<|eot_id|>"] * 3),
        ("gptoss", ["<|call|>", "<|return|>", "<|return|>"]),
        ("glm4moe", ["<|observation|>", "<|user|>", "<|user|>"]),
        ("deepseekv3", ["<\uff5cend\u2581of\u2581sentence\uff5c>"] * 3),
        ("gemma4_v9", ["<|tool_response>", "<turn|>", "<turn|>"]),
        ("mistral_7b_v0_3", ["<eos>"] * 3),
        ("gemma3", ["<end_of_turn>"] * 2),
        ("phi3", ["<|end|>"] * 2),
        ("idefics3", ["<end_of_utterance>"] * 2),
        ("llava_next", ["</s>"] * 2),
    ],
)
def test_real_models_templates(rendered, family, stops):
    """The templates come from TRL's collection."""
    trl = importlib.util.find_spec("trl") or pytest.skip("needs TRL")
    tokenizer = tokenizer_for((Path(trl.origin).parent / "chat_templates" / f"{family}.jinja").read_text())
    calls = [answer("", "Oslo"), result("wet")] * (len(stops) - 2)
    texts = rendered(
        {"messages": [*chat("Q1"), *calls, answer("A1"), *chat("Q2", "A2")]}, tokenizer=tokenizer, seq_len=4096
    )
    for text, words, stop in zip(learnt(texts), ["Oslo", "A1", "A2"][-len(stops) :], stops, strict=True):
        assert re.findall("Oslo|wet|[QA][12]", text) == [words] and text.endswith(stop)
    assert all(part in texts[-1] for part in ["Q1", "Q2", *["wet"] * bool(calls)])
