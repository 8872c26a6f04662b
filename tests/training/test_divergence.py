import json
import math
import random

import pytest

from fp8cli.training.config import TrainConfig
from fp8cli.training.divergence import Diverged, LossMonitor, NotFinite
from tests.support import read_run, snapshot


def follow(losses, initial):
    monitor = LossMonitor(len(losses))
    monitor.begin(initial)
    for step, loss in enumerate(losses, start=1):
        monitor.observe(step, loss)
        monitor.check_steps()
    return monitor


@pytest.mark.parametrize("seed", range(20))
def test_noise_and_spikes_that_pass_are_no_divergence(seed):
    """One sample a step, whose loss has a heavy tail, and a spike to 20 that lasts for 25 steps."""
    draw, start, end = random.Random(seed), (0.05, 0.7, 3.0, 11.0)[seed % 4], (0.02, 0.5)[seed % 2]
    means = [start * (end + (1 - end) * math.exp(-step / 200)) for step in range(2000)]
    losses = [mean * draw.lognormvariate(-0.5, 1.0) for mean in means]
    at = draw.randrange(1900)
    losses[at : at + 25] = [20.0] * 25
    follow(losses, start)


@pytest.mark.parametrize(
    ("losses", "step"),
    [([2.0] * 9 + [7.0] * 30, 10), ([10.0] * 30 + [1.0] * 60 + [7.0] * 30, 91)],
    ids=["start", "best"],
)
def test_a_loss_that_stays_far_above_the_start_or_the_best_is_a_divergence(losses, step):
    follow(losses[:-1], losses[0])
    with pytest.raises(Diverged, match=f"diverged at step {step}: the loss rose"):
        follow(losses, losses[0])


def test_an_overflow_is_dated_from_the_rise_that_led_to_it():
    error = NotFinite(4, "The loss is nan at step 4.")
    assert follow([2.0, 2.1, 1.9], 2.0).with_earlier_rise(error) is error
    message = str(follow([2.0, 9.0, 80.0], 2.0).with_earlier_rise(error))
    assert message == "The run diverged at step 2: the loss rose from 2 to 80. The loss is nan at step 4."


@pytest.fixture
def train(llama_folder, data):
    return ["train", llama_folder, "--data", data, "--batch-size", 1, "--recipe", "bf16", "--no-compile", "-o", "run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "evidence"),
    [
        (["--lr", 10, "--steps", 1], "at step 1: the loss on rows of the training data was 5.5"),
        (["--lr", 10, "--steps", 5], "at step 2: the loss on rows of the training data was 5.5"),
        (["--lr", 10, "--steps", 500, "--warmup", 0], "at step 2: the loss rose from 5.5"),
        (["--lr", 1e30, "--steps", 1], "has grown to 1e+30"),
        (["--lr", 1e39, "--steps", 1], "at step 1: model.embed_tokens.weight is not finite"),
        (["--lr", 1e39, "--steps", 2, "--save-every", 1], "at step 1: model.embed_tokens.weight is not finite"),
        (["--lr", 1e39, "--steps", 1, "--lora", 2], ".default.weight is not finite"),
    ],
)
def test_a_diverged_run_fails_and_leaves_the_earlier_model(fp8, fails, train, tmp_path, flags, evidence, device):
    fp8(*train, "--steps", 1)
    before = snapshot(tmp_path / "run")
    message = fails(*train, "--overwrite", *flags)
    assert "The run diverged" in message and evidence in message and "Lower --lr" in message
    after = snapshot(tmp_path / "run")
    assert after.items() >= before.items()
    assert after.keys() - before.keys() == {"in-progress/run.json", "in-progress/metrics.jsonl"}
    record, metrics = read_run(tmp_path / "run" / "in-progress")
    assert record["status"] == "failed" and record["diverged_at"] <= 2 and len(metrics) <= 31


@pytest.mark.slow
@pytest.mark.parametrize("steps", [9, 37], ids=["at-the-end", "on-the-way"])
def test_the_last_good_checkpoint_stays_and_the_run_goes_on_from_it(fp8, fails, train, tmp_path, monkeypatch, steps):
    with monkeypatch.context() as patch:
        patch.setattr(TrainConfig, "lr_at", lambda _, step, __: 1e-3 if step < 6 else 10.0)
        message = fails(*train, "--steps", steps, "--save-every", 1, "--keep-checkpoints", 1, "--lr", 10)
    assert (
        "diverged at step 7" in message and "To go on from step 5, add a lower --lr to: fp8 train --resume" in message
    )
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000005"]
    assert not (tmp_path / "run" / "model.safetensors").exists()
    fp8("train", "--resume", "-o", "run", "--lr", 1e-3)
    record, metrics = read_run(tmp_path / "run")
    assert (record["resumed_at"], record["config"]["lr"], "diverged_at" in record) == ([5], 1e-3, False)
    assert [line["step"] for line in metrics] == list(range(1, steps + 1)) and metrics[-1]["loss"] < metrics[0]["loss"]
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == [f"step-{steps:06}"]


@pytest.mark.slow
def test_a_stopped_overwrite_never_passes_the_old_model_off_as_the_new(fp8, fails, train, data, tmp_path):
    for flags in ([], ["--lora", 2]):
        fp8(*train, "--steps", 1, "--overwrite", *flags)
        assert "earlier model" not in fp8("export", "run", "-o", "out", "--overwrite").stderr
        fails(*train, "--steps", 1, "--overwrite", "--lr", 1e39)
        started = json.loads((tmp_path / "run" / "run.json").read_text())["started"]
        readers = [["export", "run", "-o", "out", "--overwrite"]]
        readers += [] if flags else [["inspect", "run"], ["train", "run", "--data", data, "--dry-run"]]
        for command in readers:
            said = fp8(*command).stderr
            assert said.count(f"Using the earlier model in run, from the run started at {started}") == 1
