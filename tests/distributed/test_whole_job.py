"""Evaluation, new tokens, LoRA settings, extension and export, on several ranks."""

import functools

import pytest
import torch

from tests.distributed.comparing import assert_same_course, assert_same_weights
from tests.distributed.on_ranks import answer_briefly, logged_in_at
from tests.support import chat, read_jsonl, read_run, tensors_in, write_records


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "settings"), [("fsdp", None), ("fsdp", "use_dora: true"), ("ddp", "modules_to_save: [norm]")]
)
def test_two_ranks_do_the_whole_job_as_one_does(fp8, ranks, train, tmp_path, monkeypatch, strategy, settings):
    monkeypatch.setattr("fp8cli.training.evaluation.evaluator.MOST_NEW_TOKENS", 4)
    (tmp_path / "prompts.txt").write_text("Day 1")
    (tmp_path / "lora.yaml").write_text(f"r: 2\n{settings}")
    command = [*train, "--steps", 2, "--recipe", "bf16", "--add-token", "rained", "--sample-prompts", "prompts.txt"]
    command += ["--eval-fraction", 0.2, "--eval-every", 1, "--keep-best"]
    command += ["--lora-config", "lora.yaml"] * bool(settings)
    extend = ["train", "--resume", "--steps", 3, "--save-every", 3]
    fp8(*command, "-o", "one")
    fp8(*extend, "-o", "one")
    ranks(2, *command, "--strategy", strategy, "-o", "two", prepare=answer_briefly)
    ranks(2, *extend, "-o", "two", prepare=answer_briefly)
    one, two = tmp_path / "one", tmp_path / "two"
    assert_same_course(two, one, 1e-4)
    assert_same_weights(two, one)
    assert [x["eval_loss"] for x in read_run(two)[1]] == pytest.approx([x["eval_loss"] for x in read_run(one)[1]], 1e-4)
    assert read_jsonl(two / "samples.jsonl") == read_jsonl(one / "samples.jsonl")
    fp8("export", "two", "-o", "a")
    fp8("export", "two/checkpoints/step-000003", "-o", "b")
    torch.testing.assert_close(tensors_in(tmp_path / "a"), tensors_in(tmp_path / "b"), rtol=0, atol=0)


@pytest.mark.slow
def test_evaluating_leaves_the_float8_all_gather_as_it_was(ranks, train, chats, tmp_path):
    command = [*train, "--steps", 2, "--strategy", "fsdp", "--include", "*down_proj", "--eval-data", chats]
    ranks(2, *command, "-o", "plain")
    ranks(2, *command, "--eval-every", 1, "-o", "run")
    assert read_run(tmp_path / "run")[0]["fp8_gathered_layers"] == 2
    assert_same_course(tmp_path / "run", tmp_path / "plain", 0)


@pytest.mark.slow
def test_two_ranks_stop_early_and_upload_the_best_step_once(fp8, ranks, train, hub, tmp_path):
    # This chat's loss rises once the model learns the training data's one answer.
    other = write_records(tmp_path / "other.jsonl", [{"messages": chat("Day 1", "drain. tie It")}])
    command = [*train, "--steps", 40, "--lr", 1e-2, "--recipe", "bf16", "--eval-data", other, "--eval-every", 2]
    command += ["--keep-best", "--patience", 1]
    fp8(*command, "-o", "one")
    sharded = ["--strategy", "fsdp", "--push-to-hub", "cat", "-o", "two"]
    ranks(2, *command, *sharded, prepare=functools.partial(logged_in_at, hub.address))
    one, two = (read_run(tmp_path / name)[0] for name in ("one", "two"))
    assert two["saved_step"] == one["best_step"] == two["last_step"] - 2 < 38
    assert_same_weights(tmp_path / "two", tmp_path / "one")
    repo = hub.repos["me/cat"]
    assert repo.commits == 1 and repo.files["model.safetensors"] == (tmp_path / "two/model.safetensors").read_bytes()
