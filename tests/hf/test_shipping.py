"""The model card, and uploads to a stand-in for the Hub."""

import shutil
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from fp8cli.training.step.stepper import Stepper
from tests.support import read_run, snapshot


@pytest.fixture
def short(train):
    return [*train, "--steps", 2, "--recipe", "bf16"]


def test_the_card_tells_the_run_and_keeps_the_bases_terms(fp8, chat_folder, chats, tmp_path):
    base = shutil.copytree(chat_folder, tmp_path / "secret" / "base")
    (base / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: mit\r\ndatasets: [old]\r\n---\r\nThe base.")
    data = shutil.copy(chats, tmp_path / "secret" / "`a`|<img src=x>.jsonl")
    flags = ["--eval-fraction", 0.2, "--eval-every", 1, "--steps", 2, "--lora", 2, "--add-token", "<b>\n# x"]
    fp8("train", base, "--data", data, *flags, "-o", "run")
    record, lines = read_run(tmp_path / "run")
    fp8("export", "run", "-o", "merged")
    for folder, library in (("run", "peft"), ("merged", "transformers")):
        card = ModelCard.load(tmp_path / folder / "README.md")
        assert (card.data.license, card.data.library_name, card.data.datasets) == ("mit", library, None)
        facts = (
            f"{record['eval_loss']:.4f}",
            f"{lines[0]['loss']:.4f}",
            "`--lora` | `2`",
            "`rowwise-forward`",
            "emulated",
        )
        assert all(fact in card.text for fact in facts) and "secret" not in str(card)
        page = MarkdownIt("commonmark").enable("table").render(card.text)
        assert "<td><code>`a`|&lt;img src=x&gt;.jsonl</code></td>" in page and "<b>" not in page
        assert (tmp_path / folder / "README.base.md").read_bytes() == (base / "README.md").read_bytes()
        curves = ElementTree.parse(tmp_path / folder / "loss.svg").findall("{*}polyline")
        assert [len(curve.get("points").split()) for curve in curves] == [2, 3]


def test_a_run_and_an_export_are_uploaded_privately(fp8, short, stop_at, hub, tmp_path):
    stop_at(1, *short, "--lora", 2, "--save-every", 1, "--push-to-hub", "cat", "-o", "run")
    repo = hub.repos["me/cat"]
    assert repo.private and not repo.files
    (tmp_path / "run" / "notes.txt").write_text("mine")
    assert f"Uploaded to {hub.address}/me/cat" in fp8("train", "--resume", "-o", "run").stdout
    local = snapshot(tmp_path / "run")
    left = {name.partition("/")[0] for name in local.keys() - repo.files.keys()}
    assert repo.files.items() <= local.items() and left == {".fp8-files.json", "checkpoints", "notes.txt", "run.json"}
    fp8("train", "--resume", "-o", "run")
    assert repo.commits == 1

    repo.files["LICENSE.extra"] = b"theirs"
    fp8("export", "run", "-o", "out", "--push-to-hub", "me/cat")
    assert repo.files["model.safetensors"] == (tmp_path / "out" / "model.safetensors").read_bytes()
    assert "adapter_config.json" not in repo.files and "LICENSE.extra" in repo.files


def test_the_token_is_checked_before_training(fp8, fails, short, hub, tmp_path, monkeypatch):
    command = [*short, "--push-to-hub", "me/cat", "-o", "run"]
    fp8(*command, "--dry-run")
    assert not hub.repos
    fp8(*short, "--push-to-hub", "me/open", "--public", "-o", "open")
    assert not hub.repos["me/open"].private
    monkeypatch.setattr(Stepper, "step", None)
    assert "is public. Add --public" in fails(*command, "--push-to-hub", "me/open")
    assert "such as owner/name" in fails(*command, "--push-to-hub", "a/b/c", code=2)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "absent"))
    for token, message in {
        "": "there is none",
        "bad": "does not let",
        "read": "only read",
        "scoped": "does not let",
    }.items():
        monkeypatch.setenv("HF_TOKEN", token)
        for name in ("me/cat", "me/open"):
            assert message in fails(*command, "--push-to-hub", name, "--public")
        assert message in fails("export", "open", "-o", "out", "--push-to-hub", "me/cat")
    assert not (tmp_path / "run").exists() and not (tmp_path / "out").exists()


def test_a_failed_upload_loses_nothing_and_is_retried(fp8, fails, short, hub):
    hub.refuses_commits = True
    message = fails(*short, "--push-to-hub", "me/cat", "-o", "run")
    assert "The model is saved in run" in message and "Out of storage" in message
    hub.refuses_commits = False
    fp8(*message.partition("To upload it: fp8 ")[2].split())
    assert {"model.safetensors", "README.md", "loss.svg"} <= hub.repos["me/cat"].files.keys()
