import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from fp8cli.hf.folder.disk import locked
from fp8cli.training import loop
from fp8cli.training.checkpoint import saving as checkpoint
from fp8cli.training.step.stepper import Stepper
from tests.launching import FP8, launch
from tests.support import TEMPLATE, course, read_jsonl, read_run, save_folder, small_model, snapshot, write_jsonl

HERE = Path(__file__).parent
FOUR = "checkpoints/step-000004"


def weights(folder):
    (path,) = folder.glob("*model.safetensors")
    return path.read_bytes()


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("overwriting", [False, True], ids=["fresh", "overwriting"])
def test_a_kill_at_any_change_to_a_file_loses_nothing(fp8, train, chats, tmp_path, overwriting):
    # The command runs dozens of times, so it gets half the rows in the same steps, and few emulated layers.
    (tmp_path / "half.jsonl").write_text("".join(chats.read_text().splitlines(keepends=True)[:11]))
    command = ["half.jsonl" if word == chats else word for word in train]
    command += ["--steps", 5, "--save-every", 2, "--keep-checkpoints", 1, "--overwrite"]
    command += ["--batch-size", 1, "--include", "*down_proj"]
    fp8(*train, "--steps", 1, "--save-every", 1, "-o", "old")
    no_threads = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # as it forks
    launch(tmp_path, FP8[0], HERE / "kill_everywhere.py", "old" * overwriting, *command, variables=no_threads)
    resumed, unbroken = list(tmp_path.glob("killed-*")), tmp_path / "unbroken"
    assert len(resumed) > 30 and read_run(unbroken)[0]["data"]["rows"] == 5
    assert [line[0] for line in course(unbroken)] == [1, 2, 3, 4, 5] and checkpoints(unbroken) == ["step-000004"]
    for folder in resumed:
        assert (course(folder), weights(folder)) == (course(unbroken), weights(unbroken)), folder
        assert read_run(folder)[0]["status"] == "finished"
    assert {step for folder in resumed for step in read_run(folder)[0].get("resumed_at", ())} == {0, 2, 4}


@pytest.mark.slow
def test_signals_from_outside_save_first_and_a_kill_repeats_no_line(fp8, train, tmp_path):
    command, metrics = [*train, "--steps", 100, "--save-every", 7], tmp_path / "run" / "metrics.jsonl"
    command += ["--include", "*down_proj"]  # Emulation is slow, and these runs take 200 steps.
    for number, lines, code in ((signal.SIGINT, 2, 130), (signal.SIGKILL, 18, -9), (signal.SIGTERM, 30, 143)):
        arguments = [*FP8, *map(str, command), "-o", "run", "--resume"]
        with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= lines):
                time.sleep(0.005)
            process.send_signal(number)
            said = process.communicate(timeout=120)[1]
        assert process.returncode == code, said
        if code > 0:
            record, done = read_run(tmp_path / "run")
            assert (record["status"], checkpoints(tmp_path / "run")[-1]) == ("interrupted", f"step-{len(done):06}")
            assert f"saved at step {len(done)} of 100. To go on: fp8 train --resume -o run" in said
    with metrics.open("a") as file:
        file.write('{"step": 3')
    fp8("train", "--resume", "-o", "run")
    fp8(*command, "-o", "unbroken")
    assert course(tmp_path / "run") == course(tmp_path / "unbroken")
    assert checkpoints(tmp_path / "run") == ["step-000091", "step-000098"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--lora", 4]], ids=["full", "lora"])
def test_a_resumed_run_ends_as_an_unbroken_one(fp8, train, chats, stop_at, tmp_path, monkeypatch, flags, device):
    command = [*train, *flags, "--eval-data", chats, "--layers", "all", "--no-compile"]
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 20_000)
    fp8(*command, "-o", "unbroken")
    stop_at(2, *command)
    stop_at(7, "train", "--resume")
    (run,) = (tmp_path / "runs").iterdir()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert "Held-out loss" in fp8("train", "--resume", "-o", run).stdout
    (record, _), (unbroken, _) = read_run(run), read_run(tmp_path / "unbroken")
    assert (record["resumed_at"], record["fp8_layers"]) == ([2, 7], 15) and not (run / "checkpoints").exists()
    if device == "cuda":  # a GPU's attention adds up its gradients in no fixed order
        assert torch.allclose(torch.tensor(course(run)), torch.tensor(course(tmp_path / "unbroken")), rtol=0.03)
        return
    assert (course(run), weights(run)) == (course(tmp_path / "unbroken"), weights(tmp_path / "unbroken"))
    assert [record[key] for key in ("initial_eval_loss", "eval_loss")] == [
        unbroken[key] for key in ("initial_eval_loss", "eval_loss")
    ]
    before = snapshot(run)
    assert "has finished already" in fp8(*command, "--resume", "-o", run).stdout and snapshot(run) == before


@pytest.mark.slow
def test_a_resume_keeps_the_global_batch_and_takes_moved_data(fp8, train, chats, stop_at, tmp_path):
    command = [*train, "--recipe", "bf16"]
    fp8(*command, "-o", "unbroken")
    stop_at(2, *command, "-o", "run")
    (tmp_path / "moved.json").write_text(chats.read_text(), encoding="utf-16")
    fp8("train", "--resume", "-o", "run", "--batch-size", 1, "--data", "moved.json", "--activation-checkpointing")
    assert read_run(tmp_path / "run")[0]["config"].items() >= {"batch_size": 1, "grad_accum": 4}.items()
    assert [line[-1] for line in course(tmp_path / "run")] == [line[-1] for line in course(tmp_path / "unbroken")]


@pytest.mark.slow
def test_a_conflict_is_named_and_changes_nothing(fp8, fails, train, chat_folder, chats, data, stop_at, tmp_path):
    stop_at(2, *train, "-o", "run")
    before, resume = snapshot(tmp_path / "run"), ["train", "--resume", "-o", "run"]
    other = save_folder(small_model(seed=1, max_position_embeddings=128), tmp_path / "other", chat_template=TEMPLATE)
    (tmp_path / "edited.jsonl").write_text(chats.read_text().replace("rained", "snowed"))
    fp8("convert", chat_folder, "-o", "planned", "--exclude", "*.o_proj")
    for flags, message in [
        (["--lr", 1e-3, "--seed", 1], "--lr was 0.003, not 0.001; --seed was 0, not 1"),
        (["--steps", 9], "--steps was 7, not 9"),
        (["--lora", 4], "--lora was not given, not 4"),
        (["--exclude", "*.o_proj"], "--exclude was not given, not *.o_proj"),
        (["--batch-size", 2, "--grad-accum", 1], "--global-batch-size (--batch-size times --grad-accum) was 4, not 2"),
        (["--data", "edited.jsonl"], "--data now gives other tokens"),
        (["--eval-data", data], "--eval-data was not given, and is now 24 records"),
        (["--plan", "planned/fp8-plan.yaml"], "runs model.layers.0.self_attn.o_proj differently"),
        ([other], "are not those that it began with"),
    ]:
        assert message in fails(*resume, *flags, code=2)
    assert "with a checkpoint at step 2. Add --resume" in fails(*train, "-o", "run")
    with locked(tmp_path / "run"):
        assert "still going" in fails(*resume) and "still going" in fails(*train, "-o", "run", "--overwrite")
    assert "2 are done" in fp8(*resume, "--dry-run").stdout
    assert snapshot(tmp_path / "run") == before
    assert "no run to resume" in fails("train", "--resume", "-o", "absent", code=2)


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(fp8, train, stop_at, tmp_path):
    command = [*train, "--save-every", 2, "--keep-checkpoints", 1]
    stop_at(2, *command, "-o", "run")
    before = snapshot(tmp_path / "run" / "checkpoints")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    for flags, message in (([], "The one of step 2 is whole"), (["--save-every", 0], "Cannot write the model to run")):
        said = launch(tmp_path, *FP8, "train", "--resume", "-o", "run", *flags, code=1, preexec_fn=limit).stderr
        assert message in said.splitlines()[-1] and "File too large" in said and "Traceback" not in said
        assert snapshot(tmp_path / "run" / "checkpoints") == before
    fp8("train", "--resume", "-o", "run")
    fp8(*command, "-o", "unbroken")
    assert course(tmp_path / "run") == course(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over_and_a_newer_format_is_refused(fp8, fails, train, stop_at, tmp_path):
    stop_at(4, *train, "--save-every", 2, "-o", "run")
    older, newer = sorted((tmp_path / "run" / "checkpoints").iterdir())
    os.truncate(next(newer.glob("*.safetensors")), 100)
    state = (older / "checkpoint.json").read_text()
    for content, message in (("{", "No checkpoint"), (state.replace('"schema": 1', '"schema": 2'), "Upgrade fp8cli")):
        (older / "checkpoint.json").write_text(content)
        assert message in fails("train", "--resume", "-o", "run")
    (older / "checkpoint.json").write_text(state)
    said = fp8("train", "--resume", "-o", "run").stderr
    assert "step-000004 is damaged" in said and "Resuming after step 2" in said
    fp8(*train, "-o", "unbroken")
    assert course(tmp_path / "run") == course(tmp_path / "unbroken")


def test_a_checkpoint_is_keyed_by_name_and_holds_no_pickle(train, stop_at, tmp_path):
    stop_at(4, *train, "--lora", 2, "-o", "run")
    folder = tmp_path / "run" / "checkpoints" / "step-000004"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".yaml", ".safetensors"}
    state = json.loads((folder / "checkpoint.json").read_text())
    assert (state["schema"], state["position"]) == (1, {"epoch": 1, "row": 4}) and state["rows"] % 4
    keys = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata.keys()
    assert "optimizer.model.layers.1.mlp.up_proj.lora_B.default.weight.exp_avg_sq" in keys
    assert len(keys) == 2 * 7 * 2 * 3, "adapters and their moments, and none of the frozen base"


@pytest.mark.slow
def test_checkpoints_come_by_the_clock_unless_told_otherwise(fails, train, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop.Stepper, "finish", lambda _: 1 / 0)
    fails(*train, "-o", "run")
    assert checkpoints(tmp_path / "run") == ["step-000006", "step-000007"]


@pytest.mark.slow
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_an_edited_plan_still_holds_after_a_resume(fp8, train, chat_folder, stop_at, tmp_path, has_checkpoint):
    fp8("convert", chat_folder, "-o", "planned")
    plan = tmp_path / "planned" / "fp8-plan.yaml"
    plan.write_text(plan.read_text().replace("action: convert", "action: skip", 3))
    stop_at(2, *train, "--plan", plan, "-o", "run")
    shutil.rmtree(plan.parent if has_checkpoint else tmp_path / "run" / "checkpoints")
    fp8("train", "--resume", "-o", "run")
    assert read_run(tmp_path / "run")[0]["fp8_layers"] == 12


@pytest.mark.slow
def test_a_run_folder_cannot_ask_for_remote_code(fp8, train, stop_at, tmp_path):
    stop_at(2, *train, "-o", "run", "--trust-remote-code")
    fp8("train", "--resume", "-o", "run")
    assert read_run(tmp_path / "run")[0]["config"]["trust_remote_code"] is False


def test_a_stored_checkpoint_of_schema_1_resumes(fp8, tmp_path):
    shutil.copytree(HERE / "checkpoint-schema-1", tmp_path, dirs_exist_ok=True)
    assert "began without centering" in fp8("train", "--resume", "-o", "run").stderr
    expected = read_jsonl(tmp_path / "unbroken.jsonl")
    record, metrics = read_run(tmp_path / "run")
    assert record["resumed_at"] == [3]
    assert [line["tokens"] for line in metrics] == [line["tokens"] for line in expected]
    assert [line["loss"] for line in metrics] == pytest.approx([line["loss"] for line in expected], rel=2e-3)


def test_a_run_from_before_there_were_checkpoints_starts_again(fp8, llama_folder, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copytree(llama_folder, tmp_path / "model")
    shutil.copy(HERE / "run-schema-1.json", tmp_path / "run" / "run.json")
    write_jsonl(tmp_path / "train.jsonl", ["The cat sat."])
    assert "starts again at step 1" in fp8("train", "--resume", "-o", "run").stderr
    assert len(course(tmp_path / "run")) == 3 and load_file(tmp_path / "run" / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [[], ["--lora", 2, "--activation-checkpointing", "--head", "fp8"]], ids=["full", "lora"]
)
def test_delayed_scaling_resumes_exactly_and_saves_an_ordinary_model(fp8, train, stop_at, tmp_path, flags):
    command = [*train, "--recipe", "delayed", *flags]
    fp8(*command, "-o", "unbroken")
    stop_at(3, *command, "-o", "run")
    (stored,) = (tmp_path / "run" / "checkpoints").glob("*/*.safetensors")
    histories = [tensor for key, tensor in load_file(stored).items() if key.startswith("scaling.")]
    assert len(histories) == 14 + bool(flags) and max(history[0].count_nonzero() for history in histories) == 3 * 2
    fp8("train", "--resume", "-o", "run")
    assert course(tmp_path / "run") == course(tmp_path / "unbroken")
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")
    (saved,) = (tmp_path / "run").glob("*model.safetensors")
    assert all(key.endswith(".weight") for key in load_file(saved))


def flip_a_byte(folder):
    path = next(folder.glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit_state(old, new):
    def edit(folder):
        text = (folder / "checkpoint.json").read_text()
        assert old in text
        (folder / "checkpoint.json").write_text(text.replace(old, new))

    return edit


def copy_of_the_one_before(folder):
    shutil.rmtree(folder)
    shutil.copytree(folder.with_name("step-000002"), folder)


@pytest.mark.slow
def test_a_checkpoint_that_is_not_as_it_was_written_is_named_and_passed_over(fp8, train, stop_at, tmp_path):
    command = [*train, "--steps", 5, "--save-every", 2, "--recipe", "bf16"]
    fp8(*command, "-o", "unbroken")
    stop_at(4, *command, "-o", "stopped")
    for damage, cause in [
        (flip_a_byte, "safetensors does not match its checksum"),
        (edit_state('"row": 4', '"row": 6'), "checkpoint.json is not as it was written"),
        (edit_state('"checksums"', '"checksumz"'), "checkpoint.json is not as it was written"),
        (copy_of_the_one_before, "its checkpoint.json is of step 2"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "cannot be read"),
        (lambda folder: shutil.copytree(tmp_path / "unbroken" / FOUR, folder, dirs_exist_ok=True), "another run"),
    ]:
        run = shutil.copytree(tmp_path / "stopped", tmp_path / "run")
        damage(run / FOUR)
        said = fp8("train", "--resume", "-o", "run").stderr
        assert "step-000004 is damaged" in said and cause in said and "Resuming after step 2" in said
        assert (course(run), weights(run)) == (course(tmp_path / "unbroken"), weights(tmp_path / "unbroken"))
        shutil.rmtree(run)


@pytest.mark.slow
def test_damaged_metrics_cost_only_their_own_lines(fp8, train, stop_at, tmp_path):
    stop_at(5, *train, "--recipe", "bf16", "-o", "run")
    path = tmp_path / "run" / "metrics.jsonl"
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\r\n".join([lines[0], b"\xff\x00", b"", b"[1]", b'{"step": 3}', lines[3], lines[3], lines[4]]))
    assert "2 of its first 5 steps are lost" in fp8("train", "--resume", "-o", "run").stderr
    assert [line[0] for line in course(tmp_path / "run")] == [1, 4, 5, 6, 7]


@pytest.mark.slow
@pytest.mark.parametrize("room", ["beside the run", "in the temporary folder"])
def test_a_full_disk_at_the_final_save_costs_no_step(fp8, fails, train, tmp_path, monkeypatch, room):
    command = [*train, "--steps", 2, "--recipe", "bf16"]
    fp8(*command, "-o", "unbroken")

    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("fp8cli.training.output.result.write_aux_files", fill)
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        if room == "in the temporary folder":
            patch.setattr("fp8cli.training.checkpoint.folder.sync", lambda path: path.parts[0] == "run" and fill())
        message = fails(*command, "-o", "run")
    assert "No space left" in message and "without training again" in message
    assert message.endswith("fp8 train --resume -o run") and not list(tmp_path.glob("run/.saving-*"))
    if room == "in the temporary folder":
        (spare,) = tmp_path.glob("fp8-weights-*")
        assert spare.name in message
        shutil.copytree(spare, tmp_path / "run", dirs_exist_ok=True)
    monkeypatch.setattr(Stepper, "step", None)
    fp8("train", "--resume", "-o", "run")
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")
