import json
import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, T5Config, T5ForConditionalGeneration
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from fp8cli.export import shards
from tests.launching import FP8, launch
from tests.support import TEMPLATE, save_folder, small_model, small_moe, snapshot, sqnr

IDS = torch.arange(3, 40)[None]
ALIGNED = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
FLOAT8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    """Where it sees one, transformers runs fp8-block with kernels from the Hub."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def logits(model):
    if not isinstance(model, torch.nn.Module):
        model, report = AutoModelForCausalLM.from_pretrained(model, output_loading_info=True)
        assert not any(report.values()), report
    with torch.no_grad():
        return model.eval()(IDS).logits


def tensors(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def quantization(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def reported_error(result):
    return float(re.search(r"relative error ([\d.]+)%", result.stdout)[1]) / 100


def save_adapter(base, folder, size=0.05, **settings):
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", **settings}
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def test_fp8_dynamic_is_what_compressed_tensors_defines(fp8, tmp_path):
    model = small_model(intermediate_size=250, tie_word_embeddings=True, attention_bias=True)
    model.model.layers[0].mlp.up_proj.weight.data[3] = 0
    result = fp8("export", save_folder(model, tmp_path / "model"), "-o", "out", "--format", "fp8-dynamic")
    stored, exact = tensors(tmp_path / "out"), model.state_dict()
    float8 = [key for key, value in stored.items() if value.dtype == FLOAT8]
    assert len(float8) == 14 and {value.dtype for value in stored.values()} == {FLOAT8, torch.bfloat16}
    assert all(stored[f"{key}_scale"].shape == (len(exact[key]), 1) for key in float8)
    found = torch.cat([(stored[key].float() * stored[f"{key}_scale"]).flatten() for key in float8])
    error = 10 ** (-sqnr(found, torch.cat([exact[key].flatten() for key in float8])) / 20)
    assert reported_error(result) == pytest.approx(error, abs=1e-4) and error < 0.03

    settings = quantization(tmp_path / "out")
    (group,) = settings.pop("config_groups").values()
    assert settings == {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
    }
    assert [(group[x]["strategy"], group[x]["dynamic"]) for x in ("weights", "input_activations")] == [
        ("channel", False),
        ("token", True),
    ]
    assert sqnr(logits(tmp_path / "out"), logits(model)) > 22
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<eos>"


def test_fp8_block_is_what_transformers_loads(fp8, tmp_path):
    model = small_model(**ALIGNED)
    model.model.layers[0].mlp.up_proj.weight.data[128:] *= 10
    said = fp8("export", save_folder(model, tmp_path / "model"), "-o", "out", "--format", "fp8-block").stderr
    assert "SGLang's loader for Llama" in said
    scale = tensors(tmp_path / "out")["model.layers.0.mlp.up_proj.weight_scale_inv"]
    assert (scale.shape, scale.dtype) == ((2, 1), torch.float32) and scale[1] > 5 * scale[0]
    assert quantization(tmp_path / "out") == {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head"],
    }
    assert sqnr(logits(tmp_path / "out"), logits(model)) > 22


@pytest.mark.parametrize(
    ("sizes", "left"),
    [({"intermediate_size": 250}, {"gate", "up", "down"}), ({"num_key_value_heads": 1}, {"q", "k", "v"})],
)
def test_fp8_block_leaves_sizes_that_would_load_wrongly_in_bf16(fp8, tmp_path, sizes, left):
    model = small_model(**{**ALIGNED, **sizes})
    result = fp8("export", save_folder(model, tmp_path / "model"), "-o", "out", "--format", "fp8-block")
    assert "6 layers stay in bf16" in result.stderr
    names = {f"{name}.weight" for name in quantization(tmp_path / "out")["modules_to_not_convert"]}
    plain = {
        key for key, value in tensors(tmp_path / "out").items() if "_proj" in key and value.dtype == torch.bfloat16
    }
    assert plain == names - {"lm_head.weight"} and {key.split(".")[-2][:-5] for key in plain} == left
    assert sqnr(logits(tmp_path / "out"), logits(model)) > 22


@pytest.mark.parametrize("name", ["fp8-dynamic", "fp8-block"])
def test_layers_that_a_model_wants_in_high_precision_stay_in_bf16(fp8, tmp_path, name):
    sizes = {"d_model": 128, "d_kv": 64, "num_heads": 2, "d_ff": 128, "num_layers": 1}
    model = T5ForConditionalGeneration(T5Config(vocab_size=257, decoder_start_token_id=0, **sizes)).eval()
    fp8("export", save_folder(model, tmp_path / "model"), "-o", "out", "--format", name)
    float8 = {key.split(".")[-2] for key, value in tensors(tmp_path / "out").items() if value.dtype == FLOAT8}
    assert float8 == {"q", "k", "v", "o", "wi"}
    found = T5ForConditionalGeneration.from_pretrained(tmp_path / "out")
    assert sqnr(found(IDS, labels=IDS).logits, model(IDS, labels=IDS).logits) > 20


def test_a_model_with_nothing_that_fits_is_refused(fails, llama_folder, tmp_path):
    assert "multiples of 128" in fails("export", llama_folder, "-o", "out", "--format", "fp8-block")
    gpt2 = save_folder(small_model("gpt2", head_dim=...), tmp_path / "gpt2")
    assert "Use --format bf16" in fails("export", gpt2, "-o", "out", "--format", "fp8-dynamic")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["fp8-dynamic", "fp8-block"])
@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe"])
def test_experts_are_in_float8_and_routers_are_not(fp8, tmp_path, model_type, name):
    experts = {"num_experts": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    experts = {"num_local_experts": 2} if model_type == "mixtral" else experts
    model = small_model(model_type, **ALIGNED, **experts, num_experts_per_tok=2)
    fp8("export", save_folder(model, tmp_path / "model"), "-o", "out", "--format", name)
    stored = {key: x.itemsize for key, x in tensors(tmp_path / "out").items() if key.endswith(".weight")}
    assert [size for key, size in stored.items() if ".experts." in key] == [1] * (2 * 2 * 3)
    assert {size for key, size in stored.items() if key.endswith("gate.weight")} == {2}
    assert sqnr(logits(tmp_path / "out"), logits(model)) > 20
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out").model.layers[1].mlp.experts
    assert sqnr(loaded.gate_up_proj, model.model.layers[1].mlp.experts.gate_up_proj) > 30


def test_an_export_that_transformers_cannot_load_says_so(fp8, tmp_path):
    model = small_model("llama4_text", num_local_experts=2, intermediate_size_mlp=96, pad_token_id=0)
    said = fp8("export", save_folder(model, tmp_path / "model"), "-o", "out", "--format", "fp8-dynamic").stderr
    assert "transformers will not run this export, as it expects Llama4TextExperts in another layout" in said


def test_keys_that_a_loader_would_misread_keep_their_values(fp8, fails, tmp_path, monkeypatch):
    """A scale is found beside `.weight` alone, and any key that ends in `.scale` is taken for one."""
    model, real = small_model(**ALIGNED), get_model_conversion_mapping
    folder, name = save_folder(model, tmp_path / "model"), "model.layers.0.mlp.down_proj"
    stored = tensors(folder)
    stored |= {"model.layers.0.mlp.w2": stored.pop(f"{name}.weight"), "model.gain.scale": torch.ones(4)}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    renaming = WeightRenaming(r"mlp\.w2$", "mlp.down_proj.weight")
    monkeypatch.setattr(
        "fp8cli.compat.key_mapping.get_model_conversion_mapping", lambda model: [*real(model), renaming]
    )
    fp8("export", folder, "-o", "out", "--format", "fp8-dynamic")
    assert tensors(tmp_path / "out")["model.layers.0.mlp.w2"].dtype == torch.bfloat16
    assert name in quantization(tmp_path / "out")["ignore"]
    assert "would take model.gain.scale" in fails("export", folder, "-o", "block", "--format", "fp8-block")


@pytest.mark.parametrize(
    ("model_type", "changes", "name", "reason"),
    [
        ("gpt_oss", {}, "fp8-dynamic", "the files do not hold a matrix for each expert"),
        ("qwen3_moe", {}, "fp8-block", "their sizes are no multiples of 128"),
        ("mixtral", {"hidden_act": "gelu"}, "fp8-block", "loaders would replace them"),
    ],
)
def test_experts_that_would_load_wrongly_stay_in_bf16(fp8, tmp_path, model_type, changes, name, reason):
    model = small_moe(model_type, **ALIGNED, **changes, num_experts_per_tok=4)
    said = fp8("export", save_folder(model, tmp_path / "model"), "-o", "out", "--format", name).stderr
    assert f"experts stay in bf16, as {reason}" in said
    assert sqnr(logits(tmp_path / "out"), logits(model)) > 20


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("llama", {"modules_to_save": ["lm_head"], "target_modules": ["v_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_an_adapter_merges_as_peft_merges_it(fp8, tmp_path, monkeypatch, model_type, settings):
    monkeypatch.setattr(shards, "CHUNK_ELEMENTS", 1000)
    base = save_folder(small_model(model_type, intermediate_size=300, head_dim=...), tmp_path / "base")
    if model_type == "gpt2":  # as on the Hub, without the prefix
        stored = {key.removeprefix("transformer."): value for key, value in tensors(base).items()}
        save_file(stored, base / "model.safetensors", {"format": "pt"})
    merged = save_adapter(base, tmp_path / "adapter", **settings).merge_and_unload()
    assert "100% of the adapter's change is kept" in fp8("export", "adapter", "-o", "out").stdout
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.float().state_dict(), merged.state_dict(), rtol=2**-8, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "qwen2_moe", "phi3", "gpt_neox", "falcon"])
def test_our_own_adapters_export(fp8, data, tmp_path, model_type):
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    sizes = {"qwen2_moe": {**experts, "shared_expert_intermediate_size": 32}}.get(model_type, {})
    base = save_folder(small_model(model_type, head_dim=..., **sizes), tmp_path / "base")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    flags = ["--lora", 4, "--lr", 1e-2, "--steps", 4, "--chat-template", "chat.jinja"]
    fp8("train", base, "--data", data, "-o", "run", *flags)
    fp8("export", "run", "-o", "out")
    adapted = logits(AutoModelForCausalLM.from_pretrained("run"))
    assert sqnr(logits(tmp_path / "out"), adapted) > 30 > 15 > sqnr(logits(base), adapted)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_an_adapter_that_rounding_would_erase_is_reported(fp8, tmp_path):
    fp8("export", save_folder(small_model(**ALIGNED), tmp_path / "model"), "-o", "base")
    save_adapter(tmp_path / "base", tmp_path / "adapter", size=1e-6)
    assert "too small for this format" in fp8("export", "adapter", "-o", "out").stdout


@pytest.mark.parametrize("name", ["bf16", "fp8-dynamic", "fp8-block"])
def test_shards_and_chunks_change_no_value(fp8, tmp_path, monkeypatch, name):
    model = small_model(**ALIGNED)
    fp8("export", save_folder(model, tmp_path / "model"), "-o", "whole", "--format", name)
    model.save_pretrained(tmp_path / "sharded", max_shard_size=200_000)
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(shards, "CHUNK_ELEMENTS", 1000)
    for source in ("sharded", "pickled"):
        fp8("export", source, "-o", "out", "--format", name, "--overwrite")
        sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
        assert len(sizes) > 3 and max(sizes) < 110_000
        assert logits(tmp_path / "out").equal(logits(tmp_path / "whole"))


def test_the_output_is_really_read_back_and_a_bad_one_replaces_nothing(fp8, fails, llama_folder, tmp_path, monkeypatch):
    export = ["export", llama_folder, "-o", "out", "--format", "fp8-dynamic"]
    fp8(*export)
    before = snapshot(tmp_path / "out")
    assert "--overwrite" in fails(*export)

    def save_wrong_scales(stored, *arguments, **options):
        save_file({key: 2 * x if key.endswith("scale") else x for key, x in stored.items()}, *arguments, **options)

    monkeypatch.setattr(shards, "save_file", save_wrong_scales)
    assert "reads back with an error of" in fails(*export, "--overwrite")
    assert snapshot(tmp_path / "out") == before


def test_what_cannot_be_exported(fp8, fails, tmp_path):
    base = save_folder(small_model(), tmp_path / "base")
    save_adapter(base, tmp_path / "biased", lora_bias=True)
    save_adapter(base, tmp_path / "adapter")
    assert "no plain LoRA (lora_bias)" in fails("export", "biased", "-o", "out")
    assert "Did you mean 'fp8-block'" in fails("export", "base", "-o", "out", "--format", "fp8_block", code=2)
    for source in ("base", "adapter"):
        assert "would replace" in fails("export", source, "-o", "base", "--overwrite", code=2)
    shutil.move(base, tmp_path / "moved")
    assert "add --base" in fails("export", "adapter", "-o", "out")
    other = save_folder(small_model(intermediate_size=80), tmp_path / "other")
    assert "that it was trained on" in fails("export", "adapter", "-o", "out", "--base", other)
    broken = small_model()
    broken.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    for name in ("bf16", "fp8-dynamic"):
        assert "up_proj" in fails("export", save_folder(broken, tmp_path / "nan"), "-o", "out", "--format", name)
    assert not (tmp_path / "out").exists()
    fp8("export", "adapter", "-o", "out", "--base", "moved")


@pytest.mark.slow
def test_everything_that_is_saved_loads_without_this_package(fp8, data, tmp_path):
    base = save_folder(small_model(**ALIGNED, tie_word_embeddings=True), tmp_path / "base")
    fp8("train", base, "--data", data, "--steps", 1, "-o", "full")
    fp8("train", base, "--data", data, "--steps", 1, "-o", "lora", "--lora", 2)
    for name in ("bf16", "fp8-dynamic", "fp8-block"):
        fp8("export", "lora", "-o", name, "--format", name)
    script = (
        "import sys; sys.modules['fp8cli'] = None\n"
        "import torch, transformers\n"
        "for folder in sys.argv[1:]:\n"
        "    model = transformers.AutoModelForCausalLM.from_pretrained(folder)\n"
        "    assert model(torch.tensor([[3, 4]])).logits.isfinite().all()\n"
        "    assert model.lm_head.weight is model.model.embed_tokens.weight\n"
    )
    launch(tmp_path, FP8[0], "-c", script, "full", "lora", "bf16", "fp8-dynamic", "fp8-block")
