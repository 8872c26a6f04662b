import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from fp8cli.training.step.loss import CausalLoss
from tests.support import change_config, read_run, save_folder, small_model


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "remedy"), [("owner/gated", "Accept its terms"), ("owner/absent", "Check the name; if")]
)
def test_a_gated_or_missing_model(tmp_path, model, remedy):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-m", "fp8cli", "inspect", model]
        result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **hub})
        server.shutdown()
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert model in message and remedy in message and "hf auth login" in message


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is broken"),
        ("[1]", "is broken"),
        ("{}", "config.json"),
        ('{"model_type": "llama9"}', "'llama9'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "intermediate_size": -4}', "is broken"),
    ],
)
def test_a_broken_config(fails, folder, content, message):
    (folder / "config.json").write_text(content)
    assert message in fails("inspect", folder)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("config.json", "no config.json"),
        ("*.safetensors", "Cannot load the weights"),
        ("tokenizer*", "tokenizer files"),
    ],
)
def test_missing_files(fails, folder, data, tmp_path, pattern, message):
    for path in folder.glob(pattern):
        path.unlink()
    assert message in fails("train", folder, "--data", data)
    assert not (tmp_path / "runs").exists()


def test_missing_weights_are_never_made_up(fails, folder, data):
    change_config(folder, num_hidden_layers=3)
    assert "no weights for model.layers.2" in fails("train", folder, "--data", data)


def test_remote_code_runs_only_when_asked_for(fp8, fails, folder, data, tmp_path):
    (folder / "custom.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class CustomForCausalLM(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.CustomForCausalLM"}
    change_config(folder, model_type="custom", auto_map=classes, architectures=["CustomForCausalLM"])
    train = ["train", "--data", data, "--steps", 1, "-o", "run"]
    for command in (["inspect"], ["convert", "-o", "out"], ["bench"], train):
        assert "--trust-remote-code" in fails(*command, folder)
    assert not (tmp_path / "ran").exists()
    fp8(*train, folder, "--trust-remote-code")
    assert (tmp_path / "ran").exists() and (tmp_path / "run" / "custom.py").exists()


def test_a_config_cannot_ask_for_a_kernel_from_the_hub(fp8, folder):
    change_config(folder, attn_implementation="flash_attention_2")
    assert "15 of 15 layers" in fp8("inspect", folder).stdout


def test_quantized_checkpoints_are_refused_by_name(fp8, fails, folder, data):
    change_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    (folder / "model.safetensors").unlink()
    assert "GPTQ" in fails("train", folder, "--data", data)
    assert "GPTQ" in fails("convert", folder, "-o", "out")
    assert "GPTQ" in fp8("inspect", folder).stdout.splitlines()[-1]
    assert "GGUF" in fails("inspect", "model.gguf")


def test_wrong_usage(fails, folder, data, tmp_path):
    (tmp_path / "run.yaml").write_text("learning_rate: 1")
    assert "unknown key 'learning_rate'" in fails("train", folder, "--config", "run.yaml", code=2)
    assert "--data" in fails("train", folder, code=2)
    assert "matches no linear layer" in fails("inspect", folder, "--include", "*.ffn.*", code=2)
    assert "--only" in fails("bench", folder, "--only", "jax", code=2)


def test_what_cannot_be_trained(fails, folder, data, tmp_path, monkeypatch):
    (tmp_path / "empty.txt").touch()
    assert "holds no text" in fails("train", folder, "--data", "empty.txt")
    assert "No such file" in fails("train", folder, "--data", "absent.txt")
    assert "64 positions" in fails("train", folder, "--data", data, "--seq-len", 65)
    narrow = save_folder(small_model(vocab_size=100, bos_token_id=0, eos_token_id=0), tmp_path / "narrow")
    assert "embeds only 100" in fails("train", narrow, "--data", data)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "neither a rank nor one process" in fails("train", folder, "--data", data, code=2)
    monkeypatch.delenv("WORLD_SIZE")
    change_config(folder, architectures=["LlamaForSequenceClassification"])
    assert "classification needs text and label" in fails("train", folder, "--data", data)
    assert "no llama model for mlm" in fails("train", folder, "--data", data, "--task", "mlm")
    assert "takes causal language models" in fails("bench", folder)
    change_config(folder, architectures=["LlamaForQuestionAnswering"])
    assert "knows no task" in fails("train", folder, "--data", data)


def test_a_gpu_without_float8(fails, folder, data, pretend_gpu):
    pretend_gpu("NVIDIA A100", "sm80")
    assert "--recipe bf16" in fails("train", folder, "--data", data)


def test_running_out_of_gpu_memory(fails, folder, data, device, monkeypatch, tmp_path):
    def allocate_too_much(*_):
        if device == "cuda":
            torch.empty(2**42, device=device)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(CausalLoss, "__call__", allocate_too_much)
    message = fails("train", folder, "--data", data, "-o", "run")
    assert "out of memory" in message and "--batch-size" in message and "--activation-checkpointing" in message
    assert read_run(tmp_path / "run")[0]["status"] == "failed"
