"""The output is the input, with the trained tensors changed."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoProcessor, AutoTokenizer

from fp8cli.compat import key_mapping
from tests.support import (
    TEMPLATE,
    read_run,
    save_folder,
    small_model,
    small_moe,
    small_vision_model,
    snapshot,
    tensors_in,
    write_files,
    write_records,
)

CARD = {"README.md", "loss.svg"}
OWN = {"run.json", "metrics.jsonl", "fp8-plan.yaml", ".fp8-files.json"}
COMPANIONS = {
    "preprocessor_config.json": b'{"image_processor_type":  "NeedsTorchvision"}',
    "video_preprocessor_config.json": b"{}",
    "tekken.json": b'{"vocab": []}',
    "LICENSE": b"terms\r\n",
    "README.md": b"card",
    "original/params.json": b"{}",
    "speaker.pt": b"small",
}
OTHER_COPIES = ("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth")
LEFT_BEHIND = (".env", ".git/HEAD", "checkpoint-500/trainer_state.json", "earlier-run/run.json")


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt", "a": "b"})
    return folder


def with_extras(folder):
    """With a prediction head that the class does not load, a mask of infinities, and files of every kind."""
    extras = {"mtp.fc.weight": torch.randn(8, 8), "mtp.mask": torch.full((2,), -torch.inf), "mtp.ids": torch.arange(3)}
    rewrite(folder, lambda stored: stored | extras)
    return write_files(folder, COMPANIONS | dict.fromkeys((*OTHER_COPIES, *LEFT_BEHIND), b"old"))


def carried(files):
    """A run has a card of its own, and keeps the source's under another name."""
    if "loss.svg" in files:
        files = {name.replace(".base", ""): x for name, x in files.items() if name not in CARD}
    return {name: x for name, x in files.items() if name not in (*OWN, *OTHER_COPIES, *LEFT_BEHIND)}


def layout(folder):
    return {key: (x.dtype, x.shape) for key, x in tensors_in(folder).items()}


def changed_keys(source, result):
    new = tensors_in(result)
    return {key for key, x in tensors_in(source).items() if not x.equal(new[key])}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_learning_rate_of_zero_gives_the_same_files(fp8, data, tmp_path, device, dtype):
    source = with_extras(save_folder(small_vision_model("qwen3_5").to(dtype), tmp_path / "model"))
    flags = ["--data", data, "--steps", 1, "--batch-size", 1, "--lr", 0, "--recipe", "bf16", "--no-compile"]
    said = fp8("train", source, *flags, "-o", "model/run").stderr
    assert "Leaving out consolidated.safetensors and 3 more" in said
    shutil.move(source / "run", tmp_path)
    fp8("convert", source, "-o", "converted", "--recipe", "bf16")
    (tmp_path / "run" / "loss.svg").unlink()
    (tmp_path / "run" / "README.base.md").replace(tmp_path / "run" / "README.md")
    for result in ("run", "converted"):
        assert {k: x for k, x in snapshot(tmp_path / result).items() if k not in OWN} == carried(snapshot(source))


def test_an_export_keeps_every_other_tensor_and_file(fp8, data, tmp_path):
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    source = with_extras(save_folder(small_moe("deepseek_v3").bfloat16(), tmp_path / "model"))
    rewrite(source, lambda stored: stored | {bias: torch.rand(4), "model.norm.weight": torch.rand(64)})
    fp8("train", source, "--data", data, "--steps", 1, "--lr", 0, "--lora", 2, "--recipe", "bf16", "-o", "adapter")
    for folder in ("model", "adapter"):
        fp8("export", folder, "-o", "out", "--overwrite")
        assert layout(tmp_path / "out") == layout(source) and not changed_keys(source, tmp_path / "out")
        files, expected = carried(snapshot(tmp_path / "out")), carried(snapshot(source))
        assert files.keys() == expected.keys() and {x for x in files if files[x] != expected[x]} <= {
            "model.safetensors"
        }


def test_trained_tensors_change_in_the_sources_shards_and_dtype_and_small_updates_survive(fp8, data, tmp_path):
    model = small_vision_model("qwen3_5").bfloat16()
    save_folder(model, tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    model.save_pretrained(tmp_path / "model", max_shard_size=100_000)
    flags = ["--data", data, "--steps", 1, "--lr", 2e-5, "--recipe", "bf16", "--batch-size", 1]
    fp8("train", "model", *flags, "-o", "run")
    source, run = tmp_path / "model", tmp_path / "run"
    assert snapshot(run).keys() - OWN - CARD == snapshot(source).keys() and layout(run) == layout(source)
    changed = changed_keys(source, run)
    assert not [key for key in changed if "visual" in key]
    # AdamW's first step moves each weight by the rate, which is under half a bf16 step for most of these.
    key = next(key for key in changed if key.endswith("down_proj.weight"))
    moved = (tensors_in(run)[key].float() - tensors_in(source)[key].float()).abs().mean()
    assert moved.item() == pytest.approx(2e-5, rel=0.15)


def transposed_experts(stored):
    return {key: x.mT.contiguous() if ".experts." in key else x for key, x in stored.items()}


def without_prefix(stored):
    return {key.removeprefix("transformer."): x for key, x in stored.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "change", "is_traced"),
    [
        (lambda: small_vision_model("qwen3_vl_moe"), transposed_experts, False),
        (small_moe, dict, False),
        (small_moe, dict, True),
        (lambda: small_model("gpt2", head_dim=...), without_prefix, False),
        (
            lambda: small_model(tie_word_embeddings=True),
            lambda x: x | {"lm_head.weight": x["model.embed_tokens.weight"].clone()},
            False,
        ),
    ],
    ids=["transposed", "one-matrix-an-expert", "without-a-reverse-rule", "no-prefix", "tied-twice"],
)
def test_trained_tensors_go_back_to_the_sources_names_and_layout(
    fp8, data, tmp_path, monkeypatch, make, change, is_traced
):
    monkeypatch.setattr(key_mapping.Group, *(("_reversed", lambda *_: None) if is_traced else ("_traced", None)))
    model = make()
    source = rewrite(save_folder(model, tmp_path / "model"), change)
    flags = ["--data", data, "--eval-data", data, "--steps", 2, "--lr", 1e-2, "--recipe", "bf16"]
    fp8("train", source, *flags, "-o", "run")
    assert layout(tmp_path / "run") == layout(source)
    assert changed_keys(source, tmp_path / "run") == {key for key in layout(source) if "visual" not in key}
    fp8("train", "run", *flags, "--steps", 1, "-o", "again")
    assert read_run(tmp_path / "again")[0]["initial_eval_loss"] == read_run(tmp_path / "run")[0]["eval_loss"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_becomes_safetensors(fp8, llama_folder, data, tmp_path, is_zip):
    source = shutil.copytree(llama_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    state = AutoModelForCausalLM.from_pretrained(llama_folder).state_dict()
    torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    fp8("train", source, "--data", data, "--steps", 1, "--lr", 0, "--recipe", "bf16", "-o", "run")
    torch.testing.assert_close(tensors_in(tmp_path / "run"), state, rtol=0, atol=0)
    assert not (tmp_path / "run" / "pytorch_model.bin").exists()


def test_a_new_head_takes_the_old_ones_place(fp8, tmp_path):
    source = with_extras(save_folder(small_model().bfloat16(), tmp_path / "model"))
    for name, labels in (("two", "ab"), ("three", "xyz")):
        data = write_records(tmp_path / "rows.jsonl", [{"text": f"It is {x}.", "label": x} for x in labels])
        fp8("train", source, "--data", data, "--task", "classification", "--recipe", "bf16", "-o", name)
        head = {"score.weight": (torch.bfloat16, (len(labels), 64))}
        assert (
            layout(tmp_path / name)
            == {k: x for k, x in layout(tmp_path / "model").items() if "lm_head" not in k} | head
        )
        source = tmp_path / name
        (source / "fp8-plan.yaml").unlink()  # It is for a head of two classes.
    assert AutoModelForSequenceClassification.from_pretrained("three").config.id2label == dict(enumerate("xyz"))
    assert AutoTokenizer.from_pretrained("three").pad_token == "<eos>"


def test_a_chat_template_replaces_the_old_one_wherever_it_stands(fp8, llama_folder, chats, tmp_path):
    source = shutil.copytree(llama_folder, tmp_path / "model")
    settings = json.loads((source / "tokenizer_config.json").read_text()) | {"chat_template": "old"}
    old = {"tokenizer_config.json": json.dumps(settings).encode(), "chat_template.json": b'{"chat_template": "old"}'}
    write_files(source, old | {"additional_chat_templates/tool_use.jinja": b"old", "chats.jsonl": chats.read_bytes()})
    (tmp_path / "new.jinja").write_text(TEMPLATE)
    fp8("train", source, "--data", "model/chats.jsonl", "--chat-template", "new.jinja", "--steps", 1, "-o", "run")
    assert AutoProcessor.from_pretrained("run").chat_template == TEMPLATE
    assert {json.loads((tmp_path / "run" / name).read_text())["chat_template"] for name in old} == {TEMPLATE}
    assert not (tmp_path / "run" / "chats.jsonl").exists(), "training data is not published with the model"
    shutil.copy(chats, tmp_path / "run")
    fp8("train", "run", "--data", "run/chats.jsonl", "--steps", 1, "--recipe", "bf16", "-o", "run", "--overwrite")
    fp8("export", "run", "-o", "served")
    assert (tmp_path / "run" / "chats.jsonl").exists() and not (tmp_path / "served" / "chats.jsonl").exists()


def test_the_source_may_be_deleted_while_the_run_goes_on(fp8, data, tmp_path, monkeypatch):
    source = with_extras(save_folder(small_model(), tmp_path / "model"))
    expected = carried(snapshot(source))
    monkeypatch.setattr("fp8cli.training.run._announce", lambda *_: shutil.rmtree(source))
    fp8("train", source, "--data", data, "--steps", 1, "--lr", 0, "--recipe", "bf16", "-o", "run")
    assert carried(snapshot(tmp_path / "run")) == expected


@pytest.mark.parametrize("key", ["model.norm.weight", "model.embed_tokens.weight", "mtp.fc.weight"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_is_named_and_never_written(fails, data, tmp_path, key, value):
    """The data does not reach that row of the embedding."""
    source = with_extras(save_folder(small_model(), tmp_path / "model"))
    rewrite(source, lambda stored: stored | {key: stored[key].index_fill(0, torch.tensor(0), value)})
    for command in (["export"], ["export", "--format", "fp8-dynamic"], ["convert"]):
        assert f"{key} of {source} is not finite" in fails(*command, source, "-o", "out")
    assert not (tmp_path / "out").exists()
    assert key.removesuffix(".weight") in fails("train", source, "--data", data, "--recipe", "bf16", "-o", "out")
    assert not list(tmp_path.glob("out/*.safetensors"))


def test_an_index_cannot_send_a_shard_outside_the_folder(fails, llama_folder, tmp_path):
    source = shutil.copytree(llama_folder, tmp_path / "model")
    (source / "model.safetensors").rename(tmp_path / "shard.safetensors")
    (source / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../shard.safetensors"}}')
    assert "outside its folder" in fails("export", source, "-o", "out")


def test_an_export_offline_takes_what_the_cache_has(fp8, llama_folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache" / "models--owner--tiny", "a" * 40
    shutil.copytree(llama_folder, repository / "snapshots" / commit)
    write_files(repository, {"refs/main": commit.encode()})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "Only the cached files of owner/tiny" in fp8("export", "owner/tiny", "-o", "out").stderr
    assert snapshot(tmp_path / "out").keys() - OWN == snapshot(llama_folder).keys()
