"""--forward bf16: the outputs keep every bit, fused or not, and the gradients run in float8."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import fp8cli
from fp8cli.float8.observers import observe_float8
from fp8cli.fusion import numeric_check
from tests.fusion.test_block import FAMILIES, build, fuse, ran_fused, results, without_rounding
from tests.support import ScaledMmCalls, float8_names, small_model, small_moe, sqnr


def with_adapters(model, **settings):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **settings))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_fused_outputs_keep_every_bit_in_bf16(device, model_type):
    model = build(model_type, device, torch.bfloat16, **FAMILIES[model_type])
    exact = results(model)
    fuse(model, forward="bf16")
    with ScaledMmCalls() as calls:
        fused = results(model)
    assert ran_fused(model) == [True, True] and len(calls.calls) >= 2 * 4 * 2
    assert torch.equal(fused.pop("logits"), exact["logits"])
    assert min(sqnr(fused[name], exact[name]) for name in fused if exact[name].ndim == 2) > 12


@pytest.mark.parametrize(("model_type", "has_adapters"), [("llama", True), ("granite", False), ("phi3", True)])
def test_without_rounding_every_gradient_is_the_blocks_own(monkeypatch, model_type, has_adapters):
    model = build(model_type, **FAMILIES[model_type])
    model = with_adapters(model) if has_adapters else model
    exact = results(model)
    plan = fuse(model, forward="bf16")
    without_rounding(monkeypatch)
    fused = results(model)
    assert ran_fused(model) == [True, True] and plan.prediction.fused_units["MLP"] == 2
    assert {name: ratio for name in exact if (ratio := sqnr(fused[name], exact[name])) < 90} == {}


@pytest.mark.parametrize("way", ["unfused", "checkpointed", "reentrant", "autocast", "dropout"])
def test_adapters_and_other_ways_to_run_keep_every_bit(device, way):
    base = build("qwen2", device, torch.float32 if way == "autocast" else torch.bfloat16)
    model = with_adapters(base, lora_dropout=0.2 * (way == "dropout")).train()
    if way in ("checkpointed", "reentrant"):
        base.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})

    def run():
        torch.manual_seed(0)
        with torch.autocast(device, torch.bfloat16):
            return results(model)

    exact = run()
    fp8cli.convert(model, layers="all", forward="bf16", fuse=way != "unfused")
    actual = run()
    assert ran_fused(model) == [way not in ("unfused", "dropout")] * 2
    assert torch.equal(actual.pop("logits"), exact["logits"])
    assert 12 < min(sqnr(actual[name], exact[name]) for name in actual) < 40


def test_an_activation_that_the_model_spells_out_is_left_to_it():
    model = build(hidden_act="gelu_new", dtype=torch.bfloat16)
    exact = results(model)
    assert "MLP" in fuse(model).prediction.fused_units
    assert "MLP" not in fuse(model, forward="bf16").prediction.fused_units
    assert torch.equal(results(model)["logits"], exact["logits"]) and ran_fused(model) == [True, True]


def test_a_checkpointed_block_stops_short_of_its_last_gemm():
    model = build().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    fuse(model, forward="bf16")
    with torch.profiler.profile(record_shapes=True) as profile:
        results(model)
    shapes = [event.input_shapes[1] for event in profile.events() if event.name == "aten::linear"]
    assert (shapes.count([96, 208]), shapes.count([208, 96])) == (2, 2 * 2 * 2)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_forward_pass_alone_is_not_reported_as_float8(is_fused):
    model = build()
    fp8cli.convert(model, forward="bf16", fuse=is_fused)
    with observe_float8() as seen:
        loss = model(torch.arange(9)[None]).logits.sum()
        assert not seen
        loss.backward()
    assert len(seen) == len(float8_names(model)) == 15


def test_the_numeric_check_covers_exact_units():
    model = build()
    fuse(model, forward="bf16")
    spec, program, *_ = model.model.layers[0].float8_fusion
    assert numeric_check.numeric_mismatch(program, spec, torch.device("cpu")) is None


def test_experts_and_a_float8_head_give_way():
    plan = fp8cli.plan(small_moe(), forward="bf16", head="fp8")
    assert plan.dtypes["forward"] == "bfloat16" and not any(layer.products.forward for layer in plan.layers)
    assert {x.reason.partition(",")[0] for x in plan.layers if x.kind == "experts"} == {
        "the forward pass must be exact"
    }


def test_a_saved_plan_keeps_its_edits_and_loses_its_forward_gemms(tmp_path):
    model = small_model()
    fp8cli.plan(model, exclude="*.o_proj").save(tmp_path / "plan.yaml")
    text = (tmp_path / "plan.yaml").read_text()
    (tmp_path / "plan.yaml").write_text(text.replace("action: convert", "action: skip", 1))
    plan = fp8cli.convert(model, tmp_path / "plan.yaml", forward="bf16")
    assert len(plan.float8_layers) == 15 - 2 - 1 and not any(layer.products.forward for layer in plan.layers)
    again = fp8cli.convert(model, plan, forward="fp8")
    assert sum(bool(layer.products.forward) for layer in again.layers) == 14 - 2
