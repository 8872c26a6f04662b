import json
import shutil

import pytest
import transformers

from fp8cli import Fp8Error, limits
from fp8cli.hf.configs import load_config
from fp8cli.hf.loading import load_tokenizer
from tests.support import change_config

HUGE = 10**8


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


def test_every_command_refuses_a_config_of_endless_layers(fails, folder, data):
    change_config(folder, num_hidden_layers=HUGE)
    commands = [["inspect"], ["bench"], ["convert", "-o", "out"], ["export", "-o", "out"]]
    for command in (*commands, ["train", "--data", data], ["check", "--data", data]):
        assert "'num_hidden_layers' above the limit of 2,000" in fails(*command, folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("bert", {"num_labels": 10**9}, "num_labels"),
        ("gpt2", {"n_layer": HUGE}, "n_layer"),
        ("t5", {"num_decoder_layers": HUGE}, "num_decoder_layers"),
        ("gemma3", {"text_config": {"num_hidden_layers": HUGE}}, "num_hidden_layers"),
        ("qwen2_vl", {"vision_config": {"depth": HUGE}}, "depth"),
        ("clip", {"vision_config": {"num_labels": HUGE}}, "num_labels"),
        ("swin", {"depths": [2, HUGE]}, "depths"),
        ("swin", {"depths": [1000] * 1000}, "depths"),
        ("gpt_neo", {"attention_types": [[["global", "local"], HUGE]]}, "attention_types"),
        ("efficientnet", {"depth_coefficient": 1e8}, "depth_coefficient"),
        ("albert", {"num_hidden_groups": HUGE}, "num_hidden_groups"),
        ("musicgen_decoder", {"num_codebooks": HUGE}, "num_codebooks"),
        ("stablelm", {"num_attention_heads": HUGE}, "num_attention_heads"),
        ("llama", {"hidden_size": 10**10}, "hidden_size"),
        ("deepseek_v3", {"n_routed_experts": HUGE}, "n_routed_experts"),
        ("switch_transformers", {"num_experts": 8000, "num_layers": 1000}, "num_experts' times its layers"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_a_count_past_its_limit_is_named(tmp_path, model_type, settings, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    with pytest.raises(Fp8Error, match=f"{named}'? above the limit"):
        load_config(str(tmp_path))


def test_a_config_of_too_many_labels_or_values_is_refused(folder, monkeypatch):
    change_config(folder, id2label=dict.fromkeys(range(101), ""))
    for limit, named in (("MOST_LABELS", "'id2label'"), ("MOST_CONFIG_VALUES", "a number of values")):
        monkeypatch.setattr(limits, limit, 100)
        with pytest.raises(Fp8Error, match=f"{named} above the limit of 100"):
            load_config(str(folder))


LABELS = ["layers", "depth", "experts", *map(str, range(21_840))][::-1]
LARGE_MODELS = {
    "Llama 405B": ("llama", {"num_hidden_layers": 126, "hidden_size": 16384, "intermediate_size": 53248}),
    "DeepSeek-V3": ("deepseek_v3", {"num_hidden_layers": 61, "n_routed_experts": 256}),
    "Kimi-K2": ("deepseek_v3", {"num_hidden_layers": 61, "n_routed_experts": 384}),
    "Switch-C": ("switch_transformers", {"num_layers": 15, "num_experts": 2048}),
    "ImageNet-21k": ("vit", {"id2label": dict(enumerate(LABELS)), "label2id": {x: at for at, x in enumerate(LABELS)}}),
    "a long context": ("llama4_text", {"max_position_embeddings": 10_485_760, "seed": 2**40, "mlp_layers": [4096]}),
}


@pytest.mark.parametrize("name", LARGE_MODELS)
def test_large_real_models_pass(tmp_path, name):
    model_type, settings = LARGE_MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    config = load_config(str(tmp_path))
    assert {key: getattr(config, key) for key in settings} == settings


@pytest.mark.parametrize(
    "model_type", ["doge", "longcat_flash", "mgp-str", "gemma3n", "blt", "funnel", "data2vec-audio"]
)
def test_default_configs_with_large_numbers_pass(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).to_json_file(tmp_path / "config.json", use_diff=False)
    assert load_config(str(tmp_path)).model_type == model_type


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"])
def test_a_deep_or_huge_file_of_a_model_is_named(fails, folder, data, name):
    (folder / name).write_text('{"a": ' * 5000 + "1" + "}" * 5000)
    assert f"{name} is nested deeper than the limit" in fails("train", folder, "--data", data)
    with (folder / name).open("wb") as file:
        file.truncate(10**11)
    assert f"{name} is larger than the limit" in fails("train", folder, "--data", data)


def test_a_config_that_names_another_file_is_checked_there(folder):
    change_config(folder, configuration_files=["config.4.0.0.json"])
    (folder / "config.4.0.0.json").write_text("[" * 5000)
    with pytest.raises(Fp8Error, match=r"config\.4\.0\.0\.json is nested deeper"):
        load_config(str(folder))


def test_a_broken_file_that_is_not_needed_stops_nothing(folder):
    (folder / "generation_config.json").write_text("{")
    assert load_config(str(folder)).vocab_size == len(load_tokenizer(str(folder))) == 257
