"""LoRA on stacked experts: peft's own forward pass and merge are the reference."""

import copy
import json
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fp8cli
from fp8cli.float8.experts.weights import store_in_float8
from fp8cli.training.step.loss import CausalLoss
from tests.support import float8_names, read_run, save_folder, small_moe, sqnr
from tests.training.stepping import batch, make_stepper, take_steps

STACKS = ["experts.down_proj", "experts.gate_up_proj"]


def adapted(model_type, device="cpu", targets=STACKS, **changes):
    """Every token gets every expert, so that no rounding can change the routing."""
    model = small_moe(model_type, num_experts_per_tok=4, initializer_range=0.05, **changes).to(device)
    settings = LoraConfig(r=3, lora_alpha=5, target_modules=[], target_parameters=targets, init_lora_weights=False)
    return get_peft_model(model, settings)


def results(model):
    ids = torch.randint(256, (4, 48), generator=torch.Generator().manual_seed(0)).to(model.device)
    output = model(input_ids=ids, labels=ids)
    return [output.logits, *torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad])]


@pytest.mark.parametrize("fuse", [None, False])
@pytest.mark.parametrize(
    ("model_type", "targets"), [("qwen3_moe", STACKS), ("gpt_oss", STACKS), ("mixtral", STACKS[1:])]
)
def test_converted_experts_run_pefts_adapters_beside_their_weights(device, model_type, targets, fuse):
    model = adapted(model_type, device, targets)
    exact, classes = results(model), list(map(type, model.modules()))
    with model.disable_adapter():
        without = model(input_ids=torch.arange(9, device=device)[None]).logits
    fp8cli.convert(model, layers="all", include=["*.experts*"], fuse=fuse)
    assert len(float8_names(model)) == 2
    assert all(16 < sqnr(*pair) < 60 for pair in zip(results(model), exact, strict=True))
    with model.disable_adapter():
        assert sqnr(model(input_ids=torch.arange(9, device=device)[None]).logits, without) > 22
    assert torch.equal(results(pickle.loads(pickle.dumps(model)))[0], results(model)[0])
    fp8cli.revert(model)
    assert list(map(type, model.modules())) == classes and sqnr(results(model)[0], exact[0]) > 90


def test_an_adapter_too_small_for_float8_still_shows():
    model, ids = adapted("qwen3_moe", targets=STACKS[:1], num_hidden_layers=1), torch.arange(200)[None]
    model.model.model.layers[0].mlp.experts.scaling["default"] = 0.03

    def effect():
        with model.disable_adapter():
            without = model(input_ids=ids).logits
        return model(input_ids=ids).logits - without

    exact = effect()
    fp8cli.convert(model, layers="all", include=["*.experts*"])
    assert sqnr(effect(), exact) > 12


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("planning", "settings"),
    [({"recipe": "bf16"}, {}), ({}, {"lora_base": "fp8"}), ({}, {"lora_base": "fp8", "fuse": False})],
)
def test_steps_train_the_experts_adapters(device, model_type, planning, settings):
    model = small_moe(model_type).to(torch.bfloat16 if device == "cuda" else torch.float32)
    exact = copy.deepcopy(model).to(device)
    stepper = make_stepper(model, planning, lora=4, compile=device == "cuda", **settings)
    expected = CausalLoss(exact, stepper.loss.packing.MASK)(batch(0).to(exact.device)).item() / batch(0).labelled
    assert stepper.evaluate([batch(0)])["loss"] == pytest.approx(expected, rel=2e-3)
    first, *_, last = take_steps(stepper, [[batch(0)]] * 4)
    assert first.loss == pytest.approx(expected, rel=2e-3) and last.loss < first.loss
    factors = [p for name, p in model.named_parameters() if ".experts." in name and "lora_B" in name]
    assert len(factors) == 4 and all(factor.any() for factor in factors)
    stacks = [p.dtype for name, p in model.named_parameters() if name.endswith("_proj")]
    assert len(stacks) == 4 and (set(stacks) == {torch.int8}) == bool(settings)


def test_stored_experts_keep_values_from_mxfp4_exactly():
    experts = small_moe("gpt_oss").model.layers[0].mlp.experts
    values = torch.tensor([0, 0.5, -1, 1.5, 2, -3, 4, 6])[torch.randint(8, experts.down_proj.shape)]
    experts.down_proj.data = exact = values * 2.0 ** torch.randint(-14, -4, (*values.shape[:2], 1))
    store_in_float8(experts, "sm90", torch.device("cpu"))
    assert torch.equal(experts.down_proj.view(torch.float8_e4m3fn).float() * experts.down_proj_frozen_scale, exact.mT)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_train_writes_an_adapter_that_peft_loads_and_export_merges(fp8, tmp_path, data, model_type):
    base = save_folder(small_moe(model_type), tmp_path / "base")
    flags = ("--data", data, "--eval-data", data, "--seq-len", 64, "--steps", 2, "--lr", 2e-2, "--lora", 2)
    fp8("train", base, *flags, "--layers", "all", "-o", "run")
    assert sorted(json.loads((tmp_path / "run" / "adapter_config.json").read_text())["target_parameters"]) == STACKS
    before = AutoModelForCausalLM.from_pretrained(base).state_dict()
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "run", torch_device="cpu")
    merged = merged.merge_and_unload().state_dict()
    fp8("export", "run", "--format", "bf16", "-o", "merged")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.float32).state_dict()
    for name in (name for name in merged if name.endswith("_proj")):
        assert sqnr(merged[name], before[name]) < 35 and sqnr(exported[name], merged[name]) > 50, name


def test_a_run_from_before_experts_took_adapters_resumes_without_them(fp8, tmp_path, data):
    base = save_folder(small_moe(), tmp_path / "base")
    flags = ("--data", data, "--seq-len", 64, "--steps", 2, "--save-every", 1, "--lora", 2, "--no-lora-experts")
    fp8("train", base, *flags, "-o", "run")
    record, metrics = read_run(tmp_path / "run")
    del record["config"]["lora_experts"]
    (tmp_path / "run" / "run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    assert "Resuming after step" in fp8("train", "--resume", "-o", "run").stderr
    assert [line["loss"] for line in read_run(tmp_path / "run")[1]] == [line["loss"] for line in metrics]
    assert not any("experts" in key for key in load_file(tmp_path / "run" / "adapter_model.safetensors"))
