import json

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoTokenizer

import fp8cli
from tests.support import ScaledMmCalls, read_run, save_folder, small_model


def test_writes_an_ordinary_folder_that_load_converts(fp8, llama_folder, tmp_path, device):
    result = fp8("convert", llama_folder, "-o", "out", "--layers", "all")
    assert "15 layers ran in float8" in result.stderr
    assert ("emulated" in result.output) == (device == "cpu")
    weights = (load_file(folder / "model.safetensors") for folder in (llama_folder, tmp_path / "out"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained("out").eos_token == "<eos>"
    model = fp8cli.load("out").to(device)
    with ScaledMmCalls() as spy:
        model(torch.arange(5, device=device)[None])
    assert len(spy.calls) == 14
    with pytest.raises(fp8cli.Fp8Error, match=r"no fp8-plan\.yaml"):
        fp8cli.load(llama_folder)


def test_train_follows_the_edited_plan_and_a_named_plan_wins(fp8, llama_folder, data, tmp_path):
    fp8("convert", llama_folder, "-o", "out", "--arch", "mi300x", "--layers", "all")
    path = tmp_path / "out" / "fp8-plan.yaml"
    (tmp_path / "original.yaml").write_text(path.read_text())
    path.write_text(path.read_text().replace("action: pad", "action: skip"))
    train = ["train", "out", "--data", data, "--steps", 1, "--overwrite", "-o", "run"]
    for flags, layers in (([], 8), (["--plan", "original.yaml"], 15), (["--head", "bf16"], 14)):
        assert ("Planning afresh" in fp8(*train, *flags).stderr) == (layers == 14)
        record, _ = read_run(tmp_path / "run")
        assert (record["arch"], record["fp8_layers"]) == ("gfx942", layers)


def test_never_overwrites_unasked_and_can_convert_in_place(fp8, fails, llama_folder, tmp_path):
    fp8("convert", llama_folder, "-o", "out")
    assert "--overwrite" in fails("convert", llama_folder, "-o", "out")
    (tmp_path / "out" / "metrics.jsonl").write_text("mine")
    fp8("convert", "out", "-o", "out", "--overwrite", "--head", "fp8")
    assert (tmp_path / "out" / "metrics.jsonl").read_text() == "mine"
    assert yaml.safe_load((tmp_path / "out" / "fp8-plan.yaml").read_text())["options"]["head"] == "fp8"
    assert torch.equal(fp8cli.load("out").lm_head.weight, AutoModel.from_pretrained(llama_folder).embed_tokens.weight)


def test_a_failed_check_writes_nothing(fails, tmp_path):
    model = small_model()
    model.model.norm.weight.data[0] = torch.nan
    assert "not finite" in fails("convert", save_folder(model, tmp_path / "nan"), "-o", "out")
    assert not (tmp_path / "out").exists()


TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "settings", "is_whole"),
    [
        ("bert", TOWER, True),
        ("vit", {**TOWER, "image_size": 32}, True),
        ("t5", {"d_model": 32, "d_ff": 40, "num_layers": 1}, True),
        ("clip", {"text_config": TOWER, "vision_config": TOWER}, False),
    ],
)
def test_other_kinds_of_model(fp8, tmp_path, model_type, settings, is_whole):
    AutoModel.from_config(AutoConfig.for_model(model_type, **settings)).save_pretrained(tmp_path / "model")
    result = fp8("convert", "model", "-o", "out")
    planned = len(json.loads(fp8("inspect", "out", "--json").stdout)["layers"])
    assert f"{planned} layers ran in float8" in result.stderr
    assert ("checked alone" not in result.stderr) == is_whole
