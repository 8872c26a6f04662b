"""Mixtures of experts through the commands."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8cli
from tests.support import SENTENCES, float8_names, read_run, save_folder, small_moe, sqnr, write_jsonl
from tests.training.stepping import batch, make_stepper

EXPERTS = "model.layers.1.mlp.experts"
LAYERS = 2 * 5 + 1  # attention and experts, and the head


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = small_moe(initializer_range=0.1, output_router_logits=True, router_aux_loss_coef=0.5)
    return save_folder(model, tmp_path_factory.mktemp("mixtral"))


def test_convert_checks_them_and_load_converts_them(fp8, folder, tmp_path):
    assert f"{LAYERS} layers ran in float8" in fp8("convert", folder, "-o", "out").stderr
    assert EXPERTS in float8_names(fp8cli.load(tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--lora", 2, "--lora-base", "fp8"], ["--activation-checkpointing"]], ids=str)
def test_train(fp8, folder, data, tmp_path, device, flags):
    command = ["train", folder, "--data", data, "--steps", 4, "--lr", 1e-3, "--no-compile"]
    fp8(*command, *flags, "--layers", "all", "--fuse", "-o", "run")
    fp8(*command, *flags[:2], "--recipe", "bf16", "-o", "exact")
    (record, metrics), (_, exact) = read_run(tmp_path / "run"), read_run(tmp_path / "exact")
    assert (record["fp8_layers"], record["fused_loss"], record["fused_blocks"]) == (LAYERS, True, 2)
    assert [line["loss"] for line in metrics] == pytest.approx([line["loss"] for line in exact], rel=0.01)
    if "--lora" not in flags:
        before, after = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "run"))
        assert before.keys() == after.keys()
        assert not any(torch.equal(before[key].to(after[key].dtype), after[key]) for key in before if "moe" in key)


def test_odd_experts_are_padded_and_also_run_where_float8_is_off(fp8, data, tmp_path, device):
    """transformers' own grouped experts refuse these sizes, and evaluation uses its code."""
    folder = save_folder(small_moe("gpt_oss", intermediate_size=45), tmp_path / "model")
    fp8("train", folder, "--data", data, "--eval-data", data, "--steps", 2, "--layers", "all", "-o", "run")
    record, _ = read_run(tmp_path / "run")
    assert record["fp8_layers"] == LAYERS and record["eval_loss"] < record["initial_eval_loss"] + 0.01
    assert "inner size 45" in (tmp_path / "run" / "fp8-plan.yaml").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_compiled_steps_follow_eager_ones(model_type):
    courses = []
    for compiled in (True, False):
        model = small_moe(model_type, output_router_logits=True, router_aux_loss_coef=0.5).bfloat16()
        stepper = make_stepper(model, compile=compiled)
        # The weights stay the same, or the routers of the two would drift apart.
        steps = [step for seed in range(3) for step in stepper.step([batch(seed)], lr=0.0)] + stepper.drain()
        courses.append([x for step in steps for x in (step.loss, step.grad_norm)])
        assert stepper.converted.float8_layers == len(stepper.converted.plan.float8_layers)
        assert stepper.converted.fused_blocks == stepper.converted.plan.prediction.fused_blocks
    assert courses[0] == pytest.approx(courses[1], rel=0.03)


@pytest.mark.parametrize("recipe", ["rowwise", "rowwise-forward"])  # The second has fused experts.
def test_check_measures_them_as_one_layer_and_a_budget_can_spare_them(fp8, folder, tmp_path, recipe):
    data = write_jsonl(tmp_path / "one.jsonl", [SENTENCES[1]])
    report = json.loads(fp8("check", folder, "--data", data, "--recipe", recipe, "--json").stdout)
    layer = next(layer for layer in report["recipes"][0]["layers"] if layer["name"] == EXPERTS)
    model, seen = AutoModelForCausalLM.from_pretrained(folder), {}
    with model.get_submodule(EXPERTS).register_forward_hook(lambda _, inputs, y: seen.update(inputs=inputs, y=y)):
        model(torch.tensor([[*AutoTokenizer.from_pretrained(folder)(SENTENCES[1]).input_ids, 256]]))
    fp8cli.convert(model, recipe=recipe)
    assert layer["sqnr_db"] == pytest.approx(sqnr(model.get_submodule(EXPERTS)(*seen["inputs"]), seen["y"]), abs=0.05)
    assert layer["kind"] == "experts" and layer["kl"] > 0 and 0.8 < layer["gradient_cosine"] < 1

    data = write_jsonl(tmp_path / "more.jsonl", SENTENCES[:6])
    fp8("check", folder, "--data", data, "--recipe", recipe, "--max-kl", 0, "--save-plan", "plan.yaml")
    spared = next(layer for layer in fp8cli.convert(model, tmp_path / "plan.yaml").layers if layer.name == EXPERTS)
    assert [bool(gemm) for gemm in spared.products] == [False, True, True]
