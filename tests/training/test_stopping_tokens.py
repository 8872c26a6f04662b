"""The saved model stops on the token that ends its answers, also under LoRA and if that token is new to it."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from fp8cli.hf.weights.reader import Weights
from fp8cli.hf.weights.untrained import untrained_tokens
from fp8cli.training.step.stepper import Stepper
from tests.distributed.forking import run_ranks
from tests.support import TEMPLATE, byte_tokenizer, chat, course, read_run, small_model, tensors_in, write_records

END = 257
OWN_TEMPLATE = TEMPLATE.replace("<eos>", "<|end|>")
MESSAGES = chat("Hi?", "Yes")


@pytest.fixture
def train(tmp_path):
    """Return a function that saves a base model that never trained the token END, and gives a command for it."""

    def make(model_type="llama", template=None, **changes):
        model = small_model(model_type, vocab_size=259, initializer_range=0.1, **changes)
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            module.weight.data[END:] = 0
        model.save_pretrained(tmp_path / "base")
        tokenizer = byte_tokenizer(chat_template=template, extra_special_tokens=["<|end|>", "<|other|>"])
        tokenizer.save_pretrained(tmp_path / "base")
        (tmp_path / "t.jinja").write_text(OWN_TEMPLATE)
        write_records(tmp_path / "a.jsonl", [{"messages": MESSAGES}] * 4)
        flags = ["--data", "a.jsonl", "--eval-data", "a.jsonl", "--seq-len", 32, "--batch-size", 2, "--lr", 2e-2]
        return ["train", "base", *flags, *["--chat-template", "t.jinja"] * (template is None)]

    return make


def generated(model, folder, messages=MESSAGES[:1], tools=None, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt.to(model.device), max_new_tokens=48, do_sample=False, **options)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_base_model_stops_on_its_new_templates_token(fp8, train, tmp_path, has_generation_config):
    command = [*train(), "--recipe", "bf16", "--steps", 20, "-o", "run"]
    if not has_generation_config:
        (tmp_path / "base" / "generation_config.json").unlink()
    assert "Stops on  <|end|>; the saved generation config gains <|end|>" in fp8(*command, "--dry-run").stdout
    fp8(*command)
    model = AutoModelForCausalLM.from_pretrained("run")
    assert (model.generation_config.eos_token_id, model.generation_config.bos_token_id) == ([256, END], 256)
    assert generated(model, "run") == "Yes<|end|>"


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("gemma2", {"tie_word_embeddings": True, "final_logit_softcapping": 30.0}),  # It scales its embeddings.
    ],
)
def test_under_lora_a_new_tokens_rows_train_and_peft_loads_them(fp8, train, tmp_path, device, model_type, changes):
    command = [*train(model_type, **changes), "--lora", 4, "--steps", 25, "--layers", "all", "-o", "run"]
    assert "New       <|end|>: their rows" in fp8(*command, "--dry-run").stdout
    fp8(*command)
    record, _ = read_run(tmp_path / "run")
    assert (record["trained_tokens"], record["fused_loss"], record["fp8_layers"]) == ([END], True, 15)
    fp8("export", "run", "-o", "merged")
    ids = AutoTokenizer.from_pretrained("run").apply_chat_template(MESSAGES, return_tensors="pt")["input_ids"]
    labels = ids.masked_fill(~torch.isin(torch.arange(ids.shape[1]) - ids.shape[1], torch.arange(-5, -1)), -100)
    # transformers 5.17 loads no adapter's token rows by itself.
    is_recent = Version(transformers.__version__) >= Version("5.27")
    for loader in (AutoPeftModelForCausalLM, *[AutoModelForCausalLM] * is_recent):
        model = loader.from_pretrained("run", attn_implementation="eager").eval()
        loss = model(ids.to(model.device), labels=labels.to(model.device)).loss.item()
        assert loss == pytest.approx(record["eval_loss"], rel=1e-3 if device == "cpu" else 0.1)
        assert generated(model, "run", generation_config=GenerationConfig.from_pretrained("run")) == "Yes<|end|>"
    assert generated(AutoModelForCausalLM.from_pretrained("merged"), "merged") == "Yes<|end|>"
    base, merged = tensors_in(tmp_path / "base"), tensors_in(tmp_path / "merged")
    for key in (key for key in base if len(base[key]) == 259):
        assert (base[key].bfloat16() != merged[key]).any(dim=1).nonzero().tolist() == [[END]]


def test_only_the_weights_may_show_that_a_token_is_new(fp8, train, tmp_path):
    command = [*train(template=OWN_TEMPLATE, eos_token_id=[256, END]), "--lora", 2, "--dry-run"]
    assert "New       <|end|>" in fp8(*command).stdout
    tensors = {
        key: torch.where(x == 0, torch.randn_like(x) / 10, x) for key, x in tensors_in(tmp_path / "base").items()
    }
    save_file(tensors, tmp_path / "base" / "model.safetensors")
    assert "New  " not in fp8(*command).stdout


def test_an_embedding_that_is_more_than_a_lookup_gets_a_warning_and_no_rows(fp8, train, monkeypatch):
    def with_a_norm(embedding, *arguments, original=torch.nn.Embedding.__init__, **options):
        original(embedding, *arguments, **options)
        embedding.norm = torch.nn.RMSNorm(embedding.embedding_dim, elementwise_affine=False)

    command = [*train(), "--lora", 2, "--dry-run"]
    monkeypatch.setattr(torch.nn.Embedding, "__init__", with_a_norm)
    result = fp8(*command)
    assert "has not learnt <|end|>, and peft cannot" in result.stderr and "New  " not in result.stdout


def test_untrained_rows_are_zero_or_the_mean_or_like_each_other(tmp_path):
    rows = torch.randn(3000, 2048) + 1  # They are read in two parts.
    rows[5], rows[2900] = 1e-9, rows[7] + 0.01 * torch.randn(2048)
    rows[6] = rows.mean(dim=0)
    save_file({"rows": rows.bfloat16()}, tmp_path / "model.safetensors")
    weights = Weights("model", {}, {"model.safetensors": tmp_path / "model.safetensors"})
    assert untrained_tokens(weights, "rows", [4, 5, 6, 7, 2900, 2901]) == {5, 6, 7, 2900}


@pytest.mark.slow
def test_new_rows_survive_a_resume_and_train_alike_on_shards(fp8, fails, train, tmp_path, monkeypatch):
    command = [*train(tie_word_embeddings=True), "--lora", 2, "--steps", 3, "--recipe", "bf16", "--save-every", 2]
    fp8(*command, "-o", "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "finish", None)
        fails(*command, "-o", "resumed")
    fp8("train", "--resume", "-o", "resumed")
    run_ranks(tmp_path, 2, *command, "--batch-size", 1, "--strategy", "fsdp", "-o", "sharded")
    expected = load_file(tmp_path / "whole" / "adapter_model.safetensors")
    assert any(x.any() for key, x in expected.items() if "trainable_tokens" in key)
    for name in ("resumed", "sharded"):
        assert course(tmp_path / name)[-1] == pytest.approx(course(tmp_path / "whole")[-1], rel=1e-3)
        found = load_file(tmp_path / name / "adapter_model.safetensors")
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_rows_that_do_not_fit_the_adapters_settings_are_not_exported(fp8, fails, train, tmp_path):
    fp8(*train(tie_word_embeddings=True), "--lora", 2, "--steps", 1, "--recipe", "bf16", "-o", "run")
    path = tmp_path / "run" / "adapter_config.json"
    for tokens, message in (([1, 2], "which tokens' rows"), ([999], "has rows of")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"trainable_token_indices": tokens}))
        assert message in fails("export", "run", "-o", "out")


@pytest.mark.hub
def test_the_real_smollm2_stops_after_its_answers_and_its_calls(fp8, tmp_path):
    """The template is the one that the docs give, as SmolLM2's own has no tool calls."""
    page = (Path(__file__).parents[2] / "docs" / "chats.md").read_text()
    (tmp_path / "t.jinja").write_text(re.search(r"```jinja\n(.*?)\n```", page, re.DOTALL)[1])

    def messages(city):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "sky", "arguments": {"at": city}}}]}
        return [*chat(f"Rain in {city}?"), call, {"role": "tool", "content": "wet"}, *chat("", "Yes.")[1:]]

    cities = "Oslo Rome Lima Bern Kyiv Riga Doha Cairo Paris Tokyo Quito Dakar".split()  # noqa: SIM905
    write_records(tmp_path / "a.jsonl", [{"messages": messages(f"{x}{y}")} for x in ("", "East ") for y in cities])
    flags = ["--chat-template", "t.jinja", "--lr", 2e-4, "--epochs", 1, "--seq-len", 256, "--batch-size", 1]
    fp8("train", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data", "a.jsonl", *flags, "--recipe", "bf16", "-o", "run")
    model, unseen = AutoModelForCausalLM.from_pretrained("run", dtype=torch.float32), messages("Madrid")
    call = '<tool_call>{"name": "sky", "arguments": {"at": "Madrid"}}</tool_call><|im_end|>'
    assert (generated(model, "run", unseen[:1]), generated(model, "run", unseen[:3])) == (call, "Yes.<|im_end|>")
