"""Modules that only some ranks use in a micro-batch. Each run must track one process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from fp8cli.distributed import parallel
from fp8cli.errors import Fp8Error
from fp8cli.training import loading
from fp8cli.training.optim.adamw import AdamW
from tests.distributed import on_ranks
from tests.distributed.comparing import assert_same_course, assert_same_weights, tensors_in
from tests.distributed.routed_model import RoutedConfig, RoutedForCausalLM
from tests.support import SMALL, change_config, read_run, save_folder, small_model, write_jsonl, write_records

TOKENS = {"vocab_size": 257, "pad_token_id": 256, "decoder_start_token_id": 256}


def switch():
    """A row has fewer tokens than there are experts."""
    layers = {"num_layers": 1, "num_decoder_layers": 1, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = transformers.SwitchTransformersConfig(d_model=32, d_ff=32, d_kv=16, num_heads=2, **layers, **TOKENS)
    return transformers.SwitchTransformersForConditionalGeneration(config)


def nllb():
    each = {"layers": 2, "ffn_dim": 32, "attention_heads": 2, "sparse_step": 2, "layerdrop": 0.4}
    sizes = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in each.items()}
    config = transformers.NllbMoeConfig(d_model=32, num_experts=4, **sizes, **TOKENS)
    return transformers.NllbMoeForConditionalGeneration(config)


def folder_of(kind, path):
    torch.manual_seed(0)
    if kind == "opt":
        return save_folder(small_model("opt", layerdrop=0.6, ffn_dim=64, word_embed_proj_dim=64), path)
    if kind != "remote":
        return save_folder({"switch": switch, "nllb": nllb}[kind](), path, pad_token="<eos>")
    save_folder(RoutedForCausalLM(RoutedConfig(**SMALL | {"num_hidden_layers": 1})), path)
    shutil.copy(Path(__file__).with_name("routed_model.py"), path)
    classes = {"AutoConfig": "routed_model.RoutedConfig", "AutoModelForCausalLM": "routed_model.RoutedForCausalLM"}
    change_config(path, auto_map=classes)
    return path


@pytest.fixture
def command(tmp_path):
    """An epoch is a step of six rows and one of a single row, in which the other ranks run a filler."""

    def command(kind):
        if kind in ("switch", "nllb"):
            rows = [{"prompt": letter * 2, "completion": letter.upper()} for letter in "abcdefg"]
            data = write_records(tmp_path / "rows.jsonl", rows)
        else:
            data = write_jsonl(tmp_path / "rows.jsonl", [letter * 7 for letter in "abcdefg"])
        inputs = [folder_of(kind, tmp_path / "model"), "--data", data, "--eval-data", data, "--seq-len", 8]
        inputs += ["--trust-remote-code"] * (kind == "remote")
        batch = ["--batch-size", 1, "--global-batch-size", 6, "--steps", 2, "--save-every", 2]
        return ["train", *inputs, *batch, "--lr", 1e-3, "--weight-decay", 0.1]

    return command


def optimizer_steps(folder):
    return json.loads(next(folder.glob("checkpoints/step-*/checkpoint.json")).read_text())["optimizer_steps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "strategy", "flags"),
    [
        ("switch", "hsdp", []),
        ("nllb", "ddp", ["--lora", 2]),
        ("nllb", "fsdp", ["--lora", 2]),
        ("remote", "hsdp", ["--activation-checkpointing"]),
    ],
)
def test_ranks_that_use_different_modules_track_one_process(fp8, ranks, command, tmp_path, kind, strategy, flags):
    arguments, machines = [*command(kind), "--recipe", "bf16", *flags], 1 + (strategy == "hsdp")
    fp8(*arguments, "-o", "one")
    said = ranks(2 * machines, *arguments, "--strategy", strategy, "-o", "run", machines=machines).said
    assert ("agree on each collective" in said) == (kind != "switch" and strategy != "ddp")
    ours, theirs = tmp_path / "run", tmp_path / "one"
    assert_same_course(ours, theirs, 1e-5)
    assert_same_weights(ours, theirs)
    assert read_run(ours)[0]["eval_loss"] == pytest.approx(read_run(theirs)[0]["eval_loss"], rel=1e-5)
    counts = optimizer_steps(theirs)
    assert optimizer_steps(ours) == counts and len(set(counts.values())) > 1


@pytest.mark.slow
def test_a_router_that_casts_itself_trains_in_float32(fp8, ranks, command, tmp_path, monkeypatch):
    """Only one expert is in float8, and some rank's first step does not reach it."""
    monkeypatch.setattr(loading, "training_dtype", lambda _: torch.bfloat16)
    arguments = [*command("switch"), "--global-batch-size", 2, "--steps", 3, "--include", "decoder.*.expert_1"]
    fp8(*arguments, "-o", "one")
    ranks(2, *arguments, "--strategy", "fsdp", "-o", "run", prepare=on_ranks.watch_proof_in_bfloat16)
    assert sorted(on_ranks.take_facts(tmp_path, rank)[0]["reached"] for rank in (0, 1)) == [False, True]
    assert_same_course(tmp_path / "run", tmp_path / "one", 1e-2)
    assert read_run(tmp_path / "run")[0]["fp8_layers"] == 2
    first, ours, theirs = (tensors_in(tmp_path / name) for name in ("model", "run", "one"))
    router = "encoder.block.0.layer.1.mlp.router.classifier.weight"
    assert ours[router].dtype == torch.float32 and (ours[router] - first[router]).abs().median() > 2e-4
    assert (ours[router] - theirs[router]).abs().median() < 5e-5


def test_a_sharded_pass_that_skips_every_block_still_trains_the_rest(fp8, command, tmp_path):
    """The fused loss bypasses the model's output, so FSDP2 sees no sign of that backward pass."""
    arguments = [*command("opt"), "--recipe", "bf16"]
    fp8(*arguments, "-o", "one")
    fp8(*arguments, "--strategy", "fsdp", "-o", "run")
    assert read_run(tmp_path / "run")[0]["fused_loss"]
    assert_same_course(tmp_path / "run", tmp_path / "one", 1e-5)


def test_an_amax_ages_although_some_rank_never_runs_its_layer(monkeypatch):
    """Only the other rank ran the first layer, both ran the second, and neither ran the third."""
    before = torch.tensor([[[9.0, 0.0]], [[9.0, 0.0]], [[9.0, 0.0]]])
    own = torch.tensor([[[9.0, 0.0]], [[3.0, 9.0]], [[9.0, 0.0]]])
    other = torch.tensor([[[1.0, 9.0]], [[2.0, 9.0]], [[-1.0, -1.0]]])
    monkeypatch.setattr(parallel.dist, "all_reduce", lambda sent, _: sent.copy_(sent.maximum(other)))
    assert parallel.largest_histories(own, before).flatten(1).tolist() == [[1, 9], [3, 9], [9, 0]]


def test_a_step_without_gradients_changes_nothing_but_may_not_be_the_first():
    parameter = torch.nn.Parameter(torch.ones(4))
    adamw = AdamW([parameter], lr=0.1, weight_decay=0.1)
    with pytest.raises(Fp8Error, match="reached no trained parameter"):
        adamw.clip(1.0)
    parameter.grad = torch.ones(4)
    adamw.step()
    adamw.zero_grad()
    before = parameter.detach().clone()
    assert adamw.clip(1.0) == 0
    adamw.step()
    assert torch.equal(parameter, before) and adamw.state[parameter]["step"] == 1
