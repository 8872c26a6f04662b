"""Holds the ignore lists to what vLLM 0.36.0 and SGLang 1.0.1 ask of them.

The names are those that each server's own model class asked about when it was built on such an export.
"""

import json
import re
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import SMALL, sqnr

FORMATS = ["fp8-dynamic", "fp8-block"]
TEXT = {**SMALL, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "pad_token_id": 0}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each token gets every expert, so that rounding cannot change the routing.
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
QWEN_HYBRID = {
    **TEXT,
    **ROUTED,
    "num_experts": 2,
    "shared_expert_intermediate_size": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 8}
# Gemma 4 does not scale its attention scores, so wide heads with random weights would magnify the rounding.
GEMMA4 = {
    **TEXT,
    "head_dim": 4,
    "global_head_dim": 8,
    "layer_types": ["full_attention"] * 2,
    "hidden_size_per_layer_input": 0,
}
PARTS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class Export(NamedTuple):
    format: str
    entries: list[str]
    tensors: dict[str, torch.Tensor]
    said: str

    def is_float8(self, layer):
        (size,) = {
            x.itemsize
            for key, x in self.tensors.items()
            if key.startswith(f"{layer}.") and x.ndim > 1 and "scale" not in key
        }
        return size == 1


def matches(server, export, name, entry):
    if export.format == "fp8-dynamic":
        if entry.startswith("re:"):
            return re.match(entry[3:], name) is not None
        return name == entry or (server == "sglang" and name.endswith(f".{entry}"))
    if "experts" in name and name in entry:
        return True
    return name == entry if server == "vllm" else f".{entry.removeprefix('model.')}." in f".{name}."


def is_ignored(server, export, name, *, knows_parts=True):
    """A server looks a fused layer up by its parts too, and fp8-dynamic's experts by the first one's projections."""
    parent, _, leaf = name.rpartition(".")

    def is_listed(name):
        return any(matches(server, export, name, entry) for entry in export.entries)

    if leaf == "experts" and export.format == "fp8-dynamic":
        parts = [f"{name}.0.{part}" for part in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")]
    elif is_listed(name):
        return True
    else:
        parts = [f"{parent}.{part}" for part in PARTS.get(leaf, []) if knows_parts] or [name]
    answers = set(map(is_listed, parts))
    assert len(answers) == 1, f"{server} refuses {name}, as only some of its parts are ignored"
    return answers.pop()


def check(export, layer, *, float8, vllm=None, sglang=None, knows_parts=True):
    """Check a layer's dtype in the files, and each server's answer under its name, which is by default the same."""
    assert export.is_float8(layer) == float8, layer
    assert is_ignored("vllm", export, vllm or layer, knows_parts=knows_parts) != float8, vllm or layer
    assert is_ignored("sglang", export, sglang or vllm or layer) != float8, sglang or vllm or layer


def copy_of(tensors, old, new):
    return {key.replace(old, new): value.clone() for key, value in tensors.items() if key.startswith(old)}


def stack_experts(tensors):
    for stack in {key.partition(".experts.")[0] + ".experts" for key in tensors if ".experts.0." in key}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{stack}.{expert}.{name}_proj.weight") for expert in range(2)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{stack}.gate_up_proj": torch.cat([gate, up], dim=1), f"{stack}.down_proj": down}
    return tensors


def save(folder, model_type, settings, edit=None):
    auto = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    model.save_pretrained(folder)
    if edit:
        save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return model


@pytest.fixture
def export(fp8, tmp_path, monkeypatch):
    """Export a small model, after `edit` has changed its files' tensors, and check that transformers still runs it."""
    # Where it sees a GPU, transformers runs fp8-block with kernels from the Hub.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(format, model_type, settings, edit=None):
        model, folder = save(tmp_path / "model", model_type, settings, edit), tmp_path / "out"
        said = fp8("export", "model", "-o", folder, "--format", format).stderr
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and not [key for key in report["unexpected_keys"] if "scale" in key]
        with torch.no_grad():
            found, exact = (x(input_ids=torch.arange(3, 19)[None], use_cache=False).logits for x in (loaded, model))
        # A random Gemma 4 magnifies rounding, as it normalizes each branch's output and not only its input.
        assert sqnr(found, exact) > (14 if model_type.startswith("gemma4") else 20)
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        entries = config["ignore" if format == "fp8-dynamic" else "modules_to_not_convert"]
        tensors = {key: x for path in folder.glob("*.safetensors") for key, x in load_file(path).items()}
        return Export(format, entries, tensors, " ".join(said.split()))

    return run


@pytest.mark.parametrize("format", FORMATS)
def test_stacked_experts_are_ignored_and_sglangs_bf16_attention_is_reported(export, format):
    found = export(format, "gpt_oss", {**TEXT, "num_local_experts": 2, "num_experts_per_tok": 2})
    check(found, "model.layers.1.mlp.experts", float8=False)
    check(found, "model.layers.1.self_attn.o_proj", float8=True)
    assert "model.layers.1.mlp.experts" in found.entries
    assert "SGLang will run this export wrongly" in found.said


@pytest.mark.parametrize("format", FORMATS)
def test_servers_call_mamba_mixer(export, format):
    settings = {"layer_types": ["mamba", "attention"], "num_local_experts": 2, "shared_intermediate_size": 128}
    found, block = export(format, "granitemoehybrid", TEXT | MAMBA2 | settings), "model.layers.0"
    check(found, f"{block}.mamba.out_proj", float8=False, vllm=f"{block}.mixer.out_proj")
    check(found, f"{block}.mamba.in_proj", float8=format == "fp8-dynamic", vllm=f"{block}.mixer.in_proj")
    check(found, f"{block}.block_sparse_moe.input_linear", float8=False, vllm=f"{block}.block_sparse_moe.experts")
    check(found, f"{block}.shared_mlp.input_linear", float8=True)
    assert "SGLang will run this export wrongly" not in found.said


@pytest.mark.parametrize(
    ("model_type", "settings", "layer", "asked"),
    [
        ("falcon_h1", {**MAMBA2, "mamba_d_ssm": 256}, "model.layers.1.mamba.out_proj", "model.3.mixer.out_proj"),
        (
            "zamba2",
            {"layers_block_type": ["mamba", "hybrid"], "num_key_value_heads": 4, "chunk_size": 8},
            "model.layers.1.mamba_decoder.mamba.out_proj",
            "2.mixer.out_proj",
        ),
    ],
)
def test_vllm_numbers_some_mixers_in_its_own_way(export, model_type, settings, layer, asked):
    check(export("fp8-block", model_type, TEXT | settings), layer, float8=False, vllm=asked)


def test_a_mamba1_mixer_stays_in_bf16(export):
    """vLLM 0.33.0 builds Jamba's mixers without the quantization config."""
    found = export("fp8-dynamic", "jamba", {**TEXT, "num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1})
    assert not any(found.is_float8(f"model.layers.0.mamba.{name}_proj") for name in ("in", "x", "dt", "out"))
    check(found, "model.layers.1.self_attn.o_proj", float8=True, vllm="model.layers.1.o_proj")
    check(found, "model.layers.1.feed_forward.experts", float8=True)
    assert "3 layers stay in bf16, as vLLM cannot load a Mamba-1 mixer" in found.said


def test_a_model_of_mamba1_mixers_alone_is_refused(fails, tmp_path):
    save(tmp_path / "model", "mamba", {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 1})
    message = fails("export", "model", "-o", "out", "--format", "fp8-dynamic")
    assert "Mamba-1 mixer" in message and "Use --format bf16" in message


@pytest.mark.parametrize("format", FORMATS)
def test_sglang_renames_a_towers_layers(export, format):
    def as_on_the_hub(tensors):
        return {
            re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): x for k, x in tensors.items()
        }

    vision = {**TOWER, "image_size": 28, "patch_size": 14, "vision_use_head": False}
    settings = {"text_config": TEXT, "vision_config": vision, "mm_tokens_per_image": 4}
    found = export(format, "gemma3", settings, as_on_the_hub)
    tower, text = "vision_tower.vision_model.encoder.layers.0.self_attn", "language_model.model.layers.0.self_attn"
    check(found, f"{tower}.out_proj", float8=False, sglang=f"{tower}.proj")
    check(found, f"{tower}.q_proj", float8=False, vllm=f"{tower}.qkv_proj")
    check(found, f"{text}.q_proj", float8=True, vllm=f"{text}.qkv_proj")
    check(found, f"{text}.o_proj", float8=True)


def test_sglang_renames_an_audio_tower_and_nests_experts(export):
    text = {**GEMMA4, "enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
    found = export("fp8-dynamic", "gemma4", {"text_config": text, "audio_config": {**TOWER, "output_proj_dims": 32}})
    block, tower = "model.language_model.layers.0", "model.audio_tower"
    check(found, f"{block}.experts", float8=False, sglang=f"{block}.moe.experts")
    check(found, f"{block}.mlp.down_proj", float8=True)
    asked = f"{tower}.conformer.0.ffw_layer_start.ffw_layer_1.linear"
    check(found, f"{tower}.layers.0.feed_forward1.ffw_layer_1.linear", float8=False, sglang=asked)


def test_a_layer_that_is_fused_with_an_unloaded_one_stays_in_bf16(export):
    """transformers drops k and v where a block shares another's cache, and SGLang still fuses them with q."""

    def with_unused_k_and_v(tensors):
        return copy_of(tensors, "model.layers.0.self_attn.", "model.layers.1.self_attn.") | tensors

    found = export("fp8-dynamic", "gemma4_text", {**GEMMA4, "num_kv_shared_layers": 1}, with_unused_k_and_v)
    for block, float8 in (("model.layers.0", True), ("model.layers.1", False)):
        check(found, f"{block}.self_attn.q_proj", float8=float8, sglang=f"{block}.self_attn.qkv_proj")
    assert "as a server fuses each with a bf16 layer" in found.said


@pytest.mark.parametrize("format", FORMATS)
def test_a_draft_block_after_the_last_is_ignored(export, format):
    settings = {**TEXT, **ROUTED, "n_routed_experts": 2, "first_k_dense_replace": 1}
    found = export(format, "glm4_moe", settings, lambda x: x | copy_of(x, "model.layers.1.", "model.layers.2."))
    for layer, asked in (
        ("self_attn.q_proj", "self_attn.qkv_proj"),
        ("self_attn.o_proj", "self_attn.o_proj"),
        ("mlp.shared_experts.up_proj", "mlp.shared_experts.gate_up_proj"),
        ("mlp.experts", "mlp.experts"),
    ):
        check(found, f"model.layers.1.{layer}", float8=True, vllm=f"model.layers.1.{asked}")
        names = {"vllm": f"model.layers.2.{asked}", "sglang": f"model.decoder.{asked}"}
        check(found, f"model.layers.2.{layer}", float8=False, knows_parts=False, **names)


@pytest.mark.parametrize("format", FORMATS)
def test_a_drafts_stacked_experts_are_ignored_and_the_models_own_are_not(export, format):
    found = export(
        format,
        "qwen3_5_moe_text",
        QWEN_HYBRID,
        lambda x: x | stack_experts(copy_of(x, "model.layers.1.", "mtp.layers.0.")),
    )
    for layer in ("mlp.experts", "mlp.shared_expert.down_proj"):
        check(found, f"mtp.layers.0.{layer}", float8=False)
        check(found, f"model.layers.0.{layer}", float8=True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_that_shares_its_name_with_the_drafts_stays_in_bf16(export, format):
    found = export(format, "qwen3_next", QWEN_HYBRID, lambda x: x | copy_of(x, "model.layers.1.", "mtp.layers.0."))
    for layer in ("self_attn.o_proj", "mlp.experts", "mlp.shared_expert.down_proj"):
        check(found, f"mtp.layers.0.{layer}", float8=False, sglang=f"model.layers.0.{layer}")
        check(found, f"model.layers.1.{layer}", float8=True)
    check(found, "model.layers.0.mlp.experts", float8=False)
    check(found, "model.layers.0.linear_attn.out_proj", float8=True)
    assert "4 layers stay in bf16, as a server fuses each with a bf16 layer or gives both one name" in found.said


@pytest.mark.parametrize(
    ("sizes", "left", "kept"),
    [
        ({"intermediate_size": 192}, "mlp.gate_up_proj", "self_attn.qkv_proj"),
        ({"num_key_value_heads": 1}, "self_attn.qkv_proj", "mlp.gate_up_proj"),
    ],
)
def test_a_fused_layer_whose_parts_split_a_block_stays_in_bf16(export, sizes, left, kept):
    found = export("fp8-block", "phi3", TEXT | sizes)
    assert all(size % 128 == 0 for size in found.tensors[f"model.layers.0.{left}.weight"].shape)
    check(found, f"model.layers.0.{left}", float8=False)
    check(found, f"model.layers.0.{kept}", float8=True)


def test_float8_experts_need_no_pattern(export):
    found = export("fp8-dynamic", "mixtral", {**TEXT, "num_local_experts": 2})
    experts = "layers.0.block_sparse_moe.experts"
    check(found, f"model.{experts}", float8=True, sglang=experts)
    assert {entry.rpartition(".")[2] for entry in found.entries} == {"lm_head", "gate"}
