"""Runs the tutorial's commands, on a tiny model in a folder with the name of its model."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import TEMPLATE, read_jsonl, read_run, save_folder, small_model

TUTORIAL = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
FILES = re.findall(r"[Ss]ave this as `(\S+)`:\n\n```\w+\n(.*?)```", TUTORIAL, re.DOTALL)
COMMANDS = re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", TUTORIAL, re.MULTILINE)


@pytest.mark.slow
def test_every_command_runs_and_prints_lines_like_those_shown(fp8, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("fp8cli.training.evaluation.evaluator.MOST_NEW_TOKENS", 4)
    model = small_model(initializer_range=0.1, tie_word_embeddings=True, max_position_embeddings=2048)
    save_folder(model, tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct", chat_template=TEMPLATE)
    for name, text in FILES:
        (tmp_path / name).write_text(text)
    for command, shown in COMMANDS:
        program, *arguments = shlex.split(command)
        if program == "python":
            monkeypatch.setattr("sys.argv", arguments)
            runpy.run_path(arguments[0])
        elif program == "cat":
            assert read_jsonl(tmp_path / arguments[0])
        else:
            printed = fp8(*arguments, code=2 if shown.startswith("Error") else 0).output
            # The figures and the layers' names are another model's, so only a line's first words are compared.
            starts = re.findall(r"^[A-Z][a-z-]+(?: [a-z-]+)*", shown, re.MULTILINE)
            assert not [start for start in starts if start not in printed], f"{command}\n{printed}"

    record, lines = read_run(tmp_path / "runs" / "cat")
    assert [line["step"] for line in lines if "eval_loss" in line] == [4, 8, 12, 16]
    assert record["saved_step"] == record["best_step"] and record["eval_loss"] < record["initial_eval_loss"]
    assert [x["step"] for x in read_jsonl(tmp_path / "runs" / "cat" / "samples.jsonl")] == [0, 4, 8, 12, 16]
    assert AutoTokenizer.from_pretrained("step-12").tokenize("Brindle") == ["Brindle"]
    uploaded = hub.repos["me/office-cat"]
    assert uploaded.private and {"README.md", "loss.svg", "model.safetensors"} <= uploaded.files.keys()
