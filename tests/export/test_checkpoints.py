"""Exports of checkpoints and of stopped runs."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support import TEMPLATE, save_folder, small_model, small_moe, snapshot, tensors_in


@pytest.mark.parametrize("kind", ["tied", "experts", "lora"])
def test_a_checkpoint_exports_as_the_run_that_ended_there(fp8, chats, stop_at, tmp_path, kind):
    model = small_moe() if kind == "experts" else small_model(tie_word_embeddings=True)
    base = save_folder(model.bfloat16(), tmp_path / "base")
    (tmp_path / "chat.jinja").write_text(TEMPLATE.replace("<eos>", "<end>"))
    command = ["train", base, "--data", chats, "--chat-template", "chat.jinja", "--add-token", "<end>", "--lr", 3e-3]
    command += ["--schedule", "constant", "--warmup", 0, "--recipe", "bf16", *["--lora", 2] * (kind == "lora")]
    fp8(*command, "--steps", 2, "-o", "finished")
    stop_at(2, *command, "--steps", 9, "-o", "stopped")
    before = snapshot(tmp_path / "stopped")
    fp8("export", "finished", "-o", "a")
    assert "newest checkpoint, of step 2" in fp8("export", "stopped", "-o", "b").stderr
    first, second = snapshot(tmp_path / "a"), snapshot(tmp_path / "b")
    assert first.keys() == second.keys() and snapshot(tmp_path / "stopped") == before
    assert {name for name in first if first[name] != second[name]} == {"README.md", ".fp8-files.json"}
    assert b"257" in second["generation_config.json"]


def test_a_checkpoint_of_an_earlier_release_exports(fp8, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "training" / "checkpoint-schema-1", tmp_path, dirs_exist_ok=True)
    fp8("export", "run/checkpoints/step-000003", "-o", "out")
    stored = tensors_in(tmp_path / "run" / "checkpoints" / "step-000003")
    for key, tensor in tensors_in(tmp_path / "out").items():
        torch.testing.assert_close(tensor.float(), stored[f"model.{key}"].float(), rtol=2**-7, atol=0)


def test_a_checkpoint_that_cannot_be_exported_says_why(fp8, fails, chats, stop_at, tmp_path):
    base = save_folder(small_model(), tmp_path / "base", chat_template=TEMPLATE)
    stop_at(1, "train", base, "--data", chats, "--lora", 2, "--recipe", "bf16", "-o", "run")
    checkpoint, export = tmp_path / "run" / "checkpoints" / "step-000001", ["export", "-o", "out"]
    assert "The run has: step-000001" in fails(*export, "run/checkpoints/step-7", code=2)
    assert "needs its run's run.json" in fails(*export, shutil.copytree(checkpoint, tmp_path / "alone"))
    assert "Choose another -o" in fails("export", checkpoint, "-o", "run", code=2)
    base.rename("moved")
    assert "add --base" in fails(*export, "run")
    save_folder(small_model(seed=1), base, chat_template=TEMPLATE)
    assert "does not match the model" in fails(*export, "run") and not (tmp_path / "out").exists()
    fp8("export", "run", "-o", "merged", "--base", "moved", "--format", "fp8-dynamic")
    path = next(checkpoint.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    assert "does not match its checksum" in fails(*export, checkpoint)
    shutil.rmtree(checkpoint)
    assert "no model and no checkpoint yet" in fails(*export, "run")
