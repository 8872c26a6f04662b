"""Empty paths, huge numbers, and a terminal that takes only ASCII."""

import contextlib
import inspect
import io
import shutil
import sys
from pathlib import Path
from typing import get_args

import pytest
import typer

from fp8cli.cli import app, main
from fp8cli.commands.options import PATH_METAVARS
from tests.support import read_run, write_jsonl

REQUIRED = {
    "inspect": ["m"],
    "check": ["m"],
    "bench": ["m"],
    "train": ["m"],
    "convert": ["m", "-o", "out"],
    "export": ["m", "-o", "out"],
    "run": [],
}
PATHS = [
    (name, parameter.opts[0] if parameter.opts[0].startswith("-") else parameter.metavar)
    for name, command in typer.main.get_command(app).commands.items()
    for parameter in command.params
    if parameter.metavar in PATH_METAVARS
]


@pytest.mark.parametrize(("command", "name"), PATHS)
def test_an_empty_path_is_wrong_usage(fails, tmp_path, command, name):
    words = [*REQUIRED[command], name, ""] if name.startswith("-") else ["", *REQUIRED[command][1:]]
    message = fails(command, *words, code=2)
    assert message.startswith(f"Error: {name} ") and "is empty" in message
    assert list(tmp_path.iterdir()) == []


def test_every_path_is_declared_as_one():
    def holds_a_path(annotation):
        return annotation is Path or any(map(holds_a_path, get_args(annotation)))

    commands = typer.main.get_command(app).commands
    for callback in (registered.callback for registered in app.registered_commands):
        paths = {name for name, x in inspect.signature(callback).parameters.items() if holds_a_path(x.annotation)}
        assert paths <= {x.name for x in commands[callback.__name__].params if x.metavar in PATH_METAVARS}
    assert {("export", "DIR"), ("export", "--base"), ("train", "MODEL"), ("run", "--plan")} < set(PATHS)


@pytest.mark.parametrize("key", ["model", "data", "eval-data", "output", "plan", "chat-template", "accelerate-config"])
def test_an_empty_path_in_yaml_is_wrong_usage(fails, tmp_path, key):
    settings = {"model": "m", "data": "d.txt", key: ""}
    (tmp_path / "run.yaml").write_text("".join(f'{name}: "{value}"\n' for name, value in settings.items()))
    assert f"{'MODEL' if key == 'model' else f'--{key}'} is empty" in fails("train", "--config", "run.yaml", code=2)


def test_a_dot_is_the_working_folder(fp8, llama_folder, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["Some words."])
    assert "Some words." in fp8("train", llama_folder, "--data", ".", "--dry-run").stdout


@pytest.mark.parametrize(
    "name",
    [
        *("seq-len", "batch-size", "grad-accum", "global-batch-size", "lora", "lora-alpha", "steps", "epochs"),
        *("processes", "num-machines", "machine-rank", "save-every", "keep-checkpoints", "seed"),
    ],
)
def test_a_huge_number_is_wrong_usage(fails, tmp_path, name):
    train = ("train", "m", "--data", "d.txt")
    assert f"--{name} must be at most" in fails(*train, f"--{name}", 2**64, code=2)
    for written in ("1.0e+300", "9" * 400, "0x" + "f" * 5000):
        (tmp_path / "run.yaml").write_text(f"{name}: {written}")
        assert f"--{name} must be" in fails(*train, "--config", "run.yaml", code=2)


def test_huge_numbers_of_the_other_commands_and_huge_batches(fails, llama_folder, data):
    train = ("train", "m", "--data", "d.txt")
    assert "tokens a micro-batch" in fails(*train, "--seq-len", 2**20, "--batch-size", 2**10, code=2)
    assert "64 on each machine" in fails(*train, "--processes", 10_000, code=2)
    for name in ("--tokens", "--lora", "--processes"):
        assert f"{name} must be at most" in fails("inspect", llama_folder, name, 10**400, code=2)
    for name in ("--sample-tokens", "--seed"):
        assert f"{name} must be at most" in fails("check", llama_folder, "--data", data, name, 2**64, code=2)
    assert "Lower --steps" in fails("bench", llama_folder, "--steps", 10**12, code=2)


def test_the_largest_seed_trains(fp8, llama_folder, data, tmp_path):
    fp8("train", llama_folder, "--data", data, "--steps", 1, "--seed", 2**64 - 1, "--recipe", "bf16", "-o", "run")
    assert read_run(tmp_path / "run")[0]["status"] == "finished"


def test_a_terminal_that_takes_only_ascii(llama_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama_folder, tmp_path / "mod\u00e8le")
    write_jsonl(tmp_path / "a.jsonl", ["Un caf\u00e9."])
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "argv", ["fp8", "train", "mod\u00e8le", "--data", "a.jsonl", "--dry-run"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it.
    with contextlib.redirect_stdout(terminal), pytest.raises(SystemExit) as ended:
        main()
    shown = terminal.buffer.getvalue()
    assert ended.value.code == 0 and b"mod\\xe8le" in shown and b"Un caf\\xe9." in shown
