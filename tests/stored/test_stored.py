"""Folders that the last release without manifests and checksums wrote, from the model and data of checkpoint-schema-1.

`adapter` is a finished LoRA run, and `exported` its export. `stopped` is a full fine-tune that got SIGTERM at step 3.
`overwritten` is that fine-tune run to its end, under a LoRA run that was to replace it and was stopped at step 3.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support import course, snapshot, tensors_in, write_files

HERE = Path(__file__).parent
MINE = {"vocab.txt": b"mine", "README.md": b"mine", "checkpoints/step-100/a.pt": b"mine", "in-progress/a.txt": b"mine"}


@pytest.fixture(autouse=True)
def _project(tmp_path):
    for folder in (HERE / "without-manifest", HERE.parent / "training" / "checkpoint-schema-1"):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("stopped", "unbroken"), [("stopped", "overwritten"), ("overwritten", "adapter")])
def test_a_stopped_run_resumes_to_the_same_losses(fp8, tmp_path, stopped, unbroken):
    expected, files = course(tmp_path / unbroken), snapshot(tmp_path / unbroken).keys()
    assert "Resuming after step 3" in fp8("train", "--resume", "-o", stopped).stderr
    found = course(tmp_path / stopped)
    assert [line[-2:] for line in found] == [line[-2:] for line in expected]
    assert [line[1] for line in found] == pytest.approx([line[1] for line in expected], rel=2e-3)
    top_level = {name for name in files if "/" not in name}
    new = {".fp8-files.json", "generation_config.json", "README.md", "loss.svg"}
    assert snapshot(tmp_path / stopped).keys() == top_level | new


def test_an_adapter_exports_as_it_did_and_knows_its_base(fp8, fails, tmp_path):
    fp8("export", "adapter", "--base", "model", "-o", "out")
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "exported"), rtol=2**-7, atol=0)
    record = json.loads((tmp_path / "adapter" / "run.json").read_text())
    record["versions"]["transformers"] = transformers.__version__  # With another release, it is only a warning.
    (tmp_path / "adapter" / "run.json").write_text(json.dumps(record))
    assert "does not match" not in fp8("export", "adapter", "--base", "model", "-o", "out", "--overwrite").stderr
    changed = {key: x * 1.1 if "up_proj" in key else x for key, x in tensors_in(tmp_path / "model").items()}
    save_file(changed, tmp_path / "model" / "model.safetensors", {"format": "pt"})
    assert "the fingerprint in its run.json differs" in fails("export", "adapter", "--base", "model", "-o", "other")


@pytest.mark.parametrize("folder", ["adapter", "exported", "overwritten", "stopped"])
def test_overwriting_removes_only_names_that_the_release_wrote(fp8, tmp_path, folder):
    write_files(tmp_path / folder, MINE)
    flags = ["--data", "chats.jsonl", "--steps", 1, "--recipe", "bf16", *["--lora", 1] * (folder != "adapter")]
    fp8("train", "model", *flags, "-o", folder, "--overwrite")
    fp8("train", "model", *flags, "-o", "fresh")
    files = snapshot(tmp_path / folder)
    assert files.items() >= MINE.items() and files.keys() == snapshot(tmp_path / "fresh").keys() | MINE.keys()
