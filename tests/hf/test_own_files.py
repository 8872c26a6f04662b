"""We delete or replace only what we wrote, and only one command writes to a folder at a time."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from fp8cli.errors import Fp8Error
from fp8cli.export import shards
from fp8cli.hf.folder import replacing
from fp8cli.hf.folder.disk import locked
from fp8cli.training import run
from tests.support import read_run, save_folder, small_model, snapshot, write_files

MINE = {
    "vocab.txt": b"mine",
    "notes/todo.md": b"mine",
    "checkpoints/step-100/mine.pt": b"mine",
    "checkpoints/step-000002/mine.pt": b"mine",
    "checkpoints/step-000009/checkpoint.json": b'{"mine": 1}',
    "in-progress/thesis.txt": b"mine",
    "tensorboard/baseline/events.out.tfevents.1.mine": b"mine",
    ".saving-for-later/a": b"mine",
}


@pytest.fixture
def commands(llama_folder, data):
    train = ["train", llama_folder, "--data", data, "--steps", 2, "--recipe", "bf16"]
    return {
        "train": [*train, "--save-every", 1, "--tracker", "tensorboard"],
        "lora": [*train, "--lora", 2],
        "convert": ["convert", llama_folder, "--recipe", "bf16"],
        "export": ["export", llama_folder],
    }


@pytest.mark.slow
def test_every_command_replaces_every_other_and_keeps_the_users_files(fp8, commands, tmp_path):
    out = write_files(tmp_path / "out", MINE)
    for name in ("train", "train", "lora", "convert", "lora", "export", "train", "export"):
        fp8(*commands[name], "-o", "out", "--overwrite")
        files = snapshot(out)
        assert files.items() >= MINE.items()
        listed = json.loads(files[".fp8-files.json"])["files"].keys()
        top_level = {name for name in files.keys() - MINE.keys() if "/" not in name}
        assert top_level == {*listed, ".fp8-files.json"} and not [
            x for x in files if x.startswith("in-") and x not in MINE
        ]
        assert ("adapter_config.json" in listed, "config.json" in listed) == (name == "lora", name != "lora")
        if name == "train":
            assert {
                "checkpoints/step-000001/checkpoint.json",
                "checkpoints/step-000002/checkpoint.json",
            } <= files.keys()
            assert len(list(out.glob("tensorboard/events.*"))) == 1


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train", "run.json"),
        ("train", "metrics.jsonl"),
        ("train", "in-progress/run.json"),
        ("train", "in-progress"),
        ("train", "checkpoints"),
        ("lora", "config.json"),
        ("lora", "tokenizer.json/inside.txt"),
        ("convert", "adapter_config.json"),
        ("export", "chat_template.jinja"),
        ("export", "model.safetensors"),
    ],
)
def test_a_file_of_the_users_that_is_in_the_way_is_named_before_any_work(fails, commands, tmp_path, command, name):
    mine = {name: b'{"config": "base.yaml"}', "base.yaml": b""}
    out = write_files(tmp_path / "out", mine)
    message = fails(*commands[command], "-o", "out", "--overwrite")
    assert "no record of writing" in message and name.split("/")[0] in message
    assert snapshot(out) == mine


def test_a_model_that_someone_else_saved_is_never_replaced(fp8, fails, commands, data, tmp_path):
    theirs = save_folder(small_model(seed=1), tmp_path / "theirs")
    before = snapshot(theirs)
    in_place = ["train", "theirs", "--data", data, "--steps", 1]
    for command in (commands["convert"], commands["export"], in_place):
        assert "no record of writing" in fails(*command, "-o", "theirs", "--overwrite")
    fp8("convert", "theirs", "-o", "theirs", "--overwrite", "--recipe", "bf16")
    assert "no record of writing" in fails(*in_place, "-o", "theirs", "--overwrite"), "only the plan is ours"
    assert snapshot(theirs).items() >= before.items()


def test_a_carried_file_is_the_users_once_it_is_edited(fp8, llama_folder, tmp_path):
    extras = {"README.md": b"card", "LICENSE": b"terms", "docs/usage.txt": b"usage", "docs/old/a.txt": b"old"}
    write_files(shutil.copytree(llama_folder, tmp_path / "model"), extras)
    fp8("export", "model", "-o", "out")
    edited = {"README.md": b"my card", "docs/usage.txt": b"my usage"}
    write_files(tmp_path / "out", edited)
    (tmp_path / "model" / "docs" / "usage.txt").unlink()
    assert "Your own out/README.md stays" in fp8("export", "model", "-o", "out", "--overwrite").stderr
    fp8("export", llama_folder, "-o", "out", "--overwrite")
    assert {name: x for name, x in snapshot(tmp_path / "out").items() if name in extras} == edited
    assert not (tmp_path / "out" / "docs" / "old").exists()


def test_a_manifest_cannot_name_files_elsewhere(fp8, fails, commands, tmp_path):
    elsewhere = write_files(tmp_path / "elsewhere", {"a.txt": b"mine"})
    out = write_files(tmp_path / "out", {".fp8-files.json": b'{"schema": 1, "files": {"../elsewhere/a.txt": null}}'})
    assert "is damaged" in fails(*commands["export"], "-o", "out", "--overwrite")
    (out / ".fp8-files.json").write_text('{"schema": 1, "files": {"link/a.txt": null}}')
    (out / "link").symlink_to(elsewhere)
    fp8(*commands["export"], "-o", "out", "--overwrite")
    assert snapshot(elsewhere) == {"a.txt": b"mine"}


def test_every_command_that_writes_takes_the_same_lock(fails, commands, llama_folder, data, tmp_path):
    check = ["check", llama_folder, "--data", data, "--html", "out/page.html"]
    with locked(tmp_path / "out"):
        for command in (*([*command, "-o", "out", "--overwrite"] for command in commands.values()), check):
            assert "still going in out" in fails(*command)
    assert not (tmp_path / "out").exists()


def test_a_run_holds_the_lock_from_before_it_reads_its_data(fp8, commands, tmp_path, monkeypatch):
    def prepare(*arguments, original=run.prepare, **options):
        with pytest.raises(Fp8Error, match="still going"), locked(tmp_path / "out"):
            pass
        return original(*arguments, **options)

    monkeypatch.setattr(run, "prepare", prepare)
    fp8(*commands["lora"], "-o", "out")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_during_an_export_leaves_nothing_behind(fp8, commands, tmp_path, monkeypatch, number, code):
    fp8(*commands["convert"], "-o", "old")
    before = snapshot(tmp_path / "old")

    def save_then_signal(*arguments, original=shards.save_file, **options):
        original(*arguments, **options)
        os.kill(os.getpid(), number)

    monkeypatch.setattr(shards, "save_file", save_then_signal)
    for out in ("old", "new/export"):
        fp8(*commands["export"], "-o", out, "--overwrite", code=code)
    assert snapshot(tmp_path / "old") == before and {path.name for path in tmp_path.iterdir()} == {"old"}
    assert not [path for path in (tmp_path / "old").iterdir() if path.is_dir()]


def test_a_run_that_replaces_its_own_model_survives_a_kill_among_the_renames(
    fp8, data, llama_folder, tmp_path, monkeypatch
):
    """No checkpoint exists, and the folder's old weights are about to go."""
    fp8("convert", llama_folder, "-o", "own", "--recipe", "bf16")
    command = ["train", "own", "--data", data, "--steps", 2, "--lr", 1e-2, "-o", "own", "--overwrite"]
    killed = []

    def copy_then_rename(path, target, original=Path.replace):
        if replacing._STAGING.fullmatch(path.parent.name) and target.parent.name == "own":
            killed.append(shutil.copytree(tmp_path / "own", tmp_path / f"killed-{len(killed)}"))
        return original(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_rename)
        fp8(*command)
    assert len(killed) > 5
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(killed[3])  # A mix of old and new files must not load.
    for folder in killed:
        assert "has finished already" in fp8("train", "--resume", "-o", folder).stdout
        assert snapshot(folder) == snapshot(tmp_path / "own") and read_run(folder)[0]["status"] == "finished"
