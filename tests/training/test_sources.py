"""Several sources, their weights, and what a dry run says of them."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from fp8cli.data import loading
from fp8cli.hf.loading import build_model
from fp8cli.training.batching.packing import Packing, set_up_packing
from fp8cli.training.batching.weightless import will_pack
from fp8cli.training.step.stepper import Stepper
from tests.data.families import FAMILIES
from tests.support import TEMPLATE, byte_tokenizer, chat, read_run, save_folder, small_model, write_jsonl, write_records

QUICK = ["--recipe", "bf16", "--no-compile"]


@pytest.fixture
def batches(monkeypatch):
    """The micro-batches that runs train on."""
    seen = []

    def step(stepper, own, lr, original=Stepper.step):
        seen.extend(own)
        return original(stepper, own, lr)

    monkeypatch.setattr(Stepper, "step", step)
    return seen


def test_repeated_flags_add_sources(fp8, llama_folder, tmp_path):
    names = [write_jsonl(tmp_path / f"{name}.jsonl", [name * 5] * at).name for at, name in enumerate("abcd", start=1)]
    flags = [x for flag, name in zip(["--data"] * 2 + ["--eval-data"] * 2, names, strict=True) for x in (flag, name)]
    assert "same data" not in fp8("train", llama_folder, *flags, *QUICK, "-o", "run").stderr
    record, _ = read_run(tmp_path / "run")
    assert (record["data"]["records"], record["eval_data"]["records"]) == (3, 7)
    assert record["config"]["data"] == [{"path": "a.jsonl", "weight": 1.0}, {"path": "b.jsonl", "weight": 1.0}]
    assert "finished already" in fp8("train", llama_folder, *flags, "--resume", "-o", "run").stdout


def test_a_weight_is_the_passes_over_a_source_in_an_epoch(fp8, fails, llama_folder, batches, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "a.jsonl", [f"a{at:02}" for at in range(4)])
    write_jsonl(tmp_path / "b.jsonl", [f"b{at:02}" for at in range(40)])
    config = "data: [{path: a.jsonl, weight: 2.5}, {path: b.jsonl, weight: 0.25}]\nseq-len: 8\nbatch-size: 2\n"
    (tmp_path / "run.yaml").write_text(config)
    train = ["train", llama_folder, "--config", "run.yaml", *QUICK, "--save-every", 2, "-o", "run"]
    shown = fp8(*train, "--dry-run").stdout
    assert "10 samples, 40 tokens at weight 2.5, 50% of all" in shown and "Steps     5," in shown
    assert "The first sample (b.jsonl, line 1)" in shown

    monkeypatch.setattr(loading, "tokenize_source", None)  # From here on, all is in the cache.
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "finish", None)
        fails(*train)
    counts = Counter(
        re.findall(r"[ab]\d\d", "".join(byte_tokenizer().batch_decode(torch.cat([x.input_ids for x in batches]))))
    )
    assert sorted(count for text, count in counts.items() if text[0] == "a") == [2, 2, 3, 3]
    drawn = [int(text[1:]) for text in counts.elements() if text[0] == "b"]
    assert len(set(drawn)) == len(drawn) == 10 and {at % 2 for at in drawn} == {0, 1} and max(drawn) > 30

    assert "their weights" in fails("train", "--resume", "-o", "run", "--data", "a.jsonl", "--data", "b.jsonl", code=2)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    fp8("train", "--resume", "-o", "../run")
    assert batches[-1].input_ids.equal(batches[4].input_ids) and len(batches) == 6


def test_data_that_is_given_twice_and_a_tokenizer_that_cannot_end_are_warned_of(fp8, llama_folder, data, tmp_path):
    (tmp_path / "copy.json").write_text(json.dumps([json.loads(line) for line in data.read_text().splitlines()]))
    said = fp8("train", llama_folder, "--data", data, "--data", data, "--eval-data", "copy.json", "--dry-run").stderr
    assert "--eval-data copy.json has the same data as --data" in said and "learnt twice" in said
    assert "no end token" not in said
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = None
    tokenizer.save_pretrained(shutil.copytree(llama_folder, tmp_path / "model"))
    assert "no end token" in fp8("train", "model", "--data", data, "--dry-run").stderr


def test_a_dry_run_shows_every_sample_of_a_chat_and_what_is_not_used(fp8, chat_folder, tmp_path):
    (tmp_path / "t.jinja").write_text(FAMILIES["deepseek-r1"].template)
    write_records(tmp_path / "a.jsonl", [{"messages": chat("Q", "<think>R</think>A", "Q", "B"), "why": "W"}])
    result = fp8("train", chat_folder, "--data", "a.jsonl", "--chat-template", "t.jinja", "--dry-run")
    assert re.findall(r"loss \| (\w+)", result.stdout) == ["R", "A", "B"] and "Stops on  <eos>\n" in result.stdout
    assert "the column 'why' in 1 of 1 records" in result.stderr


def test_a_template_comes_from_another_models_folder(fp8, fails, llama_folder, chats, tmp_path):
    templates = {"default": TEMPLATE.replace("<eos>", "<|end|>"), "tool_use": TEMPLATE}
    byte_tokenizer(chat_template=templates, extra_special_tokens=["<|end|>"]).save_pretrained(tmp_path / "other")
    train = ["train", llama_folder, "--data", chats, *QUICK, "--steps", 1, "--chat-template"]
    assert "will learn as plain text: <|end|>" in fp8(*train, "other", "-o", "run").stderr
    assert AutoTokenizer.from_pretrained(tmp_path / "run").chat_template == templates
    assert "has no chat template" in fails(*train, llama_folder)
    assert "No such file" in fails(*train, "other/absent")


@pytest.mark.hub
def test_a_template_comes_from_the_hub(fp8, chats):
    flags = ["--chat-template", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dry-run"]
    result = fp8("train", save_folder(small_model(max_position_embeddings=256), "model"), "--data", chats, *flags)
    assert "named SmolLM" in result.stdout and "plain text: <|im_start|>, <|im_end|>" in result.stderr


def test_rows_of_tokens_train_and_an_unknown_token_is_refused(fp8, fails, llama_folder, batches, tmp_path):
    write_records(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])
    fp8("train", llama_folder, "--data", "a.jsonl", *QUICK)
    assert (batches[0].input_ids.tolist(), batches[0].labels.tolist()) == ([[5, 6, 7]], [[-100, -100, 7]])
    write_records(tmp_path / "a.jsonl", [{"input_ids": [5, 6]}, {"input_ids": [5, 6], "labels": [5, 257]}])
    assert re.search("line 2: .* token 257", fails("train", llama_folder, "--data", "a.jsonl"))


def test_a_model_that_cannot_pack_gets_its_true_steps_and_batches_of_like_lengths(fp8, batches, tmp_path):
    save_folder(small_model("bloom", head_dim=...), tmp_path / "model")
    write_jsonl(tmp_path / "a.jsonl", ["x" * length for length in np.random.default_rng(0).integers(1, 60, 40)])
    train = ["train", "model", "--data", "a.jsonl", "--seq-len", 64, *QUICK]
    assert re.search("Steps     10, .*grouped by length", fp8(*train, "--dry-run").stdout)
    fp8(*train)
    assert len(batches) == 10 and sum(x.tokens for x in batches) > 0.88 * sum(x.input_ids.numel() for x in batches)


@pytest.mark.parametrize("task", ["causal", "classification"])
def test_a_compiled_model_that_does_not_pack_gets_a_few_widths(fp8, batches, tmp_path, device, task, monkeypatch):
    if device == "cpu":  # Only the shapes are at stake here.
        monkeypatch.setattr(torch, "compile", lambda function: function)
    save_folder(small_model("bloom", head_dim=..., max_position_embeddings=128), tmp_path / "model")
    records = [{"text": "x" * length, "label": length % 2} for length in range(1, 127, 3)]
    write_records(tmp_path / "a.jsonl", records)
    fp8("train", "model", "--data", "a.jsonl", "--task", task, "--seq-len", 128, "--compile", "--include", "*dense")
    assert {x.input_ids.shape for x in batches} == {(4, width) for width in (16, 32, 64, 128)}
    assert device == "cpu" or batches[0].input_ids.shape[1] == 128  # The first step measures the memory.


@pytest.mark.parametrize(("model_type", "packs"), [("openai-gpt", False), ("gptj", True), ("mamba", False)])
def test_packing_is_known_without_the_weights(model_type, packs):
    changes = {"gptj": {"rotary_dim": 8}}.get(model_type, {})
    model = small_model(model_type, head_dim=..., **changes)
    assert will_pack(build_model(model.config, "meta", torch.bfloat16), 32) is packs
    assert (set_up_packing(model, 32) is not Packing.NONE) is packs
