"""The dry run, the summary and the trackers."""

import shutil
import sys

import pytest
from accelerate.tracking import TensorBoardTracker
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8cli.commands.views.training import loss_curve
from tests.launching import FP8, launch
from tests.support import chat, read_run, write_records


def test_a_dry_run_shows_the_plan_and_the_mask_and_needs_no_weights(fp8, chat_folder, tmp_path):
    shutil.copytree(chat_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_records(tmp_path / "a.jsonl", [{"messages": chat("[red]Hi\x1b[2J", "Hello")}, {"messages": chat("Well?")}])
    before = set(tmp_path.rglob("*"))
    shown = fp8("train", "model", "--data", "a.jsonl", "--lora", 4, "--epochs", 3, "--dry-run").stdout
    assert "15 of 15 layers" in shown and "LoRA rank 4" in shown
    assert "2 records, 1 dropped, 0 truncated" in shown and "Steps     3," in shown
    assert shown.splitlines()[-4:] == [
        r"       | [user][red]Hi\x1b[2J<eos>\n",
        "       | [assistant]",
        "  loss | Hello<eos>",
        r"       | \n",
    ]
    assert set(tmp_path.rglob("*")) == before


def test_a_run_ends_with_its_curve_and_is_tracked_nowhere_by_default(fp8, llama_folder, data, tmp_path):
    shown = fp8("train", llama_folder, "--data", data, "--steps", 4, "--lr", 1e-2, "-o", "run").stdout
    losses = [line["loss"] for line in read_run(tmp_path / "run")[1]]
    assert shown.startswith(f"{max(losses):9.4g} |•") and f"{losses[-1]:.4f} at the last" in shown
    assert not [path for path in (tmp_path / "run").iterdir() if path.is_dir()]


def test_the_curve_of_a_long_run_and_of_a_flat_one():
    *rows, _, axis = loss_curve([7 - step // 1000 for step in range(8000)], "*")
    starts = [row.index("*") for row in rows]
    assert starts == sorted(set(starts)) and "".join(rows).count("*") == 60
    assert (rows[0].split()[0], rows[-1].split()[0], axis.split()) == ("7", "0", ["step", "1", "8,000"])
    assert loss_curve([1.0, 1.0], "*")[-3].endswith("*" * 60)


@pytest.mark.slow
def test_tensorboard_gets_each_step_once_across_a_resume(fp8, fails, llama_folder, data, tmp_path, monkeypatch):
    flags = ["--steps", 5, "--save-every", 3, "--tracker", "tensorboard", "--eval-data", data, "-o", "run"]
    with monkeypatch.context() as patch:
        patch.setattr("fp8cli.training.step.stepper.Stepper.finish", lambda _: 1 / 0)
        fails("train", llama_folder, "--data", data, *flags)
    fp8("train", "--resume", "-o", "run")
    events, (record, metrics) = (
        EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload(),
        read_run(tmp_path / "run"),
    )
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([line["loss"] for line in metrics])
    assert events.Scalars("eval_loss")[-1].value == pytest.approx(record["eval_loss"])


@pytest.mark.slow
def test_wandb_gets_the_settings_and_the_metrics(llama_folder, data, tmp_path):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    command = ["train", llama_folder, "--data", data, "--steps", 2, "--tracker", "wandb", "-o", "run"]
    launch(tmp_path, *FP8, *command, variables=offline)
    record, metrics = read_run(tmp_path / "run")
    logged = next((tmp_path / "run" / "wandb").glob(f"offline-run-*/run-{record['id']}.wandb")).read_bytes()
    assert b"rowwise-forward" in logged and all(repr(line["loss"]).encode() in logged for line in metrics)


def test_a_tracker_that_is_missing_or_fails(fp8, fails, llama_folder, data, monkeypatch):
    train = ["train", llama_folder, "--data", data, "--steps", 2, "--tracker"]
    assert "tensorboard, wandb" in fails(*train, "mlflow", code=2)
    monkeypatch.setattr(TensorBoardTracker, "log", lambda *_, **__: 1 / 0)
    assert fp8(*train, "tensorboard").stderr.count("Going on without tensorboard") == 1
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in fails(*train, "wandb")
