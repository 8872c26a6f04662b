"""--add-token, and the export of adapters that others trained with added tokens."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSeq2SeqLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from tests.support import (
    TEMPLATE,
    answer_loss,
    byte_tokenizer,
    chat,
    logits_of,
    read_run,
    save_folder,
    small_model,
    small_vision_model,
    sqnr,
    tensors_in,
    write_records,
)
from tests.training.test_tasks import PAIRS, REVIEWS, classify, tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS = ["--add-token", "<up>", "--add-token", "<down>"]
IDS = (5, 257, 9, 258, 40)


@pytest.fixture
def marked(tmp_path):
    return write_records(tmp_path / "marked.jsonl", [{"messages": chat(f"<up> {x}", "<down>!")} for x in range(4)])


def base_folder(tmp_path, **settings):
    return save_folder(small_model(initializer_range=0.1, **settings), tmp_path / "base", chat_template=TEMPLATE)


@pytest.mark.parametrize("rows", [257, 272], ids=["full", "spare rows"])
def test_a_new_row_starts_as_the_mean_of_its_spelling_and_no_other_changes(fp8, marked, tmp_path, rows):
    base = base_folder(tmp_path, vocab_size=rows)
    fp8("train", base, "--data", marked, *TOKENS, "--steps", 1, "--lr", 0, "--recipe", "bf16", "-o", "run")
    old, new, spelling = tensors_in(base), tensors_in(tmp_path / "run"), byte_tokenizer()("<down>").input_ids
    for key in (EMBEDDING, HEAD):
        assert len(new[key]) == max(rows, 259) and new[key][:257].equal(old[key][:257])
        assert new[key][259:].equal(old[key][259:]) and torch.allclose(new[key][258], old[key][spelling].mean(0))
    tokenizer = AutoTokenizer.from_pretrained("run")
    assert tokenizer("a<up><down>").input_ids[1:] == [257, 258]
    assert tokenizer.decode([258], skip_special_tokens=True) == "<down>" and tokenizer.chat_template == TEMPLATE


def test_a_template_in_the_tokenizers_config_is_kept(fp8, marked, tmp_path):
    base = base_folder(tmp_path)
    (base / "chat_template.jinja").unlink()
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    fp8("train", base, "--data", marked, *TOKENS, "--steps", 1, "--lora", 2, "--recipe", "bf16", "-o", "run")
    fp8("export", "run", "-o", "out")
    assert {AutoTokenizer.from_pretrained(folder).chat_template for folder in ("run", "out")} == {TEMPLATE}


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("lora", [[], ["--lora", 2]], ids=["full", "lora"])
def test_new_tokens_are_trained_and_exported(fp8, marked, tmp_path, is_tied, lora, device):
    base = base_folder(tmp_path, tie_word_embeddings=is_tied)
    flags = ["--data", marked, "--eval-data", marked, "--steps", 2, "--lr", 1e-2, "--layers", "all", "--no-compile"]
    fp8("train", base, *flags, *TOKENS, *lora, "-o", "run")
    record, tokenizer = read_run(tmp_path / "run")[0], AutoTokenizer.from_pretrained("run")
    trained = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained("run")
    close = pytest.approx(record["eval_loss"], rel=1e-5 if device == "cpu" else 3e-2)
    assert answer_loss(trained, tokenizer, marked) == close
    fp8("export", "run", "-o", "out")
    merged = AutoModelForCausalLM.from_pretrained("out")
    assert (
        sqnr(logits_of(merged, IDS), logits_of(trained, IDS)) > 35 and len(AutoTokenizer.from_pretrained("out")) == 259
    )
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == is_tied
    start = tensors_in(base)[EMBEDDING if is_tied else HEAD][byte_tokenizer()("<down>").input_ids].mean(0)
    assert (merged.lm_head.weight[258] - start).abs().mean() > 5e-3
    if lora and device == "cpu":
        fp8("train", "run", *flags, "--steps", 1, "--add-token", "<more>", "-o", "more")
        assert read_run(tmp_path / "more")[0]["trained_tokens"] == [257, 258, 259]
        assert read_run(tmp_path / "more")[0]["fused_loss"]
        fp8("train", "run", *flags, "--steps", 1, "-o", "same")
        assert read_run(tmp_path / "same")[0]["initial_eval_loss"] == close


@pytest.mark.slow
def test_other_kinds_of_model_take_tokens(fp8, data, tmp_path):
    flags = ["--steps", 2, "--lr", 1e-2, "--recipe", "bf16", "--save-every", 2]
    pairs, reviews = write_records(tmp_path / "pairs.jsonl", PAIRS), write_records(tmp_path / "reviews.jsonl", REVIEWS)
    tokens = ["--add-token", "review", "--add-token", "film"]
    fp8("train", tiny("t5", tmp_path / "t5"), "--data", pairs, *flags, *tokens, "--lora", 2, "-o", "a")
    fp8("export", "a", "-o", "a-out")
    inputs = dict.fromkeys(("input_ids", "decoder_input_ids"), torch.tensor([[260, 259, 5]]))
    merged, adapted = AutoModelForSeq2SeqLM.from_pretrained("a-out"), AutoPeftModelForSeq2SeqLM.from_pretrained("a")
    assert sqnr(merged.float()(**inputs).logits, adapted(**inputs).logits) > 35

    fp8("train", tiny("marian", tmp_path / "marian"), "--data", pairs, *flags, *tokens, "-o", "b")
    assert AutoModelForSeq2SeqLM.from_pretrained("b").final_logits_bias.shape == (1, 261)

    bert = tiny("bert", tmp_path / "bert")
    for name, lora in (("c", ["--lora", 2]), ("d", [])):
        fp8("train", bert, "--data", reviews, "--eval-data", reviews, *flags, *tokens, *lora, "-o", name)
        fp8("export", f"{name}/checkpoints/step-000002", "-o", f"{name}-out")
        assert classify(f"{name}-out", REVIEWS)[0] == pytest.approx(read_run(tmp_path / name)[0]["eval_loss"], rel=2e-2)
    fp8("train", "c", "--data", reviews, "--eval-data", reviews, *flags, "-o", "e")
    assert read_run(tmp_path / "e")[0]["initial_eval_loss"] == pytest.approx(read_run(tmp_path / "c")[0]["eval_loss"])

    towers = save_folder(small_vision_model("gemma3"), tmp_path / "towers")
    fp8("train", towers, "--data", data, *flags, *(x for n in range(9) for x in ("--add-token", f"<{n}>")), "-o", "f")
    assert (
        AutoModelForCausalLM.from_pretrained("f").lm_head.out_features == len(AutoTokenizer.from_pretrained("f")) > 264
    )


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [257, 258]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=["frozen", "both", "one", "rows", "factors"],
)
def test_other_peoples_adapters_with_added_tokens_merge_and_train(fp8, marked, tmp_path, is_tied, settings):
    base, tokenizer = base_folder(tmp_path, tie_word_embeddings=is_tied), byte_tokenizer(chat_template=TEMPLATE)
    tokenizer.add_tokens(["<up>", "<down>"])
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["up_proj"], **settings}))
    for parameter in (x for x in adapted.parameters() if x.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "theirs")
    fp8("export", "theirs", "-o", "out")
    assert sqnr(logits_of(AutoModelForCausalLM.from_pretrained("out"), IDS), logits_of(adapted, IDS)) > 35
    assert AutoTokenizer.from_pretrained("out")("<down>").input_ids == [258]

    flags = ["--data", marked, "--eval-data", marked, "--steps", 1, "--lr", 0, "--recipe", "bf16"]
    fp8("train", "theirs", *flags, "-o", "run")
    assert read_run(tmp_path / "run")[0]["eval_loss"] == pytest.approx(
        answer_loss(adapted, tokenizer, marked), rel=1e-5
    )
    fp8("export", "run", "-o", "again")
    assert sqnr(logits_of(AutoModelForCausalLM.from_pretrained("again"), IDS), logits_of(adapted, IDS)) > 35


def test_what_cannot_work_is_refused(fp8, fails, marked, tmp_path):
    command = ["train", base_folder(tmp_path), "--data", marked, "--steps", 1, "--recipe", "bf16", "--lora", 2]
    assert "is empty" in fails(*command, "--add-token", " ", code=2)
    assert "has an adapter already" in fails(*command, *TOKENS, "--lora-targets", "lm_head", "--dry-run", code=2)
    (tmp_path / "whole.json").write_text(json.dumps({"modules_to_save": ["embed_tokens", "lm_head"]}))
    fp8(*command, *TOKENS, "--lora-config", "whole.json", "-o", "run")
    assert read_run(tmp_path / "run")[0]["trained_tokens"] == []
    (tmp_path / "run" / "tokenizer_config.json").unlink()
    assert "Save its tokenizer there" in fails("export", "run", "-o", "out")
