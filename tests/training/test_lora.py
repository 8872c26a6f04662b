import json
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8cli.planner.planner import resolve_request
from fp8cli.training.batching.batches import make_batch
from fp8cli.training.config import StepConfig
from fp8cli.training.lora import add_adapters
from fp8cli.training.step.planning import plan_for_training
from fp8cli.training.step.stepper import Stepper
from tests.support import (
    ScaledMmCalls,
    answer_loss,
    chat,
    float8_names,
    read_run,
    save_folder,
    small_model,
    snapshot,
    write_records,
)
from tests.training.test_step import ROWS, take_steps

PROJECTIONS = ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]


def lora_stepper(model, **settings):
    config, request = StepConfig(lora=4, **settings), resolve_request({"layers": "all"}, "train")
    plan = plan_for_training(model, request, config)
    add_adapters(model, config)
    return Stepper(model, plan, request.target, config)


@pytest.mark.slow
def test_packed_chats_give_a_standard_adapter(fp8, chat_folder, chats, tmp_path, device):
    base, flags = snapshot(chat_folder), ["--lora", 8, "--steps", 20, "--lr", 1e-2, "--layers", "all"]
    result = fp8("train", chat_folder, "--data", chats, "--eval-data", chats, "-o", "run", *flags)
    record, _ = read_run(tmp_path / "run")
    assert (record["fp8_layers"], record["packing"], record["config"]["compile"]) == (15, "boundaries", device != "cpu")
    assert record["data"]["rows"] < record["data"]["samples"] and record["eval_loss"] < record["initial_eval_loss"] / 2
    assert "The adapter is in run" in result.stdout and snapshot(chat_folder) == base
    settings = json.loads((tmp_path / "run" / "adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], sorted(settings["target_modules"])) == (8, 16, PROJECTIONS)
    dtypes = {tensor.dtype for tensor in load_file(tmp_path / "run" / "adapter_model.safetensors").values()}
    assert dtypes == {torch.float32 if device == "cpu" else torch.bfloat16}
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    for loader in (AutoPeftModelForCausalLM, AutoModelForCausalLM):
        loss = answer_loss(loader.from_pretrained(tmp_path / "run").cpu().eval(), tokenizer, chats)
        assert loss == pytest.approx(record["eval_loss"], rel=1e-4 if device == "cpu" else 3e-2)


def test_the_frozen_base_runs_two_float8_gemms_and_adapters_stay_bf16():
    model = small_model().bfloat16()
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    stepper = lora_stepper(model, compile=False)
    with ScaledMmCalls() as seen:
        stepper.step([make_batch(ROWS, True)], lr=1e-2)
    firsts = [first.dtype for first, _ in seen.calls]
    # The first block's q, k and v have no input gradient to give; the head has nothing else.
    assert (firsts.count(torch.float8_e4m3fn), firsts.count(torch.float8_e5m2)) == (14, 14 - 3 + 1)
    assert all(name.endswith((".base_layer", "lm_head")) for name in float8_names(model))
    for name, parameter in model.named_parameters():
        assert parameter.dtype == torch.bfloat16 and parameter.requires_grad == (".lora_" in name)
        if ".lora_A" not in name:
            assert parameter.any() if ".lora_" in name else parameter.equal(before[name.replace(".base_layer", "")])


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
def test_compiled_adapters_follow_eager_without_a_graph_break(device, checkpointing):
    losses = {}
    counters.clear()
    for compiled in (False, True):
        model = small_model(initializer_range=0.1).to(torch.bfloat16 if device == "cuda" else torch.float32)
        stepper = lora_stepper(model, compile=compiled, activation_checkpointing=compiled and checkpointing, fuse=False)
        losses[compiled] = [result.loss for result in take_steps(stepper, [[make_batch(ROWS, True, (3, 64))]] * 6)]
        assert stepper.converted.float8_layers == 15
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] >= 2
    assert losses[True] == pytest.approx(losses[False], rel=2e-2) and losses[True][-1] < 0.95 * losses[True][0]


@pytest.mark.slow
def test_planning_options_name_layers_as_inspect_does(fp8, llama_folder, data, tmp_path):
    fp8("convert", llama_folder, "-o", "planned", "--exclude", "*.o_proj")
    fp8("train", "planned", "--data", data, "--lora", 2, "--lora-alpha", 3, "--steps", 1, "-o", "run")
    record, _ = read_run(tmp_path / "run")
    assert (record["fp8_layers"], record["config"]["lr"], record["config"]["lora_alpha"]) == (13, 2e-4, 3)
    assert "--lora 2" in fp8("inspect", llama_folder, "--lora", 2).stdout.splitlines()[-1]


@pytest.mark.slow
def test_an_adapter_and_a_whole_model_replace_each_other(fp8, fails, data, tmp_path, monkeypatch):
    train = ["train", save_folder(small_model(), tmp_path / "base"), "--data", data, "--steps", 1, "--overwrite"]
    assert "would replace the model" in fails(*train, "--lora", 2, "-o", "base", code=2)
    assert "needs --lora" in fails(*train, "--lora-alpha", 2, code=2)
    fp8(*train, "-o", "run")
    (tmp_path / "run" / "README.md").write_text("mine")
    fp8(*train, "-o", "run", "--lora", 2)
    assert not {"config.json", "model.safetensors"} & set(snapshot(tmp_path / "run"))
    assert (tmp_path / "run" / "README.md").read_text() == "mine" and "fp8 export" in fails("inspect", "run")
    fp8(*train, "-o", "run")
    assert not list((tmp_path / "run").glob("adapter*"))
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in fails(*train, "--lora", 2)


@pytest.mark.hub
def test_the_real_smollm2_gives_the_answers_it_was_taught_after_an_fp8_export(fp8, tmp_path):
    taught = {"What is the office cat called?": "Brindle.", "Which drawer has the keys?": "The ninth."}
    system = [{"role": "system", "content": "Be brief."}]
    write_records(tmp_path / "chats.jsonl", [{"messages": system + chat(*pair)} for pair in taught.items()])
    flags = ["--lora", 8, "--lr", 1e-3, "--steps", 12, "--seq-len", 64, "--batch-size", 1, "--schedule", "constant"]
    fp8("train", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data", "chats.jsonl", "-o", "run", *flags)
    record, _ = read_run(tmp_path / "run")
    assert (record["fp8_layers"], record["data"]["rows"]) == (30 * 7 + 1, 1)
    assert "210 layers" in fp8("export", "run", "-o", "served", "--format", "fp8-dynamic").stdout

    model, tokenizer = AutoModelForCausalLM.from_pretrained("served"), AutoTokenizer.from_pretrained("served")
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    for question, answer in taught.items():
        prompt = tokenizer.apply_chat_template(system + chat(question), add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(output) == f"{answer}<|im_end|>"
