"""Stacked experts that are outside transformers' registry."""

import copy
import json
import pickle

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from torch import nn

import fp8cli
from fp8cli.accuracy.layers import LayerErrors
from fp8cli.conversion.proof import prove_float8_ran
from fp8cli.errors import Fp8Error
from fp8cli.float8.observers import observe_float8
from fp8cli.hf import convert_folder
from tests.support import (
    OWN_EXPERTS,
    ScaledMmCalls,
    float8_names,
    logits_and_gradients,
    read_run,
    save_folder,
    small_model,
    sqnr,
    tensors_in,
)

EXPERTS = {
    "llama4_text": "model.layers.0.feed_forward.experts",
    "dbrx": "transformer.blocks.0.ffn.experts.mlp",
    "jetmoe": "model.layers.0.mlp.input_linear",
}
MATRICES = {"llama4_text": 2, "dbrx": 3, "jetmoe": 1}  # of each expert
each_model = pytest.mark.parametrize("model_type", EXPERTS)


def own_moe(model_type, **changes):
    """With one block, so that rounding changes no token's experts."""
    return small_model(model_type, **OWN_EXPERTS[model_type] | {"num_hidden_layers": 1} | changes)


def convert_experts(model, model_type, **options):
    return fp8cli.convert(model, layers="all", include=[EXPERTS[model_type]], **options)


@each_model
def test_each_matrix_runs_three_float8_gemms(device, model_type):
    model = own_moe(model_type).to(device, torch.bfloat16)
    exact = logits_and_gradients(model)
    plan = convert_experts(model, model_type)
    with ScaledMmCalls() as record, observe_float8() as seen:
        actual = logits_and_gradients(model)
    assert len(record.calls) == 3 * 4 * MATRICES[model_type]
    assert prove_float8_ran(model, plan, seen) == 1
    errors = {name: sqnr(actual[name], exact[name]) for name in exact}
    assert min(errors.values()) > 18
    assert max(error for name, error in errors.items() if EXPERTS[model_type] in name) < 35


@pytest.mark.parametrize("arch", ["sm89", "sm100", "gfx942"])
def test_sizes_are_padded_under_each_archs_rules(arch):
    model = own_moe("llama4_text", intermediate_size=40)
    exact = logits_and_gradients(model)
    (layer,) = convert_experts(model, "llama4_text", arch=arch, emulate=True, misfit="pad").float8_layers
    assert layer.action == "pad" and "inner size 40" in layer.reason
    actual = logits_and_gradients(model)
    assert min(sqnr(actual[name], exact[name]) for name in exact) > 18


@pytest.mark.parametrize("model_type", ["llama4_text", "dbrx"])
def test_they_run_inside_a_compiled_block(device, model_type):
    model = own_moe(model_type).to(device, torch.bfloat16)
    plan = convert_experts(model, model_type)
    eager = logits_and_gradients(model)
    block = model.get_submodule(EXPERTS[model_type].partition(".experts")[0])
    block.compile(backend="eager" if device == "cpu" else "inductor")
    with observe_float8() as seen:
        compiled = logits_and_gradients(model)
    assert prove_float8_ran(model, plan, seen) == 1
    assert min(sqnr(compiled[name], eager[name]) for name in eager) > 20


@pytest.mark.parametrize(
    ("model_type", "sizes", "remark", "share"),
    [("llama4_text", (64, 192), "own code, on every token", 1), ("dbrx", (64, 96), "own code", 2 / 4)],
)
def test_the_plan_says_how_they_run(model_type, sizes, remark, share):
    model = own_moe(model_type)
    plan = convert_experts(model, model_type)
    (layer,) = plan.float8_layers
    assert (layer.kind, layer.in_features, layer.out_features) == ("experts", *sizes)
    assert layer.reason.endswith(f"one matmul for each expert, in the model's {remark}")
    assert not plan.prediction.uses_cuda_graph
    experts = share * 4 * 3 * 64 * 96
    others = sum(x.in_features * x.out_features for x in plan.layers if x.kind != "experts")
    assert plan.prediction.coverage == pytest.approx(experts / (experts + others), abs=1e-4)
    assert convert_experts(model, model_type).layers == plan.layers  # It was converted this time.


def test_the_proof_needs_no_particular_expert_and_sees_a_bypass():
    model = own_moe("dbrx")
    plan = convert_experts(model, "dbrx")
    experts, x = model.transformer.blocks[0].ffn.experts, torch.randn(1, 6, 64)
    routing = torch.full((6, 1), 3), torch.ones(6, 1)
    with observe_float8() as seen:
        experts(x, *routing).sum().backward()
    assert prove_float8_ran(model, plan, seen) == 1
    copies = (weight[:96].clone() for weight in experts.mlp.parameters())
    with observe_float8() as seen:
        experts.mlp(x[0], *copies).sum().backward()
    with pytest.raises(Fp8Error, match="trained without float8"):
        prove_float8_ran(model, plan, seen)


@each_model
def test_conversion_keeps_the_experts_and_revert_restores_their_class(model_type):
    model, calls = own_moe(model_type), []
    experts = model.get_submodule(EXPERTS[model_type])
    cls, exact = type(experts), logits_and_gradients(model)["logits"]
    parameters = [(key, id(x)) for key, x in model.state_dict(keep_vars=True).items()]
    with experts.register_forward_hook(lambda *_: calls.append(1)):
        convert_experts(model, model_type)
        assert not calls
        converted = logits_and_gradients(model)["logits"]
    assert calls and isinstance(experts, cls) and not torch.equal(converted, exact)
    assert [(key, id(x)) for key, x in model.state_dict(keep_vars=True).items()] == parameters
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert torch.equal(logits_and_gradients(other)["logits"], converted)
        fp8cli.revert(other)
        assert type(other.get_submodule(EXPERTS[model_type])) is cls and not float8_names(other)
        assert torch.equal(logits_and_gradients(other)["logits"], exact)


class Experts(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.num_experts, self.hidden_size, self.compute = 2, 32, compute
        self.up, self.down = nn.Parameter(torch.randn(2, 32, 48)), nn.Parameter(torch.randn(2, 48, 32))

    def forward(self, x):
        return self.compute(x.view(2, -1, 32), self.up, self.down)


@pytest.mark.parametrize(
    ("compute", "converts"),
    [
        (lambda x, up, down: (x @ up).relu() @ down, True),
        (lambda x, up, down: torch.einsum("eti,eio->eto", x @ up, down), False),
        (lambda x, up, down: x @ up @ (2 * down), False),
        (lambda x, up, down: x @ up @ down.clamp_(-1, 1), False),
        (lambda x, up, down: (x @ up @ down, down.norm())[0], False),
        (lambda x, up, down: x @ up[..., :16] @ down[:, :16], False),
        (lambda x, up, down: x @ up, False),
    ],
    ids=["matmuls", "einsum", "scaled", "in place", "read", "in part", "unused"],
)
def test_they_convert_only_if_every_use_of_a_weight_is_a_matmul(compute, converts):
    (layer,) = fp8cli.convert(Experts(compute)).layers
    assert (layer.action == "convert") == converts
    assert ("its matmuls are not known" in layer.reason) != converts


class Block(nn.Module):
    def __init__(self, calls_experts):
        super().__init__()
        self.experts, self.calls_experts = Experts(lambda x, up, down: x @ up @ down), calls_experts

    def forward(self, x):
        x = x.expand(2, -1, -1)
        return self.experts(x) if self.calls_experts else x @ self.experts.up @ self.experts.down


def test_they_are_skipped_if_their_block_multiplies_by_their_weights():
    assert [fp8cli.convert(Block(calls)).layers[0].action for calls in (True, False)] == ["convert", "skip"]


def test_an_adapter_in_their_weights_is_never_rounded_away():
    settings = LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    (layer,) = (
        x for x in fp8cli.convert(get_peft_model(own_moe("llama4_text"), settings)).layers if x.kind == "experts"
    )
    assert layer.action == "skip" and "adapter is added into its weights" in layer.reason
    convert_experts(model := own_moe("llama4_text"), "llama4_text")
    with pytest.raises(Fp8Error, match="Add adapters before converting"):
        logits_and_gradients(get_peft_model(model, settings))


def test_a_plan_from_before_they_converted_still_applies(tmp_path):
    model = own_moe("llama4_text")
    saved = fp8cli.convert(model, exclude=["*.experts"]).to_dict()
    names = float8_names(model)
    (entry,) = (x for x in saved["layers"] if x["kind"] == "experts")
    entry |= {"in_features": 192, "out_features": 64, "reason": "Llama4TextExperts does not use the registry"}
    saved["options"]["exclude"] = []
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(saved))))
    fp8cli.convert(model, plan=tmp_path / "plan.yaml")
    assert float8_names(model) == names and len(names) == 8


@each_model
def test_a_model_that_takes_no_made_up_input_has_them_checked_in_their_block(model_type, monkeypatch):
    model = own_moe(model_type)
    plan = convert_experts(model, model_type)
    monkeypatch.setattr(convert_folder, "_dummy_inputs", lambda _: {})
    assert convert_folder.check_plan(model, plan, torch.device("cpu")) == 1


def test_check_measures_the_error_that_conversion_makes():
    model, x = own_moe("llama4_text"), torch.randn(4 * 8, 64)
    experts = model.get_submodule(EXPERTS["llama4_text"])
    exact = experts(x)
    plan = convert_experts(model, "llama4_text")
    gemms, expected = plan.float8_layers[0].products, sqnr(experts(x), exact)
    fp8cli.revert(model)
    errors = LayerErrors(experts, [gemms], plan.arch, emulated=True)
    errors.add_forward([x], torch.ones_like(x), len(x))
    assert errors.forward_error(gemms).sqnr_db == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("model_type", ["llama4_text", "dbrx"])
def test_they_train_and_are_saved_in_their_own_layout(fp8, data, tmp_path, device, model_type):
    folder = save_folder(own_moe(model_type).bfloat16(), tmp_path / "model")
    command = ["train", folder, "--data", data, "--steps", 2, "--grad-accum", 2, "--batch-size", 2, "--lr", 1e-2]
    said = fp8(*command, "-o", "run", "--layers", "all", "--include", EXPERTS[model_type])
    fp8(*command, "-o", "exact", "--recipe", "bf16")
    assert "Trained with 1 layer" in said.output
    for ours, exact in zip(*(read_run(tmp_path / name)[1] for name in ("run", "exact")), strict=True):
        assert ours["loss"] == pytest.approx(exact["loss"], rel=0.01)
    before, after = tensors_in(folder), tensors_in(tmp_path / "run")
    assert {key: x.shape for key, x in before.items()} == {key: x.shape for key, x in after.items()}
    assert sum(not before[key].equal(after[key]) for key in before if ".experts." in key) == MATRICES[model_type]


def test_under_lora_they_are_frozen_and_not_stored(fp8, fails, data, tmp_path):
    folder = save_folder(own_moe("llama4_text").bfloat16(), tmp_path / "model")
    command = ["train", folder, "--data", data, "--steps", 1, "--lora", 4]
    said = fp8(*command, "-o", "run", "--lora-base", "fp8").output
    assert "9 layers in float8" in said and "The experts' weights stay in bf16" in said
    fp8("export", "run", "-o", "out")
    key = f"{EXPERTS['llama4_text']}.down_proj"
    assert torch.equal(tensors_in(tmp_path / "out")[key], tensors_in(folder)[key])
    (tmp_path / "lora.json").write_text(json.dumps({"target_parameters": ["experts.down_proj"]}))
    assert "cannot take adapters" in fails(*command, "-o", "other", "--lora-config", "lora.json", code=2)
