"""An option is declared once: its flag, YAML key, Python keyword and record follow from the field."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from fp8cli.cli import app
from fp8cli.commands.check import CheckConfig
from fp8cli.errors import UsageError
from fp8cli.plans.options import PlanOptions
from fp8cli.settings import WeightedPath, flag, options_of
from fp8cli.training.config import TRAIN_OPTIONS

ROOT = Path(__file__).parents[1]
OPTIONS = options_of(CheckConfig) | options_of(PlanOptions) | TRAIN_OPTIONS

NEW_FIELD = '    depth: int = option(3, "A new option.", ge=1, panel="Planning", bench=True)\n'
USES_OF_THE_NEW_FIELD = """
import json, pathlib, sys, torch, typer.testing, fp8cli, fp8cli.cli

def fp8(*words):
    return typer.testing.CliRunner().invoke(fp8cli.cli.app, words).output

model, data = sys.argv[1:]
for command in ("inspect", "convert", "check", "train", "bench", "run"):
    assert "A new option. Default: 3." in fp8(command, "--help"), command
assert json.loads(fp8("inspect", model, "--depth", "4", "--json"))["options"]["depth"] == 4
assert "--depth must be at least 1" in fp8("inspect", model, "--depth", "0")
assert fp8cli.plan(torch.nn.Linear(16, 16), depth=5).options.depth == 5

pathlib.Path("run.yaml").write_text("depth: 6")
fp8("train", model, "--data", data, "--config", "run.yaml", "--steps", "1", "-o", "run")
assert json.loads(pathlib.Path("run/run.json").read_text())["config"]["depth"] == 6
assert "depth: 6" in pathlib.Path("run/fp8-plan.yaml").read_text()
assert "--depth was 6, not 7" in fp8("train", "--resume", "-o", "run", "--depth", "7")
"""


@pytest.mark.slow
def test_one_new_field_is_a_whole_option(llama_folder, data, tmp_path):
    source = shutil.copytree(ROOT / "fp8cli", tmp_path / "fp8cli") / "plans" / "options.py"
    source.write_text(source.read_text().replace("    recompute_mlp: ", NEW_FIELD + "    recompute_mlp: "))
    command = [sys.executable, "-c", USES_OF_THE_NEW_FIELD, llama_folder, data]
    result = subprocess.run(command, cwd=tmp_path, env={**os.environ, "COLUMNS": "200"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_docs_tables_name_every_option():
    rows = [line for page in (ROOT / "docs").glob("*.md") for line in page.read_text().splitlines() if line[:1] == "|"]
    documented = set(re.findall(r"--[\w-]+", "\n".join(rows)))
    assert {flag(name) for name in OPTIONS if name != "model"} - documented == set()


def test_every_option_is_a_flag():
    commands = typer.main.get_command(app).commands.values()
    assert OPTIONS.keys() <= {parameter.name for command in commands for parameter in command.params}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("lr", "2e-5", 2e-5),
        ("lr", 1, 1.0),
        ("steps", 4.0, 4),
        ("steps", "1e3", 1000),
        ("seed", 2**64 - 1, 2**64 - 1),
        ("betas", "0.9,0.95", (0.9, 0.95)),
        ("tracker", "wandb", ("wandb",)),
        ("exclude", [Path("a"), "b"], ("a", "b")),
        ("chat_template", "~/a", Path.home() / "a"),
        ("data", "~/a", (WeightedPath(Path.home() / "a"),)),
        ("data", ["a", {"path": "b", "weight": "5e-1"}], (WeightedPath(Path("a")), WeightedPath(Path("b"), 0.5))),
    ],
)
def test_values_are_converted(name, value, expected):
    assert repr(OPTIONS[name].read(value)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lr", True, "must be a number, not True"),
        ("compile", 1, "must be true or false, not 1"),
        ("arch", 90, "must be text, not 90"),
        ("data", " ", "is empty"),
        ("data", [{"path": "a", "weight": 0}], "weight must be above 0"),
        ("data", [{"path": "a", "weight": 1e9}], "weight must be at most 1,000"),
        ("data", [{"path": "a", "wieght": 2}], "has an item with the unknown key 'wieght'. Did you mean 'weight'"),
        ("data", [{"weight": 2}], "has an item with no 'path'"),
        ("epochs", 0, "must be above 0, not 0"),
        ("lora", 5000, "must be at most 4,096, not 5000"),
        ("tracker", ["wandb", "x"], "cannot be 'x'. Choose from: tensorboard, wandb"),
    ],
)
def test_wrong_values_are_refused_by_flag(name, value, message):
    with pytest.raises(UsageError, match=f"^{flag(name)} {message}"):
        OPTIONS[name].read(value)


def test_help_and_workers_import_no_pydantic():
    code = "import sys, fp8cli.cli, fp8cli.patching.activation; sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
