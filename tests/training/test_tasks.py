"""Sequence-to-sequence, masked language models and classifiers."""

import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from fp8cli.data.examples import Sample
from fp8cli.training.batching.masking import Masker
from tests.support import SENTENCES, byte_tokenizer, read_run, write_jsonl, write_records

REVIEWS = [
    {"text": f"{start} {word}.", "label": label}
    for start in ("It was", "The film is", "So")
    for label, words in (("good", ("great", "wonderful")), ("bad", ("awful", "boring")))
    for word in words
]
PAIRS = [{"prompt": f"describe: {row['text']}", "completion": f"a {row['label']} review"} for row in REVIEWS]
DATA = {"seq2seq": PAIRS, "mlm": [{"text": text} for text in SENTENCES[:12]], "classification": REVIEWS}


def encoder_tokenizer():
    tokenizer = byte_tokenizer(pad_token="<pad>", mask_token="<mask>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A <eos>", "$A <eos> $B:1 <eos>:1", [("<eos>", 256)]
    )
    return tokenizer


def tiny(kind, folder, **changes):
    torch.manual_seed(0)
    settings = {"vocab_size": 260, "pad_token_id": 257, "eos_token_id": 256, **changes}
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 50, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 257}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**settings, **sizes))
    elif kind == "marian":
        sizes = {
            f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
        }
        model = transformers.MarianMTModel(
            transformers.MarianConfig(**settings, **sizes, d_model=16, decoder_start_token_id=257)
        )
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(kind, **settings, **sizes, initializer_range=0.1)
        model = transformers.AutoModelForMaskedLM.from_config(config)
    model.save_pretrained(folder)
    encoder_tokenizer().save_pretrained(folder)
    return folder


def classify(folder, records):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    logits = model(**tokenizer([row["text"] for row in records], padding=True, return_tensors="pt")).logits.float()
    labels = torch.tensor([model.config.label2id[row["label"]] for row in records])
    return torch.nn.functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "task"), [("t5", "seq2seq"), ("bert", "mlm"), ("bert", "classification")])
def test_the_task_comes_from_config_and_data_and_is_learnt(fp8, tmp_path, kind, task, device):
    data = write_records(tmp_path / "data.jsonl", DATA[task])
    flags = ["--steps", 60, "--lr", 5e-3, "--batch-size", 7, "--layers", "all", "-o", "run"]
    fp8("train", tiny(kind, tmp_path / "model"), "--data", data, "--eval-data", data, *flags)
    record, _ = read_run(tmp_path / "run")
    assert (record["task"], record["config"]["compile"]) == (task, device == "cuda")
    assert record["fp8_layers"] == {"seq2seq": 2 * 6 + 2 * 10 + 1, "mlm": 2 * 6 + 2, "classification": 2 * 6 + 2}[task]
    assert record["eval_loss"] < 0.7 * record["initial_eval_loss"]

    tolerance = {"rel": 1e-4} if device == "cpu" else {"abs": 0.05}
    if task == "classification":
        assert (record["eval_loss"], record["eval_accuracy"]) == pytest.approx(classify("run", REVIEWS), **tolerance)
        assert record["classes"] == ["bad", "good"]
    elif task == "seq2seq":
        model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained("run"), AutoTokenizer.from_pretrained("run")
        alone = [tokenizer(row["prompt"], text_target=row["completion"], return_tensors="pt") for row in PAIRS]
        losses, sizes = [model(**x).loss.item() for x in alone], [x["labels"].numel() for x in alone]
        assert record["eval_loss"] == pytest.approx(np.average(losses, weights=sizes), **tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "task"), [("t5", "seq2seq"), ("bert", "mlm"), ("bert", "classification")])
def test_micro_batches_change_neither_loss_nor_masks(fp8, tmp_path, kind, task):
    quiet = {"dropout_rate": 0.0} if kind == "t5" else {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model, data = tiny(kind, tmp_path / "model", **quiet), write_records(tmp_path / "data.jsonl", DATA[task])
    runs = []
    for size in (8, 2):
        flags = ["--batch-size", size, "--global-batch-size", 8, "--recipe", "bf16", "--epochs", 2, "-o", size]
        fp8("train", model, "--data", data, *flags)
        runs.append([line[name] for line in read_run(tmp_path / str(size))[1] for name in ("loss", "grad_norm")])
    assert runs[0] == pytest.approx(runs[1], rel=1e-4)


def test_what_a_model_never_saves_is_not_trained(fp8, tmp_path):
    """Marian's positions are parameters that every load computes anew."""
    data = write_records(tmp_path / "data.jsonl", PAIRS[:2])
    flags = ["--data", data, "--eval-data", data, "--steps", 3, "--lr", 1e-2, "--recipe", "bf16"]
    fp8("train", tiny("marian", tmp_path / "model"), *flags, "-o", "run")
    fp8("train", "run", *flags, "-o", "again")
    assert read_run(tmp_path / "again")[0]["initial_eval_loss"] == read_run(tmp_path / "run")[0]["eval_loss"]


@pytest.mark.slow
def test_uneven_chats_weigh_each_answer_token_alike(fp8, llama_folder, tmp_path):
    records = [{"prompt": "Say: " * (9 - size), "completion": "word " * size} for size in range(1, 9)]
    data, losses = write_records(tmp_path / "data.jsonl", records), {}
    for recipe in ("bf16", "tensorwise"):
        for size in (8, 1):
            flags = ["--batch-size", size, "--global-batch-size", 8, "--recipe", recipe, "-o", f"{recipe}{size}"]
            fp8("train", llama_folder, "--data", data, *flags)
            losses[recipe, size] = read_run(tmp_path / f"{recipe}{size}")[1][0]["loss"]
    assert losses["bf16", 1] == pytest.approx(losses["bf16", 8], rel=1e-6)
    assert losses["tensorwise", 1] == pytest.approx(losses["tensorwise", 8], rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
def test_a_lora_classifier_exports_with_its_new_head_and_labels(fp8, llama_folder, tmp_path, kind):
    model = llama_folder if kind == "llama" else tiny(kind, tmp_path / "model")
    records = [*REVIEWS, {"text": "Hm.", "label": "unsure"}]
    data = write_records(tmp_path / "data.jsonl", records)
    flags = ["--lora", 4, "--lr", 1e-2, "--steps", 25, "--batch-size", 13, "--task", "classification", "-o", "run"]
    fp8("train", model, "--data", data, "--eval-data", data, *flags)
    record, _ = read_run(tmp_path / "run")
    assert record["eval_loss"] < 0.7 * record["initial_eval_loss"]
    fp8("export", "run", "-o", "merged")
    assert classify("merged", records)[0] == pytest.approx(record["eval_loss"], abs=0.03)


@pytest.mark.slow
def test_lora_on_t5_and_on_a_masked_model(fp8, tmp_path):
    for kind, task, layers in (("t5", "seq2seq", 33), ("bert", "mlm", 14)):
        data = write_records(tmp_path / "data.jsonl", DATA[task])
        flags = ["--data", data, "--eval-data", data, "--lora", 4, "--lr", 1e-2, "--steps", 6, "-o", task]
        fp8("train", tiny(kind, tmp_path / kind), *flags, "--activation-checkpointing")
        record, _ = read_run(tmp_path / task)
        assert record["fp8_layers"] == layers and record["eval_loss"] < record["initial_eval_loss"]
        fp8("export", task, "-o", f"{task}-served", "--format", "fp8-dynamic")


def test_the_task_can_be_named_and_data_that_does_not_suit_it_is_refused(fp8, fails, tmp_path):
    bert, t5 = tiny("bert", tmp_path / "bert"), tiny("t5", tmp_path / "t5")
    reviews, text = write_records(tmp_path / "reviews.jsonl", REVIEWS), write_jsonl(tmp_path / "text.jsonl", ["Hi"])
    assert "Task      mlm" in fp8("train", bert, "--data", reviews, "--task", "mlm", "--dry-run").stdout
    assert "the task seq2seq needs" in fails("train", t5, "--data", text)
    assert "Give two classes" in fails("train", bert, "--data", write_records(tmp_path / "one.jsonl", REVIEWS[:1]))
    held_out = write_records(tmp_path / "eval.jsonl", [*REVIEWS[:1], {"text": "Hm", "label": "so-so"}])
    assert "eval.jsonl, line 2: the label 'so-so'" in fails("train", bert, "--data", reviews, "--eval-data", held_out)
    roberta = tiny("roberta", tmp_path / "roberta", max_position_embeddings=257 + 1 + 16)
    assert "16 positions" in fails("train", roberta, "--data", text, "--seq-len", 17)
    assert "truncated 5 of 12 records" in fp8("train", roberta, "--data", reviews, "--steps", 3, "-o", "run").stderr
    assert json.loads((tmp_path / "run" / "tokenizer.json").read_text())["truncation"] is None


def test_masking_follows_berts_recipe():
    tokenizer, tokens = encoder_tokenizer(), np.array([*np.arange(20_000) % 256, 256])
    masker = Masker(tokenizer, 260)
    masked = masker(Sample("", tokens), (0, 0, 0))
    chosen = masked.labels != -100
    assert chosen.sum() == 3000 and not chosen[-1]
    assert (masked.labels[chosen] == tokens[chosen]).all() and (masked.tokens[~chosen] == tokens[~chosen]).all()
    shares = [(masked.tokens[chosen] == other).mean() for other in (tokenizer.mask_token_id, tokens[chosen])]
    assert shares == pytest.approx([0.8, 0.1], abs=0.02)
    assert (masker(Sample("", tokens), (0, 1, 0)).labels != masked.labels).any()
    assert masker(Sample("", np.array([7, 256])), (0, 0, 0)).labels.tolist() == [7, -100]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "task", "lr", "layers"),
    [
        ("google-t5/t5-small", "seq2seq", 1e-3, 6 * 6 + 6 * 10 + 1),
        ("distilbert/distilbert-base-uncased", "mlm", 1e-4, 6 * 6 + 2),
        ("distilbert/distilbert-base-uncased", "classification", 2e-4, 6 * 6 + 2),
    ],
)
def test_real_models_lower_their_loss_in_float8(fp8, tmp_path, model, task, lr, layers):
    data = write_records(tmp_path / "data.jsonl", DATA[task])
    fp8("train", model, "--data", data, "--eval-data", data, "--steps", 6, "--batch-size", 6, "--lr", lr, "-o", "run")
    record, _ = read_run(tmp_path / "run")
    assert (record["task"], record["fp8_layers"]) == (task, layers)
    assert record["eval_loss"] < 0.8 * record["initial_eval_loss"]
