"""Evaluation during training: the held-out loss, the best step, patience and sample prompts."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8cli.training.evaluation import evaluator
from tests.support import (
    TEMPLATE,
    answer_loss,
    chat,
    course,
    read_jsonl,
    read_run,
    save_folder,
    small_model,
    small_moe,
    tensors_in,
    write_records,
)


@pytest.fixture(autouse=True)
def _short_answers(monkeypatch):
    monkeypatch.setattr(evaluator, "MOST_NEW_TOKENS", 12)


@pytest.fixture
def other(tmp_path):
    """Its loss falls while the model learns the letters, and rises once it learns the training data's one answer."""
    return write_records(tmp_path / "other.jsonl", [{"messages": chat("Day 1", "drain. tie It")}])


def evaluations(folder):
    return {line["step"]: line["eval_loss"] for line in read_run(folder)[1] if "eval_loss" in line}


def loss_of(folder, chats):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return answer_loss(model, AutoTokenizer.from_pretrained(folder), chats)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("dense", ["--recipe", "delayed"]),
        ("dense", ["--fuse", "--activation-checkpointing", "--lora", 2, "--lora-dropout", 0.2]),
        ("experts", ["--lora", 2]),
    ],
    ids=["delayed", "fused", "experts"],
)
def test_evaluating_changes_no_training_loss(fp8, chats, other, tmp_path, kind, flags, device):
    """A bf16 model is rounded for each evaluation on a CPU, which trains it in float32."""
    model = small_moe() if kind == "experts" else small_model(attention_dropout=0.1 * (device == "cpu"))
    base = save_folder(model.bfloat16(), tmp_path / "base", chat_template=TEMPLATE)
    (tmp_path / "prompts.txt").write_text("Day 3\n")
    command = ["train", base, "--data", chats, "--steps", 3 if device == "cpu" else 9, "--lr", 3e-3, "--layers", "all"]
    fp8(*command, *flags, "-o", "plain")
    every = ["--eval-every", 1 if device == "cpu" else 4]
    fp8(*command, *flags, "-o", "run", "--eval-data", other, *every, "--sample-prompts", "prompts.txt")
    assert len(evaluations(tmp_path / "run")) == 3 and read_run(tmp_path / "run")[0]["fp8_layers"] > 8
    if device == "cuda":  # a GPU's attention adds up its gradients in no fixed order
        assert torch.allclose(*(torch.tensor(course(tmp_path / name)) for name in ("run", "plain")), rtol=0.02)
        return
    assert course(tmp_path / "run") == course(tmp_path / "plain")
    torch.testing.assert_close(tensors_in(tmp_path / "run"), tensors_in(tmp_path / "plain"), rtol=0, atol=0)


def test_the_held_out_loss_is_that_of_the_weights_as_they_would_be_saved(fp8, chats, other, tmp_path):
    base = save_folder(small_model(initializer_range=0.2).bfloat16(), tmp_path / "base", chat_template=TEMPLATE)
    flags = ["--eval-data", other, "--eval-every", 2, "--save-every", 2, "--tracker", "tensorboard"]
    said = fp8("train", base, "--data", chats, "--steps", 3, "--lr", 3e-3, *flags, "-o", "run").stderr
    fp8("export", "run/checkpoints/step-2", "-o", "second")
    found = evaluations(tmp_path / "run")
    assert found == pytest.approx({2: loss_of("second", other), 3: loss_of("run", other)}, rel=2e-6)
    assert f"Step 2: held-out loss {found[2]:.4f}" in said and read_run(tmp_path / "run")[0]["eval_loss"] == found[3]
    logged = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("eval_loss")
    assert {x.step: x.value for x in logged} == pytest.approx({0: loss_of(base, other), **found})


@pytest.mark.slow
def test_the_best_step_is_kept_and_patience_ends_the_run_also_across_stops(
    fp8, train, stop_at, other, tmp_path, device
):
    command = [*train, "--steps", 40, "--lr", 1e-2, "--recipe", "bf16", "--no-compile", "--keep-checkpoints", 1]
    command += ["--eval-data", other, "--eval-every", 2, "--keep-best", "--patience", 2]
    result = fp8(*command, "-o", "run")
    (record, lines), found = read_run(tmp_path / "run"), evaluations(tmp_path / "run")
    best = min(found, key=found.get)
    assert record["best_step"] == record["saved_step"] == best and len(lines) == record["last_step"] == best + 4 < 40
    assert (
        record["eval_loss"]
        == found[best]
        == pytest.approx(loss_of("run", other), rel=1e-5 if device == "cpu" else 2e-2)
    )
    assert "Stopping early" in result.stderr and f"Best step: {best}," in result.stdout
    assert not (tmp_path / "run" / "checkpoints").exists()
    if device == "cuda":
        return
    # Each of these stops cuts an evaluation short.
    stop_at(best, *command, "-o", "stopped")
    stop_at(best + 2, "train", "--resume", "-o", "stopped")
    assert f"its best checkpoint, of step {best}" in fp8("export", "stopped", "-o", "early").stderr
    assert loss_of("early", other) == pytest.approx(found[best], rel=2e-2)
    stop_at(best + 4, "train", "--resume", "-o", "stopped")
    lost = shutil.copytree(tmp_path / "stopped", tmp_path / "lost")
    fp8("train", "--resume", "-o", "stopped")
    assert evaluations(tmp_path / "stopped") == found and course(tmp_path / "stopped") == course(tmp_path / "run")
    torch.testing.assert_close(tensors_in(tmp_path / "stopped"), tensors_in(tmp_path / "run"), rtol=0, atol=0)

    shutil.rmtree(lost / "checkpoints" / f"step-{best:06}")
    assert "are lost, so the last ones are saved" in fp8("train", "--resume", "-o", lost).stderr
    assert read_run(lost)[0]["eval_loss"] == found[best + 4]
    # The saved weights are the best step's, so an extension goes on from there, and keeps them if it finds no better.
    assert f"Resuming after step {best}." in fp8("train", "--resume", "-o", "run", "--steps", 41).stderr
    assert read_run(tmp_path / "run")[0]["eval_loss"] == min(evaluations(tmp_path / "run").values()) <= found[best]


def test_prompts_are_answered_as_the_saved_model_answers_them(fp8, train, stop_at, tmp_path, device):
    messages = [{"role": "system", "content": "Be brief."}, *chat("Day 2")]
    write_records(tmp_path / "prompts.jsonl", [{"prompt": "Day 1?"}, {"messages": [*messages, chat("", "No.")[1]]}])
    flags = ["--steps", 24, "--lr", 1e-2, "--recipe", "bf16", "--no-compile", "--eval-every", 12, "-o", "run"]
    stop_at(13, *train, *flags, "--sample-prompts", "prompts.jsonl")
    fp8("train", "--resume", "-o", "run")
    samples = read_jsonl(tmp_path / "run" / "samples.jsonl")
    assert [x["step"] for x in samples] == [0, 0, 12, 12, 24, 24] and samples[0]["prompt"] == "Day 1?"
    assert samples[-2]["answer"] == "It rained." != samples[0]["answer"]
    tokenizer = AutoTokenizer.from_pretrained("run")
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    answer = AutoModelForCausalLM.from_pretrained("run").generate(**inputs, max_new_tokens=12)[0, len(inputs[0]) :]
    assert tokenizer.decode(answer).removesuffix("<eos>") == samples[-1]["answer"]
    fp8("export", "run", "-o", "out")
    assert not (tmp_path / "out" / "samples.jsonl").exists()


def test_a_fraction_is_held_out_and_recorded(fp8, train, stop_at, tmp_path):
    stop_at(1, *train, "--steps", 2, "--eval-fraction", 0.25, "--recipe", "bf16", "-o", "run")
    fp8("train", "--resume", "-o", "run")
    record = read_run(tmp_path / "run")[0]
    assert [record[name]["records"] for name in ("data", "eval_data")] == [18, 6]
    assert record["eval_loss"] < record["initial_eval_loss"] and record["best_step"] == 2


def test_a_users_own_samples_file_is_not_taken_for_a_runs(fp8, fails, train, tmp_path):
    command = [*train, "--steps", 1, "--recipe", "bf16", "-o", "run"]
    fp8(*command)
    (tmp_path / "run" / "samples.jsonl").write_text(json.dumps({"prompt": "mine"}))
    for more in (["--overwrite"], ["--resume", "--steps", 2]):
        assert "holds samples.jsonl" in fails(*command, *more, "--sample-prompts", "run/samples.jsonl")


@pytest.mark.parametrize(
    ("flags", "message", "code"),
    [
        (["--keep-best", "--eval-fraction", 0.1], "--keep-best needs --eval-every", 2),
        (["--patience", 2, "--eval-every", 1, "--sample-prompts", "a.txt"], "--patience needs", 2),
        (["--eval-every", 2], "--eval-every needs --eval-data", 2),
        (["--eval-fraction", 0.1, "--eval-data", "a.txt"], "not both", 2),
        (["--eval-fraction", 10], "must be below 1", 2),
        (["--sample-prompts", "absent.txt"], "absent.txt", 1),
        (["--sample-prompts", "empty.txt"], "has no prompts", 1),
        (["--sample-prompts", "long.txt"], "long.txt, line 3: this prompt has 223 tokens", 1),
        (["--sample-prompts", "odd.jsonl"], "odd.jsonl, line 1 has no prompt", 1),
    ],
)
def test_bad_options_are_refused_before_the_weights_load(fails, train, tmp_path, flags, message, code):
    for name, text in {"empty.txt": "\r\n", "long.txt": f"a\r\n\r\n{'a' * 204}\r\n", "odd.jsonl": '{"q": 1}'}.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig")
    assert message in fails(*train, *flags, "--dry-run", code=code)
