"""Checkpoints that are already in FP8 or MXFP4, written here by each format's definition."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fp8cli
from tests.support import change_config, read_run, save_folder, small_model, small_moe, sqnr

FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {**FLOAT8, **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def quantized_folder(folder, settings, suffix="_scale_inv", block=(128, 128), stored=lambda scale: scale, model=None):
    """Returns the values that the files stand for. Scales are powers of two, and differ from block to block."""
    tensors = load_file(
        save_folder(model or small_model(hidden_size=144, intermediate_size=250), folder) / "model.safetensors"
    )
    expected = dict(tensors)
    for key in [key for key in tensors if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        rows, columns = tensors[key].shape
        height, width = block[0] or rows, block[1] or columns
        scale = torch.randint(-11, -7, (-(-rows // height), -(-columns // width))).float().exp2()
        expanded = torch.kron(scale, torch.ones(height, width))[:rows, :columns]
        tensors[key], tensors[key + suffix] = (tensors[key] / expanded).to(torch.float8_e4m3fn), stored(scale)
        tensors[key.replace(".weight", ".input_scale")] = torch.ones(())
        expected[key] = tensors[key].float() * expanded
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config=settings)
    return expected


@pytest.mark.parametrize(
    "layout",
    [
        (BLOCKS,),
        (BLOCKS, "_scale_inv", (128, 128), lambda scale: (scale.log2() + 127).to(torch.uint8)),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (0, 0), torch.squeeze),
        (compressed(strategy="channel"), "_scale", (1, 0), torch.Tensor.bfloat16),
        (compressed(strategy="tensor"), "_scale", (0, 0), torch.flatten),
        (compressed(strategy="block", block_structure=[128, 128]), "_scale"),
        (compressed(strategy="group", group_size=32), "_scale", (1, 32)),
        ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 0)),
    ],
    ids=["block", "block-exponents", "tensor", "ct-channel", "ct-tensor", "ct-block", "ct-group", "fbgemm"],
)
def test_weights_are_dequantized_with_their_scales_where_the_last_block_is_short(fp8, tmp_path, layout):
    expected = quantized_folder(tmp_path / "fp8", *layout)
    assert "unused" not in fp8("convert", "fp8", "-o", "plain").stderr
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    torch.testing.assert_close(fp8cli.load("plain").state_dict(), expected, rtol=0, atol=0)


def test_experts_are_dequantized_before_they_are_stacked(fp8, tmp_path):
    expected = quantized_folder(tmp_path / "fp8", BLOCKS, model=small_model("mixtral", intermediate_size=160))
    fp8("convert", "fp8", "-o", "plain")
    assert any(".experts.0.w1" in key for key in expected)
    torch.testing.assert_close(load_file(tmp_path / "plain" / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_it_trains_as_the_weights_that_it_stands_for(fp8, data, tmp_path):
    model = small_model(hidden_size=144, intermediate_size=250).bfloat16()  # so that a bf16 copy is exact
    quantized_folder(tmp_path / "fp8", BLOCKS, model=model)
    assert "fp8 train fp8" in fp8("inspect", "fp8").stdout
    fp8("export", "fp8", "-o", "plain", "--format", "bf16")
    for flags in ([], ["--lora", 2]):
        for model in ("fp8", "plain"):
            fp8("train", model, "--data", data, "--steps", 2, "-o", f"{model}-run", "--overwrite", *flags)
        losses = [[line["loss"] for line in read_run(tmp_path / f"{model}-run")[1]] for model in ("fp8", "plain")]
        assert losses[0] == losses[1]
    assert f"into {tmp_path / 'fp8'}" in fp8("export", "fp8-run", "-o", "merged").stdout


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq"}, "AWQ"),
        ({"load_in_4bit": True}, "BITSANDBYTES"),
        (compressed(type="int", num_bits=4), "compressed-tensors, 4-bit int"),
        (compressed(num_bits=4), "compressed-tensors, 4-bit float"),
        ({**compressed(), "transform_config": {"config_groups": {"u": {}}}}, "rotated"),
    ],
)
def test_other_quantizations_are_refused_by_name_without_their_weights(fails, data, tmp_path, settings, name):
    small_model().config.save_pretrained(tmp_path / "model")
    change_config(tmp_path / "model", quantization_config=settings)
    assert name in fails("train", "model", "--data", data) and name in fails("export", "model", "-o", "out")


@pytest.mark.parametrize(
    ("layout", "message"),
    [((BLOCKS, "_factor"), "has no scale"), ((BLOCKS, "_scale_inv", (48, 48)), "which does not fit")],
)
def test_scales_are_never_guessed(fails, tmp_path, layout, message):
    quantized_folder(tmp_path / "fp8", *layout)
    assert message in fails("convert", "fp8", "-o", "plain")


@pytest.fixture
def mxfp4_folder(tmp_path):
    """Return a gpt-oss folder with random MXFP4 experts, and their values as transformers decodes them."""
    folder = save_folder(small_moe("gpt_oss", intermediate_size=96).bfloat16(), tmp_path / "mxfp4")
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(116, 121, blocks.shape[:-1], dtype=torch.uint8)
        expected[key] = convert_moe_packed_tensors(blocks, scales).cpu()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return folder, expected


def test_mxfp4_experts_convert_and_train_into_a_plain_model(fp8, tmp_path, data, mxfp4_folder):
    folder, expected = mxfp4_folder
    fp8("convert", folder, "-o", "converted")
    result = fp8("train", folder, "--data", data, "--seq-len", 64, "--steps", 1, "--lr", 0, "-o", "run")
    assert "is in MXFP4: 4 tensors" in result.stderr
    for name in ("converted", "run"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert not hasattr(model.config, "quantization_config") and len(expected) == 4
        assert all(torch.equal(model.get_parameter(key), values) for key, values in expected.items())


def test_an_adapter_merges_into_mxfp4_experts(fp8, tmp_path, data, mxfp4_folder):
    folder, expected = mxfp4_folder
    flags = ("--seq-len", 64, "--steps", 2, "--lr", 1e-2, "--lora", 2, "--lora-base", "fp8")
    fp8("train", folder, "--data", data, *flags, "-o", "run")
    fp8("convert", folder, "-o", "converted")
    fp8("export", "run", "--format", "bf16", "-o", "merged")
    merged = load_file(tmp_path / "merged" / "model.safetensors")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "converted", dtype=torch.float32)
    by_peft = PeftModel.from_pretrained(base, tmp_path / "run", torch_device="cpu").merge_and_unload().state_dict()
    assert all(
        sqnr(by_peft[key], values) < 45 < 50 < sqnr(merged[key], by_peft[key]) for key, values in expected.items()
    )


def test_mxfp4_blocks_without_their_scales_are_refused(fails, mxfp4_folder):
    path = mxfp4_folder[0] / "model.safetensors"
    save_file({key: x for key, x in load_file(path).items() if "down_proj_scales" not in key}, path, {"format": "pt"})
    assert "has no scales that fit" in fails("convert", path.parent, "-o", "converted")
