import pytest

from fp8cli import Fp8Error
from tests.data.families import FAMILIES, tokenizer_for
from tests.support import chat

OFF = [
    *({name: False} for name in ("weight", "loss", "train", "training", "trainable", "learn", "label", "Loss")),
    *({name: 0} for name in ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")),
    *({"weight": value} for value in ("0", 0.0, "0.0", " false")),
    *({name: True} for name in ("masked", "mask", "ignore")),
    {"weight": 1, "loss": False},
]
ON = [{"weight": 1}, {"weight": "1"}, {"loss": True}, {"masked": False}, {"weight": None}]


def turn(content, **marks):
    return {"messages": [*chat("Q"), {"role": "assistant", "content": content, **marks}, *chat("Q", "A")]}


def around(first):
    return f"[user]Q<eos>\n[assistant]{first}\n[user]Q<eos>\n[assistant]«A<eos>»\n"


def test_every_spelling_marks_a_turn(rendered, caplog):
    assert rendered(*(turn("no", **marks) for marks in OFF)) == [around("no<eos>")] * len(OFF)
    assert rendered(*(turn("yes", **marks) for marks in ON)) == [around("«yes<eos>»")] * len(ON)
    assert not caplog.text


def test_every_spelling_marks_a_part(rendered):
    records = [turn([{"type": "text", "text": "a "}, {"text": "no ", **marks}, {"text": "a"}]) for marks in OFF]
    assert rendered(*records) == [around("«a »no «a<eos>»")] * len(OFF)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (turn([{"text": "no", "weight": 0}]), "no<eos>"),
        (turn([{"text": "yes"}, {"text": "no", "weight": 0}]), "«yes»no«<eos>»"),
        (turn([{"text": "no"}, {"text": "yes", "weight": 1}], weight=0), "no«yes<eos>»"),
        (turn("no, yes", train_detail=[{"begin_offset": 0, "end_offset": 3, "train": False}]), "no, «yes<eos>»"),
    ],
)
def test_a_parts_mark_overrules_its_turns(rendered, record, expected):
    assert rendered(record) == [around(expected)]


def test_parts_are_found_in_a_template_that_trims_and_moves_them(rendered):
    parts = [{"text": "<think> bad", "weight": 0}, {"text": " idea</think>\n a"}, {"text": "nd", "weight": 0}]
    tokenizer = tokenizer_for(FAMILIES["gpt-oss"].template)
    (text,) = rendered({"messages": chat("Q", parts)}, tokenizer=tokenizer)
    assert text.endswith("<|message|>»bad« idea<|end|><|start|>assistant<|channel|>final<|message|> a»nd«<|return|>»")


def test_a_record_that_is_marked_whole_is_dropped_and_counted(rendered, caplog):
    records = [{"prompt": "Q", "completion": answer, "weight": weight} for answer, weight in (("no", 0), ("A", 1))]
    assert rendered(*records) == ["Q«A<eos>»"]
    assert "dropped 1 of 2 records, whose 'weight' says not to learn them" in caplog.text
    assert "not used" not in caplog.text


def test_marks_that_cannot_be_obeyed_are_named(rendered, caplog):
    record = turn("yes", weight=0.5)
    record["messages"][0]["train"] = True
    assert rendered(record) == [around("«yes<eos>»")]
    assert "a weight other than 0 or 1" in caplog.text and "not the assistant's is marked as learnt" in caplog.text


@pytest.mark.parametrize("marks", [{"mask": 0}, {"weight": "low"}, {"weight": -1}, {"loss": [0]}])
def test_an_unclear_mark_is_refused(rendered, marks):
    with pytest.raises(Fp8Error, match=f"line 1, message 2: cannot tell whether '{next(iter(marks))}'"):
        rendered(turn("A", **marks))


def test_a_learnt_part_in_an_unlearnt_turn_with_reasoning_is_refused(rendered):
    with pytest.raises(Fp8Error, match="leaves its reasoning or tool calls unclear"):
        rendered(turn([{"text": "yes", "weight": 1}], weight=0, thinking="R"))
