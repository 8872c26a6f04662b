"""Adapters go both ways between peft and fp8, and only into the model that they were trained on."""

import shutil

import peft
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import logits_of, save_folder, small_model, small_vision_model, sqnr, tensors_in


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_vl_moe", "gemma3"])
def test_an_adapter_for_a_model_with_towers_loads_in_pefts_auto_classes(fp8, data, tmp_path, model_type):
    """AutoModelForCausalLM gives the first one's text model, does not know the second, and gives the third whole."""
    base = save_folder(small_vision_model(model_type), tmp_path / "base")
    fp8("train", base, "--data", data, "--lora", 2, "--lr", 2e-2, "--steps", 2, "--recipe", "bf16", "-o", "run")
    fp8("export", "run", "-o", "merged")
    plain, merged = (
        logits_of(AutoModelForImageTextToText.from_pretrained(x, dtype=torch.float32)) for x in (base, "merged")
    )
    for adapted in (
        AutoPeftModelForCausalLM.from_pretrained("run"),
        PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), "run"),
        AutoModelForImageTextToText.from_pretrained("run"),
    ):
        assert sqnr(logits_of(adapted), merged) > 30 > 20 > sqnr(plain, merged)


@pytest.mark.parametrize(
    ("model_type", "made_on"), [("qwen3_5", "text model"), ("llama", "no head"), ("gemma3", "old names")]
)
def test_an_adapter_that_peft_made_on_another_class_merges(fp8, tmp_path, model_type, made_on):
    base = save_folder(small_model() if model_type == "llama" else small_vision_model(model_type), tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    settings = LoraConfig(r=2, target_modules=["up_proj", "down_proj"], alpha_pattern={"layers.0.mlp.up_proj": 30})
    adapted = get_peft_model(model.model if made_on == "no head" else model, settings)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    adapted.save_pretrained(tmp_path / "adapter")
    if made_on == "old names":
        path = tmp_path / "adapter" / peft.utils.SAFETENSORS_WEIGHTS_NAME
        save_file(
            {k.replace("model.language_model", "language_model.model"): x for k, x in load_file(path).items()}, path
        )
    assert "cannot be checked" in fp8("export", "adapter", "-o", "out", "--base", base).stderr
    assert tensors_in(tmp_path / "out").keys() == tensors_in(base).keys()
    merged, plain = (logits_of(AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32)) for x in ("out", base))
    assert sqnr(merged, logits_of(model)) > 30 > 20 > sqnr(plain, logits_of(model))
    assert not (tmp_path / "out" / "README.md").exists(), "peft's card describes an adapter"


def test_an_adapter_merges_only_into_its_own_base_unless_asked(fp8, fails, data, tmp_path):
    model = small_model()
    base = save_folder(model, tmp_path / "base")
    fp8("train", base, "--data", data, "--lora", 2, "--steps", 1, "--recipe", "bf16", "-o", "run")
    (tmp_path / "bare").mkdir()
    for path in tmp_path.glob("run/adapter_*"):
        shutil.copy(path, tmp_path / "bare")
    model.bfloat16().save_pretrained(tmp_path / "copy", max_shard_size=50_000)
    fp8("export", "run", "-o", "same", "--base", "copy")

    model.model.layers[1].mlp.up_proj.weight.data[5, 7] += 0.01
    model.save_pretrained(base)
    for adapter in ("run", "bare"):
        message = fails("export", adapter, "-o", "out")
        assert "layers.1.mlp.up_proj.weight differ" in message and "--allow-different-base" in message
    assert not (tmp_path / "out").exists()
    assert "Merging all the same" in fp8("export", "run", "-o", "out", "--allow-different-base").stderr
