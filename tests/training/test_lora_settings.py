"""Targets, dropout and the rest of peft's LoraConfig, and adapters as MODEL."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import (
    LLAMA_8B,
    TEMPLATE,
    answer_loss,
    logits_of,
    meta_model,
    read_run,
    save_folder,
    small_model,
    small_moe,
    sqnr,
    tensors_in,
)


@pytest.fixture
def lora(chat_folder, chats):
    return ["train", chat_folder, "--data", chats, "--eval-data", chats, "--lr", 1e-2, "--steps", 2, "--layers", "all"]


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def adapted_layers(folder):
    return {
        key.partition(".lora_")[0].removeprefix("base_model.model.") for key in tensors_in(folder) if "lora_" in key
    }


def loss_in_peft(folder, chats):
    return answer_loss(AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), chats)


@pytest.mark.parametrize(
    ("flags", "settings", "slow"),
    [
        (["--lora-targets", "q_proj,v_proj", "--lora-targets", "layers.1.mlp.gate*", "--lora-dropout", 0.1], {}, None),
        ([], {"use_rslora": True, "rank_pattern": {"k_proj": 3, "up_proj": 8}, "layers_to_transform": [1]}, None),
        ([], {"target_modules": ["down_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, None),
        ([], {"use_dora": True}, "2 blocks are not fused (DoRA runs peft's own layers)"),
        (["--lora-targets", "o_proj", "--lora-targets", "lm_head"], {}, "the loss is not fused"),
    ],
    ids=["targets", "ranks", "saved", "dora", "head"],
)
def test_peft_and_the_export_give_what_was_trained(fp8, lora, chats, tmp_path, flags, settings, slow, device):
    (tmp_path / "lora.json").write_text(json.dumps({"r": 4, **settings}, indent="\t"), encoding="utf-8-sig")
    steps = ["--steps", 5] * (device == "cuda")  # These reach the CUDA graph.
    said = fp8(*lora, *flags, *steps, "--lora-config", "lora.json", "--fuse", "-o", "run").stderr
    record = read_run(tmp_path / "run")[0]
    assert record["fused_blocks"] == 2 * ("use_dora" not in settings) and record["fused_loss"] == (
        "lm_head" not in flags
    )
    assert "slower than fused" not in said and ("With these LoRA settings" in said) == bool(slow)
    if slow:
        assert said.index(slow) < said.index("x as long as with plain LoRA") < said.index("Training (")
    assert record["eval_loss"] < record["initial_eval_loss"]
    assert loss_in_peft("run", chats) == pytest.approx(record["eval_loss"], rel=1e-5 if device == "cpu" else 3e-2)
    fp8("export", "run", "-o", "merged")
    merged, adapted = AutoModelForCausalLM.from_pretrained("merged"), AutoPeftModelForCausalLM.from_pretrained("run")
    assert sqnr(logits_of(merged), logits_of(adapted)) > 35
    saved = adapter_config(tmp_path / "run")
    assert all(saved[key] == value for key, value in settings.items())
    if "--lora-dropout" in flags:
        attention = {f"model.layers.{at}.self_attn.{name}_proj" for at in (0, 1) for name in "qv"}
        assert adapted_layers(tmp_path / "run") == attention | {"model.layers.1.mlp.gate_proj"}
        assert saved["lora_dropout"] == 0.1


def test_dropout_acts_and_the_settings_outlive_their_file(fp8, fails, lora, stop_at, tmp_path):
    (tmp_path / "lora.yaml").write_text("r: 2\nlora_dropout: 5e-1\nuse_rslora: true\n")
    command = [*lora, "--lora-config", "lora.yaml", "--recipe", "bf16"]
    fp8(*command, "-o", "unbroken")
    fp8(*command, "--lora-dropout", 0, "-o", "without")
    stop_at(1, *command, "-o", "run")
    (tmp_path / "lora.yaml").write_text("r: 2\n")
    assert "has other settings" in fails(*command, "--resume", "-o", "run", code=2)
    (tmp_path / "lora.yaml").unlink()
    fp8("train", "--resume", "-o", "run")
    run, unbroken, without = (read_run(tmp_path / x)[1][-1]["loss"] for x in ("run", "unbroken", "without"))
    assert run == unbroken != without and adapter_config(tmp_path / "run")["use_rslora"]


def test_experts_are_targets_by_name_and_take_no_dropout(fp8, fails, chats, tmp_path):
    base = save_folder(small_moe("qwen3_moe"), tmp_path / "base", chat_template=TEMPLATE)
    command = ["train", base, "--data", chats, "--eval-data", chats, "--lora", 2, "--steps", 2, "--recipe", "bf16"]
    flags = ["--lora-targets", "q_proj down_proj", "--lora-dropout", 0.1, "--lr", 1e-2]
    assert "no dropout for stacked experts" in fp8(*command, *flags, "-o", "run").stderr
    saved = adapter_config(tmp_path / "run")
    assert (saved["target_modules"], saved["target_parameters"]) == (["q_proj"], ["experts.down_proj"])
    fp8("train", "run", *command[2:], "-o", "more")
    first, second = (read_run(tmp_path / name)[0] for name in ("run", "more"))
    assert loss_in_peft("run", chats) == pytest.approx(first["eval_loss"]) == second["initial_eval_loss"]
    assert "There are: q_proj, k_proj" in fails(*command, "--lora-targets", "up_proj", code=2)


def test_an_adapter_as_the_model_is_trained_further(fp8, fails, chats, tmp_path):
    model = small_model()
    base = save_folder(model, tmp_path / "base", chat_template=TEMPLATE)
    settings = LoraConfig(r=3, lora_alpha=5, target_modules=r".*\.(q|up)_proj", use_dora=True, task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
    for parameter in (x for x in adapted.parameters() if x.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "theirs")
    flags = ["--data", chats, "--eval-data", chats, "--steps", 1, "--recipe", "bf16"]
    fp8("train", "theirs", *flags, "-o", "run")
    record, expected = read_run(tmp_path / "run")[0], answer_loss(adapted, AutoTokenizer.from_pretrained(base), chats)
    assert record["initial_eval_loss"] == pytest.approx(expected) != record["eval_loss"]
    assert (record["config"]["lora"], record["config"]["lr"]) == (3, 2e-4)
    assert tensors_in(tmp_path / "run").keys() == tensors_in(tmp_path / "theirs").keys()
    assert loss_in_peft("run", chats) == pytest.approx(record["eval_loss"])
    assert adapter_config(tmp_path / "run")["base_model_name_or_path"] == str(base)

    assert "keeps its own rank" in fails("train", "run", *flags, "--lora", 8, code=2)
    model.model.norm.weight.data += 1
    model.save_pretrained(base)
    assert "norm.weight differ" in fails("train", "run", *flags)
    small_model(num_hidden_layers=3).save_pretrained(base)
    assert "does not fit this LlamaForCausalLM, in base_model.model.model.layers.2" in fails("train", "run", *flags)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("use_dorra: true\nlayer_replication: [[0, 1]]", "sets 'use_dorra', 'layer_replication'"),
        ("r: 2\ninit_lora_weights: pissa", "'init_lora_weights' cannot be 'pissa'"),
        ("r: 2\nrank_pattern: {'(': 2}", "no regular expression"),
        ("r: 2\ntarget_modules: [absent]", "peft refuses these LoRA settings"),
        ("r: 0", "--lora must be at least 1"),
        ("peft_type: IA3", "trains only LORA"),
        ("use_rslora: true", "--lora-config needs --lora RANK"),
    ],
)
def test_a_bad_config_is_refused_in_a_dry_run(fails, lora, tmp_path, content, message):
    (tmp_path / "lora.yaml").write_text(content)
    assert message in fails(*lora, "--lora-config", "lora.yaml", "--dry-run", code=2)


def test_the_estimate_follows_the_settings(fp8, tmp_path):
    meta_model(**LLAMA_8B | {"num_hidden_layers": 2}).config.save_pretrained(tmp_path / "model")
    (tmp_path / "whole.yaml").write_text("modules_to_save: [embed_tokens, lm_head]")

    def gib(*flags):
        plan = json.loads(fp8("inspect", "model", "--arch", "h100", "--lora", 64, "--json", *flags).stdout)
        return plan["predicted_memory_gib"]

    # Each copy takes two bytes a weight, and its moments four.
    assert gib("--lora-targets", "q_proj") < gib() < gib("--lora-config", "whole.yaml") - 6 * 2 * 128256 * 4096 / 2**30
