import json
import os
import shlex
import subprocess
import sys

import pytest
from transformers import AutoConfig

import fp8cli
from tests.support import LLAMA_8B, meta_model, read_run


def config_folder(path, model_type="llama", **settings):
    AutoConfig.for_model(model_type, **settings).save_pretrained(path)
    return path


@pytest.mark.slow
def test_help_imports_no_torch():
    for arguments in (["--help"], ["train", "--help"], ["bench", "--help"], ["--version"]):
        command = [sys.executable, "-X", "importtime", "-m", "fp8cli", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "typer" in imported and not {"torch", "transformers"} & imported


@pytest.mark.slow
def test_a_405b_model_fits_one_screen(fp8, tmp_path):
    shape = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128}
    folder = config_folder(tmp_path / "405b", **{**LLAMA_8B, **shape})
    text = fp8("inspect", folder, "--arch", "h100").stdout
    assert len(text.splitlines()) < 24
    assert "model.layers.*.mlp.up_proj x126" in text and "more than the card's 80 GB" in text
    assert len(json.loads(fp8("inspect", folder, "--json").stdout)["layers"]) == 126 * 7 + 1


def test_it_says_first_when_float8_will_not_pay(fp8, llama_folder, tmp_path):
    for flags in ([], ["--arch", "h100"], ["--arch", "h100", "--recipe", "tensorwise"]):
        assert fp8("inspect", llama_folder, *flags).stdout.startswith("Float8 will not pay")
    text = fp8("inspect", config_folder(tmp_path / "8b", **LLAMA_8B), "--arch", "h100").stdout
    assert "will not pay" not in text and "emulated here" in text


def test_the_command_that_it_suggests_runs_the_plan_that_it_shows(fp8, llama_folder, data, tmp_path):
    flags = ["--include", "*.mlp.*", "--tokens", 128, "--no-compile"]
    words = shlex.split(fp8("inspect", llama_folder, *flags).stdout.splitlines()[-1])
    assert words[:3] == ["Next", "fp8", "train"]
    fp8(*(data if word == "DATA.jsonl" else word for word in words[2:]), "--steps", 1, "-o", "run")
    shown, trained = (json.loads(fp8("inspect", *a, "--json").stdout) for a in ([llama_folder, *flags], ["run"]))
    assert trained == shown
    assert read_run(tmp_path / "run")[0]["fp8_layers"] == 6


@pytest.mark.parametrize("model_type", ["bert", "t5", "vit", "whisper", "llava", "clip", "bridgetower_text_model"])
def test_other_kinds_of_model(fp8, tmp_path, model_type):
    folder = config_folder(tmp_path / model_type, model_type)
    assert json.loads(fp8("inspect", folder, "--json").stdout)["coverage"] > 0.8
    assert ("Next      fp8 train " + str(folder) in fp8("inspect", folder).stdout) == (
        model_type in ("bert", "t5", "llava")
    )


def test_a_users_text_stays_text(fp8, fails, tmp_path):
    name = "[bold]a:smile: $(b)"
    config_folder(tmp_path / name, num_hidden_layers=1)
    assert f"fp8 train '{name}' --data" in fp8("inspect", name).stdout
    assert r"[/red]\x1b[2J" in fails("inspect", "./[/red]\x1b[2J")


@pytest.mark.slow
def test_a_real_process_keeps_data_and_messages_apart(llama_folder):
    def run(*arguments):
        command = [sys.executable, "-m", "fp8cli", "inspect", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})

    done, failed = run(llama_folder, "--json"), run("./nowhere")
    assert (done.returncode, json.loads(done.stdout)["schema"]) == (0, 1)
    assert (failed.returncode, failed.stdout, len(failed.stderr.splitlines())) == (1, "", 1)
    assert "Traceback" in run("./nowhere", "--debug").stderr


@pytest.mark.slow
def test_a_small_model_pays_only_with_cuda_graphs(fp8, tmp_path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    model = meta_model(vocab_size=49152, num_key_value_heads=3, tie_word_embeddings=True, **sizes)
    model.config.save_pretrained(tmp_path)
    shown = fp8("inspect", tmp_path, "--arch", "h100").stdout
    assert "Fused     30 blocks" in shown and "will not pay" not in shown and "not calibrated" not in shown
    assert "That needs fp8 train, which runs its steps as CUDA graphs. Float8's own gain is 1." in shown
    assert not fp8cli.plan(model, arch="h100").float8_layers
    assert "will not pay" in fp8("inspect", tmp_path, "--arch", "h100", "--processes", 2).stdout
    assert "go by mi300x's datasheet, and are not calibrated" in fp8("inspect", tmp_path, "--arch", "mi300x").stdout


def test_it_says_what_is_fused_graphed_and_packed_or_why_not(fp8, tmp_path):
    folder = config_folder(tmp_path, "gemma3_text", num_hidden_layers=2, vocab_size=1024)
    shown = fp8("inspect", folder, "--arch", "h100").stdout
    assert "Fused     2 blocks, on a GPU: MLP x2" in shown and "Packing   samples share rows" in shown
    assert "Graph     fp8 train runs each step as one CUDA graph" in shown
    shown = fp8("inspect", folder, "--arch", "h100", "--no-fuse", "--processes", 2).stdout
    assert "Fused     not 2 blocks: --no-fuse" in shown and "Graph     no: the step runs on several GPUs" in shown
    shown = fp8("inspect", folder, "--arch", "h100", "--no-fuse", "--no-compile", "--tokens", 32768).stdout
    assert shown.startswith("This plan is predicted to be slower than compiled bf16")


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_hybrid_model_names_the_extra_that_it_lacks(fp8, tmp_path, monkeypatch, is_installed):
    monkeypatch.setattr("fp8cli.planner.fast_path.has_fla", lambda: is_installed)
    folder = config_folder(tmp_path, "qwen3_5_text", num_hidden_layers=4, vocab_size=1024)
    assert ("[fla]" in fp8("inspect", folder, "--arch", "h100").stdout) != is_installed


def test_a_card_that_borrows_anothers_rates_keeps_its_own_memory(fp8, tmp_path):
    folder = config_folder(tmp_path, **LLAMA_8B | {"num_hidden_layers": 2})
    assert "For 10.5 GiB: " in fp8("inspect", folder, "--arch", "rtx 4070").stdout  # The CUDA context takes the rest.
    assert "more than the card's 12 GB" in fp8("inspect", folder, "--arch", "rtx 4070", "--tokens", 2**20).stdout
