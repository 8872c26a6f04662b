"""Which blocks are fused: by what they compute, whatever they are called."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

import fp8cli
from fp8cli.fusion.formula import call_convention_of, is_rms_norm
from tests.support import LLAMA_8B, meta_model, small_model


def fused_blocks(model, **options):
    return fp8cli.plan(model, **options).to_dict()["fused_blocks"]


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        *[(name, {}, 4) for name in ("llama", "qwen2", "qwen3", "mistral")],
        ("granite", {}, 4),  # its multipliers are 1
        ("granite", {"residual_multiplier": 0.22}, 0),
        ("smollm3", {}, 3),  # every fourth is not rotated
        ("gemma", {"hidden_act": "silu"}, 0),  # its norms add one
        ("helium", {}, 0),  # rotates neighbouring pairs
        ("ministral3", {}, 0),  # scales queries at late positions
        ("seed_oss", {}, 0),  # drops out of the residual branches
        ("gemma2", {}, 0),
        ("olmo2", {}, 0),
        ("phi3", {}, 0),
        ("llama", {"hidden_act": "gelu"}, 0),
        ("llama", {"intermediate_size": 250}, 0),
    ],
)
def test_by_architecture(model_type, settings, expected):
    with torch.device("meta"):
        model = small_model(model_type, num_hidden_layers=4, **settings)
    assert fused_blocks(model) == expected


def test_a_clip_that_ordinary_values_never_meet_is_found(monkeypatch):
    rotate = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, *rest: rotate(q.clamp(-50, 50), *rest))
    assert fused_blocks(small_model()) == 0


def test_a_window_is_passed_on_and_no_random_number_is_drawn():
    block, state = small_model("mistral", sliding_window=9).model.layers[0], torch.get_rng_state()
    assert call_convention_of(block).attention_arguments == {"sliding_window": 9}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("model_type", "expected"), [("llama", True), ("gemma", False), ("cohere", False)])
def test_the_last_norm(model_type, expected):
    assert is_rms_norm(small_model(model_type).model.norm) == expected


def test_the_plan_counts_on_no_fusion_that_would_fall_back():
    assert fused_blocks(get_peft_model(small_model(), LoraConfig())) == 2
    assert fused_blocks(get_peft_model(small_model(), LoraConfig(lora_dropout=0.05))) == 0
    assert fused_blocks(small_model().half()) == 0
    model = small_model()
    assert [fused_blocks(model, recipe=name) for name in ("tensorwise", "rowwise", "bf16")] == [2, 0, 0]
    assert fused_blocks(model, arch="xpu", layers="all") == 0
    assert (fused_blocks(model, fuse=False), fused_blocks(model, exclude="*.0.mlp.up_proj")) == (0, 1)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert fused_blocks(model) == 1
    model.set_attn_implementation("eager")
    assert fused_blocks(model) == 0


def test_emulation_fuses_only_when_asked():
    model = small_model()
    plain = type(model.model.layers[0])
    fp8cli.convert(model)
    assert type(model.model.layers[0]) is plain
    fp8cli.convert(model, fuse=True)
    assert type(model.model.layers[0]) is not plain


def test_narrow_projections_join_their_block_and_are_skipped_without_it():
    model = meta_model(**LLAMA_8B | {"num_hidden_layers": 2, "num_key_value_heads": 1})

    def skipped(**options):
        plan = fp8cli.plan(model, arch="h100", **options)
        return {layer.name.rpartition(".")[2] for layer in plan.layers if layer.action == "skip"}

    assert (skipped(), skipped(fuse=False)) == (set(), {"k_proj", "v_proj"})


def test_fusing_and_memory_options_keep_a_saved_plans_edits(tmp_path):
    model, path = small_model(), tmp_path / "plan.yaml"
    fp8cli.plan(model, recompute_mlp=True).save(path)
    path.write_text(path.read_text().replace("action: convert", "action: skip", 1))
    assert fp8cli.plan(model, plan=path, fuse=False, recompute_mlp=False).layers[0].action == "skip"
    assert fused_blocks(model, plan=path) == 1
    assert not fp8cli.plan(model, plan=path, recipe="rowwise").options.recompute_mlp
