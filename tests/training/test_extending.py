"""A finished run goes on with more steps, and checkpoints are written while training goes on."""

import shutil
import threading

import pytest
import torch

from fp8cli.training.checkpoint import saving, staging
from fp8cli.training.config import TrainConfig
from fp8cli.training.schedule import Schedule
from fp8cli.training.step.stepper import Stepper
from tests.support import course, read_run, snapshot, tensors_in

FLAT = ["--schedule", "constant", "--warmup", 0, "--recipe", "bf16"]


def assert_equal_weights(first, second):
    torch.testing.assert_close(tensors_in(first), tensors_in(second), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--lora", 2, "--add-token", "rained"]], ids=["full", "lora"])
def test_an_extension_takes_the_tokens_and_weights_of_a_longer_run(fp8, fails, train, stop_at, tmp_path, flags):
    command = [*train, *FLAT, *flags]
    fp8(*command, "--steps", 7, "-o", "long")
    long = course(tmp_path / "long")

    fp8(*command, "--steps", 4, "--save-every", 3, "-o", "kept")
    said = fp8("train", "--resume", "-o", "kept", "--steps", 7).stderr
    assert "from 4 to 7 steps" in said and "Resuming after step 3" in said and "from zero" not in said
    assert course(tmp_path / "kept") == long
    assert_equal_weights(tmp_path / "kept", tmp_path / "long")

    fp8(*command, "--steps", 4, "-o", "bare")
    before = tensors_in(tmp_path / "bare")
    shutil.copytree(tmp_path / "bare", tmp_path / "stopped")
    assert "moments start from zero" in fp8("train", "--resume", "-o", "bare", "--steps", 7).stderr
    bare = course(tmp_path / "bare")
    assert bare[:4] == long[:4] and bare[4] == pytest.approx(long[4], rel=1e-5)
    assert [line[-1] for line in bare] == [line[-1] for line in long]

    # Until the extension has finished, the old model stays.
    stop_at(6, "train", "--resume", "-o", "stopped", "--steps", 7)
    torch.testing.assert_close(tensors_in(tmp_path / "stopped"), before, rtol=0, atol=0)
    assert "newest checkpoint, of step 6" in fp8("export", "stopped", "-o", "sixth").stderr
    assert "Once it has finished" in fails("train", "--resume", "-o", "stopped", "--steps", 9, code=2)
    killed = shutil.copytree(tmp_path / "stopped", tmp_path / "killed", ignore=lambda *_: ["checkpoints"])
    assert "Using the model of step 4" in fp8("export", killed, "-o", "fourth").stderr
    for folder in (tmp_path / "stopped", killed):
        fp8("train", "--resume", "-o", folder, "--steps", 7)
        assert course(folder) == bare
        assert_equal_weights(folder, tmp_path / "bare")


def test_more_epochs_extend_a_run_once_and_fewer_are_refused(fp8, fails, chat_folder, chats, tmp_path):
    fp8("train", chat_folder, "--data", chats, "--seq-len", 112, "--recipe", "bf16", "-o", "run")
    (tmp_path / "run" / ".fp8-files.json").unlink()  # as in the first releases
    for name in ("README.md", "loss.svg"):
        (tmp_path / "run" / name).unlink()
    said = fp8("train", "--resume", "-o", "run", "--epochs", 2).stderr
    assert "learning rate was 2e-06 at step 3. It goes to" in said and "cosine schedule of a run of 6 steps" in said
    record, lines = read_run(tmp_path / "run")
    assert (record["status"], len(lines), [x["after"] for x in record["extensions"]]) == ("finished", 6, [3])
    before = snapshot(tmp_path / "run")
    assert "has finished already" in fp8("train", "--resume", "-o", "run", "--epochs", 2).stdout
    assert "--steps was 6, not 5" in fails("train", "--resume", "-o", "run", "--steps", 5, code=2)
    assert "--lr was" in fails("train", "--resume", "-o", "run", "--steps", 9, "--lr", 1, code=2)
    assert snapshot(tmp_path / "run") == before


def test_the_schedule_keeps_its_past_and_ramps_to_that_of_the_longer_run():
    config = TrainConfig(model="m", data=(), lr=1.0, warmup=0.1, schedule="linear")
    once = [{"after": 100, "steps": 100}]
    first, second, third = (
        Schedule(config, 100),
        Schedule(config, 200, once),
        Schedule(config, 300, [*once, {"after": 200, "steps": 200}]),
    )
    assert [second.lr_at(x) for x in range(1, 101)] == [first.lr_at(x) for x in range(1, 101)]
    assert [third.lr_at(x) for x in range(1, 201)] == [second.lr_at(x) for x in range(1, 201)]
    assert [second.lr_at(x) for x in (100, 105, 110, 200)] == pytest.approx([0.1, 0.3375, 0.55, 0.1])


def test_training_goes_on_while_a_checkpoint_is_written(fp8, train, tmp_path, monkeypatch, device):
    command = [*train, "--recipe", "bf16", "--no-compile", "--steps", 5, "--save-every", 3]
    has_moved_on, at_save = threading.Event(), {}

    def step(stepper, *arguments, original=Stepper.step):
        results = original(stepper, *arguments)
        if stepper.steps_taken == 3:
            at_save.update({f"model.{name}": x.detach().cpu().clone() for name, x in stepper.model.named_parameters()})
        if stepper.steps_taken == 5:
            assert not list(tmp_path.glob("run/checkpoints/step-*"))
            has_moved_on.set()
        return results

    def write(*arguments, original=saving.write_shards):
        assert has_moved_on.wait(60)
        original(*arguments)

    monkeypatch.setattr(Stepper, "step", step)
    monkeypatch.setattr(saving, "write_shards", write)
    fp8(*command, "-o", "run")
    saved = tensors_in(tmp_path / "run" / "checkpoints" / "step-000003")
    torch.testing.assert_close({key: saved[key] for key in at_save}, at_save, rtol=0, atol=0)


def test_a_host_with_no_room_for_a_copy_writes_the_same_checkpoint(fp8, train, tmp_path, monkeypatch):
    command = [*train, "--recipe", "bf16", "--steps", 2, "--save-every", 1]
    assert "Training waits" not in fp8(*command, "-o", "roomy").stderr
    monkeypatch.setattr(staging, "free_host_bytes", lambda _ranks: 1000)
    assert fp8(*command, "-o", "tight").stderr.count("Training waits for each checkpoint") == 1
    assert_equal_weights(*(tmp_path / name / "checkpoints" / "step-000001" for name in ("roomy", "tight")))
