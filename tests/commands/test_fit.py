"""`fp8 inspect --fit`, the advice after running out of memory, and hints for other trainers' names."""

import json
import shlex

import pytest
import torch

from fp8cli.other_names import hint_for
from fp8cli.settings import flag
from fp8cli.training import run
from fp8cli.training.config import TRAIN_OPTIONS
from tests.support import LLAMA_8B, byte_tokenizer, meta_model


@pytest.fixture
def wide(tmp_path):
    """Four of Llama-8B's blocks, with no weights: 3.6 GiB in bf16."""
    meta_model(**LLAMA_8B | {"num_hidden_layers": 4}).config.save_pretrained(tmp_path / "wide")
    byte_tokenizer().save_pretrained(tmp_path / "wide")
    return "wide"


def test_seq_len_and_batch_size_are_the_predicted_batch(fp8, fails, wide):
    def plan(*flags):
        return json.loads(fp8("inspect", wide, "--arch", "h100", "--json", *flags).stdout)

    short, long = plan("--seq-len", 2048, "--batch-size", 4), plan("--seq-len", 8192, "--batch-size", 1)
    assert short == plan("--tokens", 8192) and long["options"]["tokens"] == 8192
    assert long["predicted_speedup"] < short["predicted_speedup"], "attention takes more of a long row's time"
    assert "Give those two instead" in fails("inspect", wide, "--tokens", 64, "--seq-len", 8, code=2)
    assert "more than this model's 8192 positions" in fails("inspect", wide, "--seq-len", 9000)


@pytest.mark.parametrize("flags", [[], ["--max-memory", 9, "--batch-size", 6], ["--max-memory", 4.5]], ids=str)
def test_train_agrees_that_each_command_fits(fp8, wide, data, pretend_gpu, flags):
    pretend_gpu("NVIDIA H100 80GB HBM3", "sm90")
    setups = json.loads(fp8("inspect", wide, "--fit", "--json", *flags).stdout)["fit"]
    assert {setup["lora"] for setup in setups} >= {16} | ({None} if 4.5 not in flags else set())
    for setup in setups:
        words = [data if word == "DATA.jsonl" else word for word in shlex.split(setup["command"])[1:]]
        said = fp8(*words, "--dry-run").stdout
        assert f"Memory    {setup['predicted_memory_gib']:.1f} GiB" in said and "Nothing is predicted" not in said
        assert "--batch-size" not in flags or "--processes" in words or "of 6 rows each" in said
        assert ("changes the numerics" in str(setup["remark"])) == bool({"adamw-8bit", "fp8"} & set(words))


def test_what_does_not_fit_is_not_the_next_command(fp8, wide):
    said = fp8("inspect", wide, "--arch", "h100", "--max-memory", 3).stdout
    assert "Nothing is predicted to fit" in said and "--batch-size" not in said, "the weights alone are too large"
    listed = fp8(*shlex.split(said.partition("Next      fp8 ")[2])).stdout
    assert "All weights" in listed and "LoRA of rank 16" in listed


def test_running_out_of_memory_gives_the_advice_of_fit(fp8, fails, wide, data, pretend_gpu, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    pretend_gpu("NVIDIA H100 80GB HBM3", "sm90")
    monkeypatch.setattr(run, "load_base", run_out)
    message = fails("train", wide, "--data", data, "--batch-size", 8)
    advice, command = message.partition("predicted to fit: ")[2].split(". For other settings: fp8 ")
    first = json.loads(fp8(*shlex.split(command), "--json").stdout)["fit"][0]
    assert "--max-memory" in advice and all(f"--{part.strip()}" in first["command"] for part in advice.split("--")[1:])


def test_every_unknown_key_and_flag_gets_its_hint(fp8, tmp_path):
    hints = {"learning_rate": "lr", "num_train_epochs": "epochs", "micro_batch_size": "batch_size", "lora_r": "lora"}
    hints |= {"val_set_size": "eval_fraction", "warmup_steps": "warmup", "hub_model_id": "push_to_hub"}
    hints |= {"gradient_checkpointing": "activation_checkpointing", "seq_lenn": "seq_len"}
    (tmp_path / "run.yaml").write_text("".join(f"{key}: 1\n" for key in hints))
    in_yaml = fp8("train", "--config", "run.yaml", code=2).stderr
    as_flags = fp8("train", "model", *(x for key in hints for x in (f"--{key}", 1)), "--bf16=True", code=2).stderr
    for theirs, ours in hints.items():
        for said, spell in ((in_yaml, str), (as_flags, flag)):
            assert f"'{spell(ours)}'" in said.partition(f"{theirs}'. ")[2].partition(".")[0]
    assert "'--bf16'. Leave it out" in as_flags


def test_every_hint_names_an_option_that_exists():
    from fp8cli.other_names import _HINTS

    assert not _HINTS.keys() & TRAIN_OPTIONS.keys()
    assert [x for x in _HINTS if hint_for(x, TRAIN_OPTIONS, flag).startswith(("Did you", "See --help"))] == []
