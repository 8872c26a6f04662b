import math
import signal
import subprocess
import sys
import time

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8cli
from fp8cli.training.step.stepper import Stepper
from tests.support import SENTENCES, byte_tokenizer, read_run, save_folder, small_model, snapshot, write_jsonl


@pytest.mark.slow
def test_a_run_lowers_the_loss_and_leaves_a_plain_folder(fp8, llama_folder, data, tmp_path, device):
    held_out = write_jsonl(tmp_path / "eval.jsonl", ["The cat sat on the mat. It was day 77.", "The cat sat."])
    flags = ["--steps", 30, "--lr", 5e-3, "--grad-accum", 2, "--batch-size", 2, "--layers", "all"]
    result = fp8("train", llama_folder, "--data", data, "--eval-data", held_out, *flags)
    folder = tmp_path / "runs" / f"{llama_folder.name}-1"
    record, metrics = read_run(folder)
    on_cpu = device == "cpu"
    facts = {"schema": 1, "recipe": "rowwise-forward", "world_size": 1, "fp8_layers": 15, "status": "finished"}
    assert record.items() >= {**facts, "emulated": on_cpu, "fused_loss": True, "packing": "boundaries"}.items()
    assert record["config"].items() >= {"seq_len": 64, "steps": 30, "layers": "all", "compile": not on_cpu}.items()
    assert ("emulated" in result.stdout) == on_cpu and "tokens/s" in result.stderr and "left" in result.stderr
    assert [line["step"] for line in metrics] == list(range(1, 31))
    assert set(metrics[0]) == {"step", "loss", "lr", "grad_norm", "tokens", "tokens_per_second"}
    assert (metrics[0]["lr"], metrics[-1]["lr"]) == pytest.approx((5e-3, 5e-4))
    assert record["eval_loss"] < record["initial_eval_loss"] / 2

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config._attn_implementation == "sdpa"
    ids = [
        tokenizer(f"{text}<eos>", return_tensors="pt").input_ids
        for text in ("The cat sat on the mat. It was day 77.", "The cat sat.")
    ]
    total = sum(model(x, labels=x).loss.item() * (x.numel() - 1) for x in ids)
    assert total / sum(x.numel() - 1 for x in ids) == pytest.approx(record["eval_loss"], rel=1e-5 if on_cpu else 2e-2)
    assert "Float8Linear" in repr(fp8cli.load(folder))


@pytest.mark.slow
def test_an_epoch_by_default_and_a_fresh_folder_each_time(fp8, llama_folder, data, tmp_path):
    def run(number, *flags):
        fp8("train", llama_folder, "--data", data, *flags)
        return read_run(tmp_path / "runs" / f"{llama_folder.name}-{number}")[1]

    def losses(metrics):
        return [line["loss"] for line in metrics]

    first, tokens = run(1), sum(len(text) + 1 for text in SENTENCES)
    assert sum(line["tokens"] for line in first) == tokens
    assert losses(run(2, "--activation-checkpointing")) == losses(first) != losses(run(3, "--seed", 1))
    assert sum(line["tokens"] for line in run(4, "--epochs", 2, "--global-batch-size", 20)) == 2 * tokens


def test_from_a_yaml_config_and_a_text_file(fp8, llama_folder, tmp_path):
    (tmp_path / "book.txt").write_text("\n\n".join(SENTENCES))
    (tmp_path / "run.yaml").write_text(f"model: {llama_folder}\ndata: book.txt\noutput: run\nsteps: 9\nrecipe: bf16\n")
    result = fp8("train", "--config", "run.yaml", "--steps", 2, "--seq-len", 33)
    record, metrics = read_run(tmp_path / "run")
    assert (record["recipe"], record["fp8_layers"], len(metrics)) == ("bf16", 0, 2)
    assert "no float8" in result.stdout and "Quick start" not in result.stderr


def test_a_recurrent_model_gets_a_row_for_each_sample(fp8, data, tmp_path):
    folder = save_folder(small_model("mamba", state_size=4), tmp_path / "mamba")
    assert "each sample gets a row" in fp8("train", folder, "--data", data, "--steps", 1, "-o", "run").stderr
    assert read_run(tmp_path / "run")[0]["packing"] == "none"


def test_a_finished_run_outlives_everything_but_a_finished_replacement(fp8, fails, llama_folder, data, tmp_path):
    train = ["train", llama_folder, "--data", data, "-o", "run", "--steps"]
    fp8(*train, 1)
    (tmp_path / "run" / "notes.txt").write_text("mine")
    before = snapshot(tmp_path / "run")
    assert "holds a finished run" in fails(*train, 2)
    assert "at step" in fails(*train, 9, "--overwrite", "--lr", 1e30)
    assert {name: x for name, x in snapshot(tmp_path / "run").items() if "in-progress" not in name} == before
    fp8(*train, 2, "--overwrite")
    record, metrics = read_run(tmp_path / "run")
    assert (record["status"], len(metrics)) == ("finished", 2)
    assert {path.name for path in (tmp_path / "run").iterdir()} == set(before)


@pytest.mark.slow
def test_a_failed_run_saves_no_model_and_may_be_started_again(fp8, fails, llama_folder, data, tmp_path):
    train = ["train", llama_folder, "--data", data, "-o", "run", "--steps", 9]
    assert "Lower --lr" in fails(*train, "--lr", 1e30)
    record, metrics = read_run(tmp_path / "run")
    assert record["status"] == "failed" and all(math.isfinite(line["loss"]) for line in metrics)
    assert set(snapshot(tmp_path / "run")) == {"run.json", "metrics.jsonl"}
    fp8(*train)


def test_a_held_out_loss_that_is_no_longer_finite_fails_and_saves_no_model(fails, data, tmp_path, monkeypatch):
    """Only the held-out text has the letter whose embedding is spoilt."""
    model = small_model()
    letter = byte_tokenizer().convert_tokens_to_ids("Z")

    def step_and_spoil(stepper, *arguments, original=Stepper.step):
        results = original(stepper, *arguments)
        stepper.model.model.embed_tokens.register_forward_hook(lambda _, ids, x: x / (ids[0] != letter)[..., None])
        return results

    monkeypatch.setattr(Stepper, "step", step_and_spoil)
    train = ["train", save_folder(model, tmp_path / "model"), "--data", data, "--steps", 1, "-o", "run"]
    assert "held-out loss is not finite" in fails(*train, "--eval-data", write_jsonl(tmp_path / "eval.jsonl", ["Zoo"]))
    assert read_run(tmp_path / "run")[0]["eval_loss"] is None
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_sampling_settings_that_transformers_loads_but_will_not_save(fp8, data, tmp_path):
    folder = save_folder(small_model(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    fp8("train", folder, "--data", data, "--steps", 1, "-o", "run")
    assert AutoModelForCausalLM.from_pretrained("run").generation_config.temperature == 0.6


def test_weights_that_are_not_finite_are_named_at_step_one(fails, data, tmp_path):
    model = small_model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    message = fails("train", save_folder(model, tmp_path / "nan"), "--data", data, "--eval-data", data)
    assert "at step 1" in message and "first in model.layers.1.mlp.up_proj" in message


@pytest.mark.slow
def test_metrics_appear_while_a_real_process_runs(llama_folder, data, tmp_path):
    command = [
        sys.executable,
        "-m",
        "fp8cli",
        "train",
        llama_folder,
        "--data",
        data,
        "--steps",
        "100000",
        "-o",
        tmp_path,
    ]
    metrics = tmp_path / "metrics.jsonl"
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    record, lines = read_run(tmp_path)
    assert (process.returncode, record["status"], lines[0]["step"]) == (130, "interrupted", 1)


@pytest.mark.gpu
def test_when_nothing_pays_on_a_gpu(fp8, fails, llama_folder, data, tmp_path):
    train = ["train", llama_folder, "--data", data, "--steps", 2, "--no-compile"]
    assert "will not pay" in fp8(*train, "-o", "run").stderr.splitlines()[0]
    assert read_run(tmp_path / "run")[0].items() >= {"recipe": "bf16", "fp8_layers": 0, "emulated": False}.items()
    assert "--layers all" in fails(*train, "--recipe", "tensorwise")


@pytest.mark.gpu
def test_another_arch_is_emulated_on_a_gpu_only_when_asked(fp8, fails, llama_folder, data, tmp_path):
    train = ["train", llama_folder, "--data", data, "--steps", 2, "--no-compile", "--arch", "mi300x", "-o", "run"]
    assert "--emulate" in fails(*train)
    assert "emulated" in fp8(*train, "--emulate").stdout
    assert read_run(tmp_path / "run")[0].items() >= {"arch": "gfx942", "fp8_layers": 15, "emulated": True}.items()


@pytest.mark.hub
def test_the_quick_start_teaches_the_real_smollm2(fp8, tmp_path):
    assert fp8("train", "--arch", "auto").stderr.startswith("Quick start")
    folder = tmp_path / "runs" / "SmolLM2-135M-Instruct-1"
    record, metrics = read_run(folder)
    assert (record["fp8_layers"], record["emulated"]) == (30 * 7 + 1, True)
    assert record["eval_loss"] < 0.8 * record["initial_eval_loss"] and metrics[-1]["loss"] < metrics[0]["loss"]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    answer = model.generate(**tokenizer("Term: cache\n", return_tensors="pt"), max_new_tokens=4, do_sample=False)
    assert "In plain words" in tokenizer.decode(answer[0])


@pytest.mark.hub
@pytest.mark.parametrize(("arch", "dtype"), [("auto", "float8_e4m3fn"), ("mi300x", "float8_e4m3fnuz")])
def test_the_real_gpt2_trains_its_48_conv1d_layers(fp8, data, tmp_path, arch, dtype):
    flags = ["--steps", 3, "--seq-len", 45, "--batch-size", 1, "--lr", 1e-4, "--head", "auto", "--arch", arch]
    fp8("train", "openai-community/gpt2", "--data", data, "--eval-data", data, "-o", "run", *flags)
    record, _ = read_run(tmp_path / "run")
    assert record["fp8_layers"] == 48 + 1
    assert record["eval_loss"] < 0.9 * record["initial_eval_loss"]
    assert repr(fp8cli.load("run").transformer.h[0]).count("Float8Conv1D") == 4
    assert f"dtypes: {{forward: {dtype}," in (tmp_path / "run" / "fp8-plan.yaml").read_text()
